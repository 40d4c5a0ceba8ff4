"""MiniLM, adapted to tell the category of a WordNet noun from its gloss, beside PEFT on PyTorch."""
