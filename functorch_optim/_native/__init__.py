"""Machine code for a CPU from graphs of ATen operations. It knows nothing of optimizers."""
