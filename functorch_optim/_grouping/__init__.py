"""Different treatment for different parameters."""
