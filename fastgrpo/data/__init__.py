"""Prompt files, Hub data sets and the generated demo task, as rows with a `prompt`."""
