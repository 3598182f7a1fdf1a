"""A chain laid over a tree: a flat list of frozen stages, and a table of hyperparameters."""
