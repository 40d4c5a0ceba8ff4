"""A certified classifier, with each library."""
