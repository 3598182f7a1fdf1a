"""Ready-made optimizers: each is a short chain."""
