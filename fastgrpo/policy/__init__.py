"""Loading a model, attaching an adapter, and scoring groups of completions with it."""
