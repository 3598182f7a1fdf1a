"""Saving an optimizer, and loading its checkpoint or torch's."""

from .report import LoadReport

__all__ = ["LoadReport"]  # Released pickles look for it here.
