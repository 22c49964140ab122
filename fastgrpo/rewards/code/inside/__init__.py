"""What runs inside the sandbox of `unit_tests`.

These modules are sent as text to whichever Python the sandbox has. So they use only the standard
library of Python 3.9, and import each other by their full names.
"""
