"""The benchmark: fastgrpo and its peers (TRL, Unsloth and others) do the same work in separate processes."""
