"""The built-in stages, one family a file."""
