"""What an author writes: a rule, the annotations of its fields, and what can be known of it."""
