"""The layers of the "Custom Layers" lesson of Dive into Deep Learning, and of its exercises."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from .. import _checks
from .._arrays import Tensor, as_floats, as_kind, is_numpy_kind, legacy
from .._checks import Shape
from .._gluon.copying import Layer
from .._gluon.tracing import needs_shapes
from .._kernels import matmul
from ..constraint import ConstraintKeywords, ManifoldClass
from ..manifolds import Euclidean
from ..transfers import Transfer, per_output
from ._base import ConstrainedLayer
from ._contraction import BilinearForm, is_trained
from ._inputs import ChecksInputs, check_input, count_rows, floating, restore_leading_axes
from ._mkldnn import safe_to_reshape


class CenteredLayer(Layer):
    """Subtract the mean: ``X - X.mean()``. Integer input gives float32.

    Parameters
    ----------
    axis : int or tuple of int, optional
        The axes to average over; all of them by default. The output has the input's shape.

    Examples
    --------
    >>> CenteredLayer()(mx.nd.array([1, 2, 3, 4, 5])).asnumpy()
    array([-2., -1.,  0.,  1.,  2.], dtype=float32)
    """

    def __init__(self, axis: int | tuple[int, ...] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.axis = None
        if axis is not None:
            axes = np.atleast_1d(axis)
            if axes.ndim != 1 or axes.dtype.kind not in "iu":
                raise TypeError(f"axis must be None, an integer or a tuple of integers, got {axis!r}")
            self.axis = tuple(axes.tolist())

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor) -> Tensor:
        check_input(self, x)
        values = as_floats(x)
        centered = F.broadcast_sub(values, F.mean(values, axis=self.axis, keepdims=True))
        return as_kind(centered, is_numpy_kind(x))

    def __repr__(self) -> str:
        return f"CenteredLayer(axis={self.axis})"


class _OneInput(ChecksInputs, ConstrainedLayer):
    """A layer from `in_units` to `units`, whose weight has its outputs along its last axis.

    A subclass names its parameters in `_parameter_shapes`, and writes `hybrid_forward`.
    """

    _default_transfer = staticmethod(functools.partial(per_output, axis=-1))
    _input_widths = {"in_units": 0}

    def __init__(
        self,
        units: int,
        in_units: int = 0,
        *,
        dtype: Any = None,
        manifold_class: ManifoldClass = Euclidean,
        penalty_param: float = 0,
        weight_var_transfer: Transfer | None = None,
        manifold_args: Mapping[str, Any] | None = None,
        restore: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.units = _checks.size("units", units)
        self.in_units = _checks.size("in_units", in_units, minimum=0)
        dtype = _checks.float_dtype("dtype", dtype)
        for name, shape in self._parameter_shapes().items():
            param = self.params.get(name, shape=shape, dtype=dtype, allow_deferred_init=True)
            setattr(self, name, param)
        self._constrain(
            ConstraintKeywords(manifold_class, penalty_param, weight_var_transfer, manifold_args, restore)
        )

    def _describe(self) -> str:
        return f"{type(self).__name__}({self.in_units or None} -> {self.units})"


class MyDense(_OneInput):
    """``relu(x @ A(weight) + bias)``, from ``(*, in_units)`` to ``(*, units)``.

    Parameters
    ----------
    units, in_units : int
        An `in_units` of 0 is inferred at the first call.
    dtype : str or type
        float32 or float64.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint on `weight`, as in `constrain`.

    Attributes
    ----------
    weight : Parameter, shape (in_units, units)
    bias : Parameter, shape (units,)
        Both are drawn by the net's default initializer.

    Examples
    --------
    >>> layer = MyDense(units=3, in_units=5)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((2, 5))).shape
    (2, 3)
    """

    def _parameter_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.in_units, self.units), "bias": (self.units,)}

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs = floating(x, self.weight.dtype)
        rows = safe_to_reshape(inputs).reshape((-1, self.in_units))
        products = matmul(rows, legacy(weight))
        y = F.relu(F.broadcast_add(products, legacy(bias).reshape((1, -1))))
        return as_kind(restore_leading_axes(y, inputs), is_numpy_kind(x))


class TensorReduction(_OneInput):
    """``y_k = sum_ij A(weight)[i, j, k] x_i x_j``, from ``(*, in_units)`` to ``(*, units)``.

    Parameters
    ----------
    units, in_units : int
        An `in_units` of 0 is inferred at the first call.
    dtype : str or type
        float32 or float64.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint on `weight`, as in `constrain`.

    Attributes
    ----------
    weight : Parameter, shape (in_units, in_units, units)

    Examples
    --------
    >>> layer = TensorReduction(units=1, in_units=2)
    >>> layer.initialize(mx.init.One())
    >>> layer(mx.nd.array([1, 2])).asnumpy()
    array([9.], dtype=float32)
    """

    def _parameter_shapes(self) -> dict[str, Shape]:
        return {"weight": (self.in_units, self.in_units, self.units)}

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        n = self.in_units
        inputs = floating(x, self.weight.dtype)
        rows = safe_to_reshape(inputs).reshape((-1, n))
        form = BilinearForm((self.units, n, n), count_rows(inputs, n), is_trained(self.weight))
        outputs_first = legacy(weight).transpose((2, 0, 1))
        y = form(rows, rows, outputs_first)
        return as_kind(restore_leading_axes(y, inputs), is_numpy_kind(x))
