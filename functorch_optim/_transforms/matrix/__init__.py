"""The optimizers that treat a parameter as a matrix."""
