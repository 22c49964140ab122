"""Hooks into TRL's trainers, and bridges TRL's releases from 0.15 on. Only `modules.py` imports TRL."""
