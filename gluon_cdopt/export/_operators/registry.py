"""The table of conversions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

# A converter takes the builder, the node, and a tensor for each of the node's inputs. It returns a tensor, or
# a list of them, which the caller casts to MXNet's dtypes. It raises NotImplementedError to refuse the node.
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}


def converts(*operators: str) -> Callable[[Converter], Converter]:
    """Register a converter for `operators`, by the names that they have in a symbol's JSON."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(operators, converter))
        return converter

    return register
