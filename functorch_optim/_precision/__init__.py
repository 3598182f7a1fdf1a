"""State in fewer bits, and the random bits that round it."""
