"""A recurrence as one persistent kernel."""
