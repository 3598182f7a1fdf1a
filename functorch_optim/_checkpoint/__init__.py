"""What users store: functional checkpoints, the checks that all loaders share, and pickles."""
