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
from .._gluon import attaching, blocks, weights
from .._gluon.copying import Layer
from .._gluon.parameter import ManifoldParameter, is_constrained
from .._gluon.tracing import needs_shapes
from ..constraint import Constraint, ConstraintKeywords, ManifoldClass
from ..manifolds import Euclidean, Manifold
from ..transfers import Transfer
from ._inputs import check_input, floating

SIZES = ("units", "channels", "groups", "hidden_size", "num_layers", "input_dim", "output_dim")
INFERABLE_SIZES = ("in_units", "in_channels", "input_size")


class ConstrainedLayer(Layer):
    """A layer that takes the constraint keywords.

    A subclass registers its parameters, and then calls `_constrain`. That constrains each parameter whose
    name ends in `_constrained_suffix`. `docs/architecture.md` has a whole example.
    """

    _constrained_suffix = "weight"

    @property
    def _weights(self) -> list[ManifoldParameter]:
        own = blocks.own_parameters(self)
        return [param for name, param in own.items() if name.endswith(self._constrained_suffix)]

    _shown_in_repr = _weights

    def _constrain(self, keywords: ConstraintKeywords) -> None:
        if not self._weights:
            raise TypeError(
                f"{type(self).__name__} has no parameter whose name ends in {self._constrained_suffix!r}. "
                "Register one before calling _constrain, or set _constrained_suffix"
            )
        plans = []
        for param in self._weights:
            if is_constrained(param):
                _require_agreement(param, attaching.constraint_for(self, param, keywords), keywords)
            else:
                plans.append(attaching.plan(self, param, keywords))
        attaching.carry_out(plans)
        attaching.adopt_parameters(self)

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
        return weights.penalty(dict.fromkeys(self._weights, 1.0), ctx, self._weights[0])

    def feasibility(self) -> float:
        """``||C(W)||_F`` of the raw weight as its next use would leave it, or of all of them together.

        For a weight that you have just written, ``C(weight.data())`` gives the residual of what is stored.
        """
        return math.hypot(*(param.constraint.violation(param.preview()) for param in self._weights))

    def _describe(self) -> str:
        """The layer's `repr` without its manifold, such as ``Dense(8 -> 4)``."""
        return super().__repr__()

    def __repr__(self) -> str:
        opening = self._describe().removesuffix(")").rstrip()
        separator = "" if opening.endswith("(") else ", "
        return f"{opening}{separator}manifold={self._weights[0].declared.name})"


def _require_agreement(shared: ManifoldParameter, asked: Constraint, keywords: ConstraintKeywords) -> None:
    """For a weight that another layer has constrained, each keyword must be the same or have its default."""
    agrees = (
        (asked.is_free or asked.same_manifold(shared.declared))
        and asked.beta in (0, shared.penalty_param)
        and asked.restore in (True, shared.restore)
        and keywords.weight_var_transfer in (None, shared.declared.transfer)
    )
    if not agrees:
        raise ValueError(
            f"the shared weight {shared.name} is already on {shared.declared.name} with penalty_param="
            f"{shared.penalty_param} and restore={shared.restore}. Repeat its constraint keywords, or "
            "leave them out"
        )


class StockTwin(ConstrainedLayer):
    """The base of a *twin*: a stock layer that also takes the constraint keywords.

    A twin lists this class first among its bases, and the stock layer last.
    """

    _stock_signature: inspect.Signature

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        stock = cls.__bases__[-1]
        if stock.__module__.startswith("mxnet."):
            cls._stock_signature = inspect.signature(stock)
            ours = inspect.signature(StockTwin.__init__).parameters
            keywords = [ours[name] for name in ConstraintKeywords._fields]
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
            if name in SIZES:
                call.arguments[name] = _checks.size(name, value)
            elif name in INFERABLE_SIZES:
                call.arguments[name] = _checks.size(name, value, minimum=0)
            elif name in ("kernel_size", "strides", "dilation"):
                _checks.shape(name, value)
            elif name == "dtype":
                call.arguments[name] = _checks.float_dtype(name, value)
        super().__init__(*call.args, **call.kwargs)
        self._constrain(
            ConstraintKeywords(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)
        )


class FeedforwardTwin(StockTwin):
    """A twin that multiplies its one input by its `weight`. It checks that input, and casts integers."""

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        check_input(self, x, self.weight.dtype)
        inputs = in_current_mode(floating(x, self.weight.dtype))
        return super().hybrid_forward(F, inputs, weight, bias)
