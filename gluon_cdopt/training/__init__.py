"""A training step, from top to bottom."""
