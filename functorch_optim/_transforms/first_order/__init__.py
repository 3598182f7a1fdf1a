"""The optimizers that keep statistics of each element, row or leaf of the gradient."""
