"""Ways to run a kernel spec. Each is a function from a spec to a kernel."""
