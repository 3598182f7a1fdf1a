"""`optimizer.state`, and keeping the engine in line with it."""
