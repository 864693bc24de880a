"""The driver of a sweep, which connects planning, execution and tracking."""
