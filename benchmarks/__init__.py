"""Benchmarks of the optimizer step. Run them with `make bench`."""
