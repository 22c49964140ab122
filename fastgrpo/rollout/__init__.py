"""Engines, which turn prompts into groups of sampled completions."""
