"""Copying and pickling blocks, which Gluon cannot do once they have run hybridized."""

from __future__ import annotations

import copy
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, HybridBlock, Parameter, SymbolBlock
from mxnet.ndarray import NDArray

from . import deconvolution, patches
from .blocks import named_parameters, walk
from .parameter import ManifoldParameter, forget_variable


class Layer(HybridBlock):
    """A `HybridBlock` that can be copied and pickled at any time. It is the base of all our layers.

    Its parameters also initialize in float64, and load, after ``npx.set_np()``, where stock ones fail.

    Examples
    --------
    >>> import copy
    >>> class Double(Layer):
    ...     def hybrid_forward(self, F, x):
    ...         return 2 * x
    >>> layer = Double()
    >>> layer.hybridize()
    >>> _ = layer(mx.nd.ones(1))
    >>> copy.deepcopy(layer)(mx.nd.ones(1)).asscalar()
    2.0
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        patches.install()
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if type(value) is Parameter and value._stype == "default":
            ManifoldParameter.adopt(value)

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
    # `deepcopy` takes an object that is in its memo as copied already, to the value there.
    memo: dict[int, Any] = {}
    arrays = []
    for _, block in walk(net):
        arrays += [value for value in vars(block).values() if isinstance(value, NDArray)]
        if isinstance(block, HybridBlock):
            memo[id(block._cached_op)] = None
            memo[id(block._cached_op_args)] = []
            if not isinstance(block, SymbolBlock):
                memo[id(block._cached_graph)] = ()
    for _, param in named_parameters(net).values():
        memo[id(param._trainer)] = None
        memo[id(param._grad)] = None
        if not isinstance(param, ManifoldParameter):
            arrays += param._data or []
    with mx.autograd.pause():
        for array in arrays:
            memo[id(array)] = array.copy()  # `deepcopy` would move it to cpu(0).
    duplicate = copy.deepcopy(net, memo)
    for _, param in named_parameters(duplicate).values():
        forget_variable(param)
        if param._data is not None:
            param._init_grad()
    return duplicate
