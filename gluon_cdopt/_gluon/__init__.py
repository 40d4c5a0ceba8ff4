"""The only code that touches Gluon's private names. MXNet 1.9.1 is its last release, so they are fixed."""
