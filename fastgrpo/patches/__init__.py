"""All code that uses another library's private names, or bridges differences between its releases.

A patch finds what it needs by inspecting the installed code, never a version number. It changes one
instance, and if possible only for one call. The patches on TRL's classes stay until `registry.py`
undoes them.
"""
