"""Ways to watch a run: a progress bar, a live plot, and the files in its folder. Metrics have TRL's names."""
