"""Our own forward pass over a transformers model's modules, for one new token a row."""
