"""Muon at its default rate, against Adam at its best."""
