"""Param groups: making them from a chain, and reading them back at each step."""
