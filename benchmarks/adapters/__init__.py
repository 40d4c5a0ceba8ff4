"""What a training step of an adapter costs, beside the other ways to tune the same layers."""
