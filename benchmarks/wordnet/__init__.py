"""WordNet's mammals in hyperbolic space, beside geoopt."""
