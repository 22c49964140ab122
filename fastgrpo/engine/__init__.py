"""The engines that sample completions. `base.py` has the interface that they share."""
