"""Scores a model on prompts that it was not trained on, and puts questions to it."""
