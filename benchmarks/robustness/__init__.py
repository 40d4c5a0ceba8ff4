"""Which optimizers and learning rates work."""
