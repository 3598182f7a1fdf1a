"""Solvers that run until they converge: `minimize` and `least_squares`."""
