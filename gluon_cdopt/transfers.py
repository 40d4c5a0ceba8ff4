"""Layouts: how a layer's weight is seen as a manifold's variable.

A manifold such as `Stiefel` constrains a matrix, while a convolution's weight has four axes. A layout
rearranges the weight's entries into that matrix, and back.

A *transfer* is a function that gives the layout for a weight of a given shape:
``transfer(weight_shape) -> (weight_to_var, var_to_weight, var_shape)``. Pass one as ``weight_var_transfer``.
In your own, use ``.reshape(shape)`` and ``.transpose(axes)`` with tuples, which symbols support too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Union

import mxnet as mx
import numpy as np

from . import _checks
from ._arrays import Tensor, from_numpy, legacy
from ._checks import Shape

__all__ = ["identity", "per_input", "per_output", "row_major"]

Transfer = Callable[[Shape], Any]


@dataclass(frozen=True)
class Rearrangement:
    """The layout that a built-in transfer returns. It unpacks as ``weight_to_var, var_to_weight, var_shape``.

    Unlike a pair of functions, it can be inspected, compared and pickled. Layers and the trainer read it
    to learn when the variable is just the weight reshaped, which allows their short cuts.

    Attributes
    ----------
    weight_shape : tuple of int
    matrix_shape : tuple of int
        The variable's shape, before any transposition.
    split, axes : tuple of int
        If given, the weight is first reshaped to `split`, and its axes are permuted by `axes`.
    transposed : bool
        Whether the variable is the transpose of the matrix.
    orientable : bool
        Whether a constraint may set `transposed`, for a manifold that needs a tall variable.
    """

    weight_shape: Shape
    matrix_shape: Shape
    split: Shape = ()
    axes: Shape = ()
    transposed: bool = False
    orientable: bool = False

    @property
    def var_shape(self) -> Shape:
        return self.matrix_shape[::-1] if self.transposed else self.matrix_shape

    def weight_to_var(self, weight: Tensor) -> Tensor:
        if self.axes:
            weight = weight.reshape(self.split).transpose(self.axes)
        if not self._is_identity:
            weight = weight.reshape(self.matrix_shape)
        return weight.transpose((1, 0)) if self.transposed else weight

    def var_to_weight(self, variable: Tensor) -> Tensor:
        if self.transposed:
            variable = variable.transpose((1, 0))
        if self.axes:
            permuted_shape = tuple(self.split[axis] for axis in self.axes)
            inverse_axes = tuple(np.argsort(self.axes).tolist())
            variable = variable.reshape(permuted_shape).transpose(inverse_axes)
        return variable if self._is_identity else variable.reshape(self.weight_shape)

    @property
    def _is_identity(self) -> bool:
        """Whether the weight already is the matrix, so that no operator is needed."""
        return not self.axes and self.matrix_shape == self.weight_shape

    def __len__(self) -> int:
        return 3

    def __getitem__(self, index: int) -> Any:
        return (self.weight_to_var, self.var_to_weight, self.var_shape)[index]


class CustomLayout:
    """The layout that a user's transfer returned as `triple`. Its two functions must undo each other."""

    def __init__(self, transfer: Transfer, weight_shape: Shape, triple: Any) -> None:
        self._source = (transfer, weight_shape)
        is_triple = isinstance(triple, (tuple, list)) and len(triple) == 3
        if not (is_triple and callable(triple[0]) and callable(triple[1])):
            raise TypeError(
                f"weight_var_transfer must return (weight_to_var, var_to_weight, var_shape), got {triple!r}"
            )
        self.weight_to_var, self.var_to_weight = triple[:2]
        self.var_shape = _checks.shape("weight_var_transfer's var_shape", triple[2])
        with mx.autograd.pause():
            self._verify(weight_shape)

    def _verify(self, weight_shape: Shape) -> None:
        """Send a random weight to the variable and back."""
        subject = f"weight_var_transfer, for a weight of shape {weight_shape},"
        if math.prod(self.var_shape) != math.prod(weight_shape):
            raise ValueError(f"{subject} gives var_shape {self.var_shape}, which has another size")
        probe = np.random.RandomState(0).standard_normal(weight_shape)
        try:
            variable = self.weight_to_var(from_numpy(probe))
            if variable.shape != self.var_shape:
                raise ValueError(f"{subject} says var_shape is {self.var_shape} but gives {variable.shape}")
            returned = legacy(self.var_to_weight(variable)).asnumpy()
        except mx.MXNetError as error:
            raise ValueError(f"{subject} fails: {str(error).splitlines()[-1]}") from error
        if returned.shape != weight_shape or not np.allclose(returned, probe):
            raise ValueError(f"{subject} is not invertible: var_to_weight must undo weight_to_var")

    def __reduce__(self) -> tuple[Any, ...]:
        # The two functions are usually lambdas, which do not pickle. So call the transfer again on loading.
        return build_layout, self._source


Layout = Union[Rearrangement, CustomLayout]


def build_layout(transfer: Transfer, weight_shape: Shape) -> Layout:
    """Call `transfer`, and check its result unless that is a built-in layout for this shape."""
    result = transfer(weight_shape)
    if isinstance(result, Rearrangement) and result.weight_shape == weight_shape:
        return result
    return CustomLayout(transfer, weight_shape, result)


def per_transposed_filter(weight_shape: Shape, groups: int) -> Rearrangement:
    """One row per output channel of a transposed convolution's ``(in, out / groups, *kernel)`` weight."""
    inputs_per_group = weight_shape[0] // groups
    outputs_per_group = weight_shape[1]
    kernel_entries = math.prod(weight_shape[2:])
    return Rearrangement(
        weight_shape,
        matrix_shape=(groups * outputs_per_group, inputs_per_group * kernel_entries),
        split=(groups, inputs_per_group, outputs_per_group, kernel_entries),
        axes=(0, 2, 1, 3),
        orientable=True,
    )


def per_output(weight_shape: Any, axis: int = 0) -> Rearrangement:
    """One row per output unit, filter or token: the default outside `ManifoldBilinear`.

    Each output's weights are flattened into its row, and a vector is a single row. If the manifold needs
    a tall variable, as `Stiefel` does, a layer transposes this matrix unless it has more rows than columns.

    On a bilinear layer, row `k` is ``weight[k]`` flattened. To constrain each ``weight[k]`` as a matrix,
    use `identity`.

    Parameters
    ----------
    weight_shape : tuple of int
    axis : int
        The weight's axis that counts the outputs.

    Returns
    -------
    weight_to_var, var_to_weight, var_shape

    Examples
    --------
    >>> weight_to_var, var_to_weight, var_shape = per_output((6, 1, 5, 5))
    >>> var_shape
    (6, 25)
    """
    shape = _checks.shape("weight_shape", weight_shape)
    axis = range(len(shape))[axis]  # Counts a negative axis from the end, and refuses one out of range.
    outputs = shape[axis] if len(shape) > 1 else 1
    matrix = (outputs, math.prod(shape) // outputs)
    if axis == 0:
        return Rearrangement(shape, matrix, orientable=True)
    split = (math.prod(shape[:axis]), outputs, math.prod(shape[axis + 1 :]))
    return Rearrangement(shape, matrix, split=split, axes=(1, 0, 2), orientable=True)


def per_input(weight_shape: Any) -> Rearrangement:
    """One row per input unit or channel of a dense or convolutional weight, whose second axis counts them.

    With `Oblique`, it gives a sparse autoencoder's decoder columns of norm one. It is `per_output` with
    ``axis=1``, and is transposed in the same way for a manifold that needs a tall variable.

    Parameters
    ----------
    weight_shape : tuple of int
        It needs at least two axes.

    Returns
    -------
    weight_to_var, var_to_weight, var_shape

    Examples
    --------
    >>> per_input((784, 4096))[2], per_input((6, 3, 5, 5))[2]
    ((4096, 784), (3, 150))
    """
    shape = _checks.shape("weight_shape", weight_shape)
    if len(shape) < 2:
        raise ValueError(f"per_input needs a weight with an axis of outputs and one of inputs, got {shape}")
    return per_output(shape, axis=1)


def row_major(weight_shape: Any) -> Rearrangement:
    """CDOpt's layout for a bilinear weight, and the default of `ManifoldBilinear`.

    An ``(out, in1, in2)`` weight is reshaped to ``(in1 * in2, out)``, then transposed if that is
    wide. This is a plain reshape, so a column does *not* hold one output's weights. `per_output` makes
    each ``weight[k]`` one flat vector of the variable, and `identity` constrains each as a matrix.

    Parameters
    ----------
    weight_shape : tuple of int

    Returns
    -------
    weight_to_var, var_to_weight, var_shape

    Examples
    --------
    >>> row_major((40, 20, 30))[2], row_major((40, 2, 3))[2]
    ((600, 40), (40, 6))
    """
    shape = _checks.shape("weight_shape", weight_shape)
    rows = math.prod(shape[1:])
    columns = shape[0]
    return Rearrangement(shape, (rows, columns), transposed=rows < columns)


def identity(weight_shape: Any) -> Rearrangement:
    """The weight as it is. A manifold of matrices then constrains each matrix of the last two axes.

    On a bilinear layer that is each ``weight[k]``. Nothing is transposed, so `Stiefel` needs
    ``in1_features >= in2_features`` there.

    Parameters
    ----------
    weight_shape : tuple of int

    Returns
    -------
    weight_to_var, var_to_weight, var_shape

    Examples
    --------
    >>> identity((40, 30, 20))[2]
    (40, 30, 20)
    """
    shape = _checks.shape("weight_shape", weight_shape)
    return Rearrangement(shape, shape)
