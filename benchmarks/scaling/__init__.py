"""Memory, and growth with size."""
