"""Time beside the peers and plain Gluon."""
