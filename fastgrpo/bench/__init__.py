"""The benchmark: fastgrpo and its peers do the same work, each in a process of its own."""
