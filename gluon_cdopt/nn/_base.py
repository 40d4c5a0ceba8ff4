"""What every layer with a constrained weight shares."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import mxnet as mx

from .. import _checks
from .._arrays import Tensor, in_current_mode
from .._gluon import blocks, parameter, reading
from .._gluon.copying import Layer
from .._gluon.parameter import ManifoldParameter, folds, is_constrained
from .._gluon.stand_ins import folded
from .._gluon.tracing import needs_shapes
from ..constraint import ManifoldClass
from ..manifolds import Euclidean, Manifold
from ..transfers import Transfer
from ._inputs import check_input, floating

SIZES = ("units", "channels", "groups", "hidden_size", "num_layers", "input_dim", "output_dim")
INFERABLE_SIZES = ("in_units", "in_channels", "input_size")


class ConstrainedLayer(Layer):
    """The constraint's members, over the parameters whose names end in `_constrained_suffix`."""

    _constrained_suffix = "weight"

    @property
    def _weights(self) -> list[ManifoldParameter]:
        own = blocks.own_parameters(self)
        return [param for name, param in own.items() if name.endswith(self._constrained_suffix)]

    _shown_in_repr = _weights

    def _constrain(
        self,
        manifold_class: ManifoldClass,
        penalty_param: float,
        weight_var_transfer: Transfer | None,
        manifold_args: Mapping[str, Any] | None,
        restore: bool = True,
    ) -> None:
        for param in self._weights:
            keywords = manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
            constraint = blocks.constraint_for(self, param, *keywords)
            if not is_constrained(param):
                values = parameter.prepare(param, constraint)
                parameter.enlist_trainer(param, constraint)
                blocks.attach(self, param, constraint, values)
            elif (
                not (constraint.is_free or constraint.same_manifold(param.declared))
                or constraint.beta not in (0, param.penalty_param)
                or restore not in (True, param.restore)
                or weight_var_transfer not in (None, param.declared.transfer)
            ):
                raise ValueError(
                    f"the shared weight {param.name} is already on {param.declared.name} with penalty_param="
                    f"{param.penalty_param} and restore={param.restore}. Repeat its constraint keywords, or "
                    "leave them out"
                )
        blocks.adopt_parameters(self)

    @property
    def manifold(self) -> Manifold | None:
        """The weight's manifold (each gate's, in a recurrent layer); None until its shape is known."""
        weight = self._weights[0]
        return weight.constraint.manifold if weight.has_shape else None

    @property
    def penalty_param(self) -> float:
        """The weight's factor in `get_quad_penalty`. It may be reassigned between steps."""
        return self._weights[0].penalty_param

    @penalty_param.setter
    def penalty_param(self, value: float) -> None:
        for param in self._weights:
            param.penalty_param = value

    @property
    def restore(self) -> bool:
        """Whether the weight is kept on its manifold by more than its penalty. It may be reassigned."""
        return self._weights[0].restore

    @restore.setter
    def restore(self, value: bool) -> None:
        for param in self._weights:
            param.restore = value

    def A(self, weight: Tensor) -> Tensor:
        """The effective weight for a raw `weight`, with the same shape."""
        return self._weights[0].constraint.A(weight)

    def C(self, weight: Tensor) -> Tensor:
        """The constraint's residual for a raw `weight`, with the shape that the manifold gives it."""
        return self._weights[0].constraint.C(weight)

    def quad_penalty(self, ctx: mx.Context | None = None) -> Tensor:
        """``||C(W)||_F^2`` summed over the layer's weights, on `ctx`: differentiable, not times beta."""
        return reading.penalty(dict.fromkeys(self._weights, 1.0), ctx, self._weights[0])

    def feasibility(self) -> float:
        """``||C(W)||_F`` of the raw weight, or of all of them together."""
        return math.hypot(*(param.constraint.violation(param.seen()) for param in self._weights))

    def _describe(self) -> str:
        return super().__repr__()

    def __repr__(self) -> str:
        return f"{self._describe()[:-1]}, manifold={self._weights[0].declared.name})"


class StockTwin(ConstrainedLayer):
    """Put before a Gluon layer in the bases, it adds the constraint keywords to that layer's own."""

    _stock_signature: inspect.Signature

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        stock = cls.__bases__[-1]
        if stock.__module__.startswith("mxnet."):
            cls._stock_signature = inspect.signature(stock)
            keywords = list(inspect.signature(StockTwin.__init__).parameters.values())[2:-1]
            merged = sorted([*cls._stock_signature.parameters.values(), *keywords], key=lambda p: p.kind)
            cls.__signature__ = inspect.Signature(merged)

    def __init__(
        self,
        *args: Any,
        manifold_class: ManifoldClass = Euclidean,
        penalty_param: float = 0,
        weight_var_transfer: Transfer | None = None,
        manifold_args: Mapping[str, Any] | None = None,
        restore: bool = True,
        **kwargs: Any,
    ) -> None:
        call = self._stock_signature.bind(*args, **kwargs)
        for name, value in call.arguments.items():
            if name in SIZES + INFERABLE_SIZES:
                call.arguments[name] = _checks.size(name, value, minimum=int(name in SIZES))
            elif name in ("kernel_size", "strides", "dilation"):
                _checks.shape(name, value)
            elif name == "dtype":
                call.arguments[name] = _checks.float_dtype(name, value)
        super().__init__(*call.args, **call.kwargs)
        self._constrain(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)


class FeedforwardTwin(StockTwin):
    """A twin that multiplies its one input by its `weight`."""

    @folds
    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor:
        check_input(self, x, self.weight.dtype)
        inputs = in_current_mode(floating(x, self.weight.dtype))
        return folded(super().hybrid_forward.__func__, self, F, inputs, weight, bias)
