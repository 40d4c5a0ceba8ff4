"""Adapters beside tuning the last layer, or every weight."""
