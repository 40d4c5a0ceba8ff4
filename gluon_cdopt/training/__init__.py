"""The trainer that keeps constrained weights on their manifolds, and Muon. A step starts in `trainer.py`."""
