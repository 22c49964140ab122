"""Calls the reward functions and reward models that a user supplies."""
