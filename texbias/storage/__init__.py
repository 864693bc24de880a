"""A run's stored files, and the rule that decides whether they can be reused."""
