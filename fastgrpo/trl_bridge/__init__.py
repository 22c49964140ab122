"""What the TRL patches swap in: our scoring and engines behind TRL's calls."""
