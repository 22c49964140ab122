"""Every use of another library's private names, and every shim for its drift.

A patch finds what it needs by looking at the installed code, never at a version number. It changes one instance,
and where it can, only for the length of one call. Those on TRL's classes stay until `registry.py` undoes them.
"""
