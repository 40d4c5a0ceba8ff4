"""How a Gluon parameter comes to read as ``A(W)``. See `docs/architecture.md` for a tour."""

from . import graph_files  # noqa: F401  (It only replaces attributes of Gluon, so nothing else imports it.)
