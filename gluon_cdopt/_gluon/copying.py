"""Copying and pickling blocks, which Gluon cannot do once they have run hybridized."""

from __future__ import annotations

import copy
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, SymbolBlock
from mxnet.ndarray import NDArray

from . import deconvolution, patches
from .blocks import named_parameters, walk
from .parameter import ManifoldParameter, forget_variable


class Layer(HybridBlock):
    """The base of this package's blocks. Each can be copied and pickled at any time."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        patches.install()
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        _prepare_to_copy(self)
        return {**vars(self), "_cached_graph": (), "_cached_op": None, "_cached_op_args": []}


def _prepare_to_copy(net: Block) -> None:
    deconvolution.wait_until_readable()
    # A closed name scope remembers where it was opened, and would drag that block into a copy.
    for _, block in walk(net):
        if block._scope._name_scope is None:
            block._scope._old_scope = None


def independent_copy(net: Block) -> Block:
    """A deep copy of any block on the same contexts, without its compiled graphs or its trainer."""
    _prepare_to_copy(net)
    replaced: dict[int, Any] = {}
    arrays = []
    for _, block in walk(net):
        arrays += [value for value in vars(block).values() if isinstance(value, NDArray)]
        if isinstance(block, HybridBlock):
            replaced[id(block._cached_op)], replaced[id(block._cached_op_args)] = None, []
            if not isinstance(block, SymbolBlock):
                replaced[id(block._cached_graph)] = ()
    for _, param in named_parameters(net).values():
        replaced[id(param._trainer)] = replaced[id(param._grad)] = None
        arrays += [] if isinstance(param, ManifoldParameter) else param._data or []
    with mx.autograd.pause():
        replaced.update((id(array), array.copy()) for array in arrays)  # deepcopy would move them to cpu(0).
    duplicate = copy.deepcopy(net, replaced)
    for _, param in named_parameters(duplicate).values():
        forget_variable(param)
        if param._data is not None:
            param._init_grad()
    return duplicate
