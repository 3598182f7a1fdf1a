"""The in-place step: the same rules as the pure `update`, packed, fused and compiled."""
