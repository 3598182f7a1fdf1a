"""What a step exchanges between ranks: sums, whole leaves and their state."""
