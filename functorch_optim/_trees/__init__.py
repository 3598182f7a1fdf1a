"""Trees of tensors as lists of named leaves, and selectors that choose among them."""
