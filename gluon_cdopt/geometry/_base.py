"""What the geometric layers share: checking their one input, and serving both array modes."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..authoring import (
    Layer,
    Shape,
    Tensor,
    check_float_dtype,
    check_input,
    check_size,
    describe,
    in_current_mode,
    legacy,
    needs_shapes,
    safe_to_reshape,
)


class GeometricLayer(Layer):
    """A layer with one input. A subclass writes `_compute`, and `_check_shape` if not every shape will do."""

    # That of the layer's parameters. A layer that has none follows its input.
    _dtype: Any = None
    # Like `hybrid_forward`, but on legacy arrays or symbols in either array mode.
    _compute: Callable[..., Tensor]

    def _check_shape(self, shape: Shape) -> None:
        """Raise a `ValueError` that names the layer, unless it can take an input of this shape."""

    @needs_shapes
    def hybrid_forward(self, F: ModuleType, x: Tensor, **params: Tensor) -> Tensor:
        shape = check_input(self, x, self._dtype)
        if shape == ():
            raise ValueError(f"{self.name} needs an input with at least one axis, but got a scalar")
        if shape is not None:
            self._check_shape(shape)
        given = describe(x).dtype
        x = safe_to_reshape(legacy(x))
        if given is not None and given not in ("float32", "float64"):
            x = F.cast(x, dtype=self._dtype or "float32")
        params = {name: legacy(value) for name, value in params.items()}
        return in_current_mode(self._compute(F, x, **params))


class WeightedLayer(GeometricLayer):
    """A geometric layer with a `weight` of shape ``(units, in_units)``."""

    def __init__(self, units: int, in_units: int, dtype: Any, weight_initializer: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = self.params.get(
            "weight",
            shape=(units, check_size("in_units", in_units, minimum=0)),
            dtype=check_float_dtype("dtype", dtype),
            init=weight_initializer,
            allow_deferred_init=True,
        )

    @property
    def _dtype(self) -> Any:
        return self.weight.dtype

    @property
    def units(self) -> int:
        """How many rows the weight has."""
        return self.weight.shape[0]

    @property
    def in_units(self) -> int:
        """The width of the input, or 0 until it is known."""
        return max(self.weight.shape[1], 0)

    def _check_shape(self, shape: Shape) -> None:
        if self.in_units and shape[-1:] != (self.in_units,):
            raise ValueError(f"{self.name} has in_units={self.in_units}, but its input has shape {shape}")

    def _times_weight(self, F: ModuleType, x: Tensor, weight: Tensor) -> Tensor:
        """``x @ weight.T``. From this operator, MXNet infers a deferred `in_units`."""
        return F.FullyConnected(x, weight, no_bias=True, num_hidden=self.units, flatten=False)
