"""What a rule's hooks and a schedule compute, as graphs, and what those show about them."""
