"""All that only the checkpoints and pickles of earlier releases need."""
