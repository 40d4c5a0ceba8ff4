"""Layers that multiply two inputs through a three-way weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import mxnet as mx
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, as_kind, is_numpy_kind, legacy
from .._checks import Shape
from .._gluon.folding import LazyWeight, folded_product_of
from .._gluon.parameter import ManifoldParameter
from .._gluon.tracing import needs_shapes
from .._kernels import add_to_rows, linear
from ..constraint import ConstraintKeywords, ManifoldClass
from ..manifolds import Euclidean
from ..transfers import Transfer, row_major
from ._base import ConstrainedLayer
from ._contraction import BilinearForm, is_trained
from ._folding import fold
from ._inputs import ChecksInputs, count_rows, floating, restore_leading_axes
from ._mkldnn import safe_to_reshape


class _UniformByWidth(mx.init.Initializer):
    """The default initializer, for a weight whose first input width is not known yet."""

    def __init__(self, weight: ManifoldParameter) -> None:
        super().__init__()
        self.weight = weight

    def _init_weight(self, name: str, array: Tensor) -> None:
        mx.init.Uniform(self.weight.shape[1] ** -0.5)._init_weight(name, array)


def _initializer(init: Any) -> mx.init.Initializer:
    if not (
        isinstance(init, mx.init.Initializer)
        or str(init).lower() in mx.registry.get_registry(mx.init.Initializer)
    ):
        raise ValueError(
            f"weight_initializer and bias_initializer take an Initializer or its name, got {init!r}"
        )
    return mx.init.create(init)


class _TwoInputs(ChecksInputs, ConstrainedLayer):
    _input_widths = {"in1_features": 1, "in2_features": 2}

    def __init__(
        self,
        in1_features: int = 0,
        in2_features: int = 0,
        out_features: int | None = None,
        bias: bool = True,
        device: mx.Context | None = None,
        dtype: Any = None,
        manifold_class: ManifoldClass = Euclidean,
        penalty_param: float = 0,
        weight_var_transfer: Transfer | None = None,
        manifold_args: Mapping[str, Any] | None = None,
        restore: bool = True,
        *,
        weight_initializer: Any = None,
        bias_initializer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.in1_features = _checks.size("in1_features", in1_features, minimum=0)
        self.in2_features = _checks.size("in2_features", in2_features, minimum=0)
        self.out_features = _checks.size("out_features", out_features)
        if not (device is None or isinstance(device, mx.Context)):
            raise TypeError(f"device must be a context, such as mx.cpu(0), or None; got {device!r}")
        self.device = device
        dtype = _checks.float_dtype("dtype", dtype)
        shape = (self.out_features, self.in1_features, self.in2_features)
        self.weight = self._parameter("weight", shape, dtype, weight_initializer)
        # The default bias waits for the first width, which sets its scale.
        length = self.out_features if self.in1_features or bias_initializer else 0
        self.bias = self._parameter("bias", (length,), dtype, bias_initializer) if bias else None
        self._constrain(
            ConstraintKeywords(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)
        )

    def _parameter(self, name: str, shape: Shape, dtype: Any, init: Any) -> ManifoldParameter:
        param = ManifoldParameter.adopt(
            self.params.get(name, shape=shape, dtype=dtype, allow_deferred_init=True)
        )
        param.default_ctx = self.device or param.default_ctx
        if param.init is None and init is not None:
            param.init = _initializer(init)
        elif param.init is None:
            weight = param if name == "weight" else self.weight
            param.init = (
                mx.init.Uniform(self.in1_features**-0.5) if self.in1_features else _UniformByWidth(weight)
            )
        return param

    def _parameter_shapes(self) -> dict[str, Shape]:
        out, in1, in2 = self.out_features, self.in1_features, self.in2_features
        shapes = {"weight": (out, in1, in2), "bias": (out,), "linear1": (out, in1), "linear2": (out, in2)}
        return {name: shape for name, shape in shapes.items() if getattr(self, name, None) is not None}

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1:  # What a Sequential hands on: a pair, or one array for both sides.
            (x,) = inputs
            is_split = (
                isinstance(x, Symbol) and len(x.list_outputs()) > 1
            )  # One symbol, for a list of arrays.
            inputs = tuple(x) if is_split or isinstance(x, (list, tuple)) else (x, x)
        return super().forward(*inputs)

    def _describe(self) -> str:
        sizes = f"{self.in1_features or None} x {self.in2_features or None} -> {self.out_features}"
        return f"{type(self).__name__}({sizes}, bias={self.bias is not None})"


class ManifoldBilinear(_TwoInputs):
    """``y[..., k] = x1 @ A(weight)[k] @ x2 + bias[k]``.

    The inputs have shapes ``(*, in1_features)`` and ``(*, in2_features)``, with the same leading
    axes or none. The output has shape ``(*, out_features)``. The layer also takes one pair
    ``(x1, x2)``, as a `Sequential` hands it on, or one array for both inputs.

    Parameters
    ----------
    in1_features, in2_features, out_features : int
        An input width of 0 is inferred at the first call.
    bias : bool
    device : Context, optional
        Where ``initialize()`` puts the parameters when it is given no context.
    dtype : str or type
        float32 (the default) or float64.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint on `weight`, as in `constrain`. The default layout is `transfers.row_major`,
        whose columns are not the outputs' matrices; `transfers.per_output` constrains those.
    weight_initializer, bias_initializer : Initializer or str, optional
        In place of the distribution below.

    Attributes
    ----------
    weight : Parameter, shape (out_features, in1_features, in2_features)
        Drawn from ``U(-sqrt(k), sqrt(k))`` with ``k = 1 / in1_features``, then projected.
    bias : Parameter of shape (out_features,), or None
        Drawn from the same distribution.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Sphere
    >>> layer = ManifoldBilinear(20, 30, 40, manifold_class=Sphere)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((128, 20)), mx.nd.ones((128, 30))).shape
    (128, 40)
    """

    _default_transfer = staticmethod(row_major)

    @needs_shapes
    def hybrid_forward(
        self, F: ModuleType, x1: Tensor, x2: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        product = functools.partial(self._form(x1), weight=legacy(weight))
        return self._over_leading_axes(product, x1, x2, bias)

    def _form(self, x1: Tensor) -> BilinearForm:
        return BilinearForm(self.weight.shape, count_rows(x1, self.in1_features), is_trained(self.weight))

    def _over_leading_axes(
        self, product: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor, bias: Tensor | None
    ) -> Tensor:
        """Apply `product`, which takes two matrices, to inputs with any leading axes, and add the bias."""
        first, second = floating(x1, self.weight.dtype), floating(x2, self.weight.dtype)
        first, second = safe_to_reshape(first), safe_to_reshape(second)
        y = product(first.reshape((-1, self.in1_features)), second.reshape((-1, self.in2_features)))
        if bias is not None:
            y = add_to_rows(y, legacy(bias), (count_rows(x1, self.in1_features), self.out_features))
        return as_kind(restore_leading_axes(y, first, second), is_numpy_kind(x1))


@folded_product_of(ManifoldBilinear)
def _bilinear(
    layer: ManifoldBilinear, F: ModuleType, x1: Tensor, x2: Tensor, weight: LazyWeight, bias: Any = None
) -> Tensor | None:
    if weight.param.maps:
        return None
    form = layer._form(x1)
    on_outputs = fold(weight, form.rows, axis=0)
    if on_outputs is not None:
        return layer._over_leading_axes(lambda a, b: on_outputs(form(a, b, weight.raw)), x1, x2, bias)
    on_inputs = fold(weight, form.runs, axis=1) if form.runs else None
    if on_inputs is not None:
        product = functools.partial(form.with_mapped_runs, weight=weight.raw, mapping=on_inputs)
        return layer._over_leading_axes(product, x1, x2, bias)
    return None


class ManifoldBiaffine(_TwoInputs):
    """Scores for all pairs from two sequences, as in a dependency parser.

    ``y[b, s, t, k] = x1[b, s] @ A(weight)[k] @ x2[b, t] + linear1[k] @ x1[b, s] + linear2[k] @ x2[b, t]
    + bias[k]``, from ``(B, T1, in1_features)`` and ``(B, T2, in2_features)`` to
    ``(B, T1, T2, out_features)``.

    Parameters
    ----------
    in1_features, in2_features, out_features, bias, device, dtype, weight_initializer, bias_initializer
        As in `ManifoldBilinear`, which also describes the ways to pass the inputs.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint on `weight`, as in `constrain`.
    linear : bool
        Whether to include the two linear terms, which are unconstrained.

    Attributes
    ----------
    weight : Parameter, shape (out_features, in1_features, in2_features)
    linear1, linear2 : Parameters of shapes (out_features, in1_features) and (out_features, in2_features)
        None without linear terms.
    bias : Parameter of shape (out_features,), or None

    Examples
    --------
    >>> layer = ManifoldBiaffine(4, 5, 3)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((2, 6, 4)), mx.nd.ones((2, 7, 5))).shape
    (2, 6, 7, 3)
    """

    def __init__(
        self,
        in1_features: int = 0,
        in2_features: int = 0,
        out_features: int | None = None,
        *args: Any,
        linear: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(in1_features, in2_features, out_features, *args, **kwargs)
        out, dtype, init = self.out_features, self.weight.dtype, kwargs.get("weight_initializer")
        self.linear1 = self._parameter("linear1", (out, self.in1_features), dtype, init) if linear else None
        # Like the bias, it waits for the first width.
        width = self.in2_features if self.in1_features else 0
        self.linear2 = self._parameter("linear2", (out, width), dtype, init) if linear else None

    def _check_shapes(self, *shapes: Shape) -> None:
        if any(len(shape) != 3 or shape[0] != shapes[0][0] for shape in shapes):
            raise ValueError(f"{self.name} needs inputs (B, T1, in1) and (B, T2, in2), got shapes {shapes}")

    @needs_shapes
    def hybrid_forward(
        self,
        F: ModuleType,
        x1: Tensor,
        x2: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        linear1: Tensor | None = None,
        linear2: Tensor | None = None,
    ) -> Tensor:
        first, second = floating(x1, self.weight.dtype), floating(x2, self.weight.dtype)
        weight, bias, linear1, linear2 = legacy([weight, bias, linear1, linear2])
        out, in1, in2 = self.weight.shape
        # In a reshape, 0 keeps an axis, so no length is fixed in the graph. Going through four axes
        # makes an input of another rank fail.
        mapped = linear(second, weight.reshape((out * in1, in2)), out * in1).reshape((0, 0, out, in1))
        y = F.batch_dot(first, mapped.reshape((0, -1, in1)), transpose_b=True).reshape((0, 0, -1, out))
        offsets = []
        if linear1 is not None:
            offsets = [
                F.expand_dims(linear(first, linear1, out), 2),
                F.expand_dims(linear(second, linear2, out), 1),
            ]
        if bias is not None:
            bias = bias.reshape((1, 1, 1, out))
            offsets = [*offsets[:1], F.broadcast_add(offsets[1], bias)] if offsets else [bias]
        return as_kind(functools.reduce(F.broadcast_add, offsets, y), is_numpy_kind(x1))
