"""The seams of TRL's trainers, and the shims for its drift from 0.15 on. Only `modules.py` imports TRL."""
