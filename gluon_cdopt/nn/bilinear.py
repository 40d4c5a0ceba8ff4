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
    """The default initializer while `in1_features` is unknown. It reads that from `weight` when it runs."""

    def __init__(self, weight: ManifoldParameter) -> None:
        super().__init__()
        self.weight = weight

    def _init_weight(self, name: str, array: Tensor) -> None:
        in1_features = self.weight.shape[1]
        mx.init.Uniform(in1_features**-0.5)._init_weight(name, array)


def _checked_initializer(init: Any) -> mx.init.Initializer:
    is_known_name = str(init).lower() in mx.registry.get_registry(mx.init.Initializer)
    if not (isinstance(init, mx.init.Initializer) or is_known_name):
        raise ValueError(
            f"weight_initializer and bias_initializer take an Initializer or its name, got {init!r}"
        )
    return mx.init.create(init)


def _as_two_inputs(x: Any) -> tuple[Any, ...]:
    """The inputs that a single argument stands for, as from a `Sequential`: a pair, or one array twice."""
    # In a graph, an operator with several results, such as split, returns them as one symbol.
    has_several_outputs = isinstance(x, Symbol) and len(x.list_outputs()) > 1
    if has_several_outputs or isinstance(x, (list, tuple)):
        return tuple(x)
    return x, x


class _TwoInputs(ChecksInputs, ConstrainedLayer):
    """A layer with two inputs, a weight ``(out_features, in1_features, in2_features)`` and a bias."""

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
        self.bias = None
        if bias:
            # The default initializer's scale depends on in1_features. While that is unknown, a length of 0
            # makes Gluon defer the bias too.
            can_initialize = self.in1_features or bias_initializer
            length = self.out_features if can_initialize else 0
            self.bias = self._parameter("bias", (length,), dtype, bias_initializer)
        self._constrain(
            ConstraintKeywords(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)
        )

    def _parameter(self, name: str, shape: Shape, dtype: Any, init: Any) -> ManifoldParameter:
        """Register a parameter. If it is shared and already has an initializer, it keeps that one."""
        param = self.params.get(name, shape=shape, dtype=dtype, allow_deferred_init=True)
        param = ManifoldParameter.adopt(param)
        param.default_ctx = self.device or param.default_ctx
        if param.init is not None:
            return param
        if init is not None:
            param.init = _checked_initializer(init)
        elif self.in1_features:
            param.init = mx.init.Uniform(self.in1_features**-0.5)
        else:
            param.init = _UniformByWidth(param if name == "weight" else self.weight)
        return param

    def _parameter_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"weight": (self.out_features, self.in1_features, self.in2_features)}
        if self.bias is not None:
            shapes["bias"] = (self.out_features,)
        return shapes

    def forward(self, *inputs: Any) -> Any:
        if len(inputs) == 1:
            inputs = _as_two_inputs(inputs[0])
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
        The constraint on `weight`, as in `constrain`. The default layout, `transfers.row_major`, mixes
        the outputs' matrices. To constrain each ``weight[k]`` as a matrix, use `transfers.identity`. To
        treat each as one flat vector, use `transfers.per_output`.
    weight_initializer, bias_initializer : Initializer or str, optional
        By default, both parameters are drawn as described under Attributes.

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
        first = safe_to_reshape(floating(x1, self.weight.dtype))
        second = safe_to_reshape(floating(x2, self.weight.dtype))
        y = product(first.reshape((-1, self.in1_features)), second.reshape((-1, self.in2_features)))
        if bias is not None:
            y = add_to_rows(y, legacy(bias), (count_rows(x1, self.in1_features), self.out_features))
        return as_kind(restore_leading_axes(y, first, second), is_numpy_kind(x1))


@folded_product_of(ManifoldBilinear)
def _folded_bilinear(
    layer: ManifoldBilinear, F: ModuleType, x1: Tensor, x2: Tensor, weight: LazyWeight, bias: Any = None
) -> Tensor | None:
    """The layer's output from its raw weight, with the factor of `A` applied to the outputs or the inputs.

    Returns None if neither is cheaper than the effective weight, which the layer then uses.
    """
    if weight.param.maps:
        return None
    form = layer._form(x1)

    output_factor = fold(weight, form.rows, axis=0)
    if output_factor is not None:

        def with_factor_on_outputs(first: Tensor, second: Tensor) -> Tensor:
            return output_factor(form(first, second, weight.raw))

        return layer._over_leading_axes(with_factor_on_outputs, x1, x2, bias)

    if not form.input_runs:
        return None
    input_factor = fold(weight, form.input_runs, axis=1)
    if input_factor is None:
        return None
    product = functools.partial(form.with_factor_on_inputs, weight=weight.raw, factor=input_factor)
    return layer._over_leading_axes(product, x1, x2, bias)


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
        self.linear1 = None
        self.linear2 = None
        if linear:
            dtype = self.weight.dtype
            init = kwargs.get("weight_initializer")
            self.linear1 = self._parameter("linear1", (self.out_features, self.in1_features), dtype, init)
            # Like the bias, it must be deferred until in1_features is known.
            width = self.in2_features if self.in1_features else 0
            self.linear2 = self._parameter("linear2", (self.out_features, width), dtype, init)

    def _parameter_shapes(self) -> dict[str, Shape]:
        shapes = super()._parameter_shapes()
        if self.linear1 is not None:
            shapes["linear1"] = (self.out_features, self.in1_features)
            shapes["linear2"] = (self.out_features, self.in2_features)
        return shapes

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
        first = floating(x1, self.weight.dtype)
        second = floating(x2, self.weight.dtype)
        weight, bias, linear1, linear2 = legacy([weight, bias, linear1, linear2])
        out, in1, in2 = self.weight.shape

        # In a reshape, 0 keeps an axis as it is, so the graph serves any B, T1 and T2.
        weighted = linear(second, weight.reshape((out * in1, in2)), out * in1)  # (B, T2, out * in1)
        weighted = weighted.reshape((0, 0, out, in1))  # This step makes an input of another rank fail.
        weighted = weighted.reshape((0, -1, in1))  # (B, T2 * out, in1)
        y = F.batch_dot(first, weighted, transpose_b=True).reshape((0, 0, -1, out))  # (B, T1, T2, out)

        if linear1 is not None:
            from_first = F.expand_dims(linear(first, linear1, out), 2)  # (B, T1, 1, out)
            from_second = F.expand_dims(linear(second, linear2, out), 1)  # (B, 1, T2, out)
            if bias is not None:  # Added to this small term, it needs no pass over y.
                from_second = F.broadcast_add(from_second, bias.reshape((1, 1, 1, out)))
            y = F.broadcast_add(F.broadcast_add(y, from_first), from_second)
        elif bias is not None:
            y = F.broadcast_add(y, bias.reshape((1, 1, 1, out)))
        return as_kind(y, is_numpy_kind(x1))
