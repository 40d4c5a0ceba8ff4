"""Measurements of speed, memory and robustness, beside the peers."""
