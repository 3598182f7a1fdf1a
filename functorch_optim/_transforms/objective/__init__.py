"""The transformations that need more than one gradient: the loss, its curvature or examples."""
