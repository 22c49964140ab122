"""Saves checkpoints that are never half written, and resumes a run from them."""
