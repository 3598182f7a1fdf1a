"""Transformations made of other transformations. They only edit stages, before any step."""
