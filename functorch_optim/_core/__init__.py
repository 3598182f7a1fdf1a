"""What a transformation is, and how a chain runs as a pure function."""
