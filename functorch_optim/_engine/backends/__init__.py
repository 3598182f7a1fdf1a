"""The ways to run a kernel spec. `sections.py` chooses among them."""
