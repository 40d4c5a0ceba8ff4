"""Layouts: how a layer's weight is seen as a manifold's variable.

A transfer is a function ``f(weight_shape) -> (weight_to_var, var_to_weight, var_shape)``. Pass one
as ``weight_var_transfer``. Your own may use ``.reshape(shape)`` and ``.transpose(axes)`` with tuples.
"""

from __future__ import annotations

import math
from typing import Any

from . import _checks
from ._layout import Rearrangement

__all__ = ["identity", "per_output", "row_major"]


def per_output(weight_shape: Any, axis: int = 0) -> Rearrangement:
    """One row per output unit, filter or token: the default outside `ManifoldBilinear`.

    A layer hands a manifold that needs a tall variable the transpose, if this matrix has at least
    as many columns as rows. A vector is a single row.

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
    axis = range(len(shape))[axis]
    outputs = shape[axis] if len(shape) > 1 else 1
    matrix = (outputs, math.prod(shape) // outputs)
    if axis == 0:
        return Rearrangement(shape, matrix, orientable=True)
    split = (math.prod(shape[:axis]), outputs, math.prod(shape[axis + 1 :]))
    return Rearrangement(shape, matrix, split, (1, 0, 2), orientable=True)


def row_major(weight_shape: Any) -> Rearrangement:
    """CDOpt's layout for a bilinear weight, and the default of `ManifoldBilinear`.

    An ``(out, in1, in2)`` weight is reshaped to ``(in1 * in2, out)``, then transposed if that is
    wide. This is a plain reshape, so its columns are *not* the outputs' matrices; `per_output`
    gives those.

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
    rows, columns = math.prod(shape[1:]), shape[0]
    return Rearrangement(shape, (rows, columns), transposed=rows < columns)


def identity(weight_shape: Any) -> Rearrangement:
    """The weight as it is; a matrix manifold then takes the leading axes as a batch.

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
