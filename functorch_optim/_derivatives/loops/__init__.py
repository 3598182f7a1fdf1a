"""Derivatives through the steps of a long loop."""
