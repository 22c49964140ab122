"""Times fastgrpo and its peers (TRL, Unsloth and others) on the same work, a process for each."""
