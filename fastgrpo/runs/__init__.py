"""A run's folder, with its checkpoints and its history, and the views of that history."""
