"""Derivatives of a solution from the equation that it solves, and the linear solvers for them."""
