"""The engines that sample completions. `engine.py` has the interface that they share."""
