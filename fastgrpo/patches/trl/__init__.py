"""Hooks into TRL's trainers, and bridges TRL's releases from 0.15 on.

Only `modules.py` imports TRL.
"""

TESTED_RELEASE = "1.21"  # the newest
