"""The conversion of each MXNet operator to ONNX nodes.

A conversion follows the operator's definition for every shape and value: it reads lengths when the file runs,
and never takes them from the example. MXNet's own exporter is not used, since many of its conversions hold
only in special cases. To add one, register a function with `converts`, and give it a case in
tests/export/test_operators.py.
"""

from . import elementwise, indexing, layers, products, recurrent, reductions, reshaping  # noqa: F401
from .registry import CONVERTERS

__all__ = ["CONVERTERS"]
