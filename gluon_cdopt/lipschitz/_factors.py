"""An orthogonal kernel as a product of matrices on the Stiefel manifold.

The construction is BCOP (Li et al. 2019, arXiv:1911.00937), with the strides of AOC (Boissin et al. 2025,
arXiv:2501.07930). From input to output, each group of channels meets:

- `expansion_weight`, a 1 x 1 convolution to the working width, if there are both strides and projectors;
- for each `U` in `projector_weight`, the two-tap convolution ``[P, I - P]`` with ``P = U U'``, which moves
  half of the channel space by one pixel, and so makes the kernel one larger;
- `mixing_weight`, a convolution whose kernel is its stride, which multiplies disjoint patches by one
  matrix. At stride 1 it comes first unless it narrows, so that the projectors work at the greater width.

Either all the factors keep norms or all their transposes do, so the same is true of their product.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np

from .._arrays import Tensor, operators
from .._checks import Shape
from ..transfers import Rearrangement, identity, per_output
from ._norms import spectral_norm


@dataclass(frozen=True)
class PerGroup:
    """The transfer that sees each factor as one tall matrix for each group, or for each projector."""

    groups: int

    def __call__(self, shape: Shape) -> Rearrangement:
        if len(shape) == 3:
            return identity(shape)
        if self.groups == 1:
            return per_output(shape)
        rows, columns = shape[0] // self.groups, math.prod(shape[1:])
        if rows >= columns:
            return Rearrangement(shape, (self.groups, rows, columns))
        return Rearrangement(shape, (self.groups, columns, rows), (self.groups, rows, columns), (0, 2, 1))


@dataclass(frozen=True)
class Factorization:
    """The factors of one layer. `inputs` and `outputs` count one group's channels; `inputs` may be 0."""

    inputs: int
    outputs: int
    groups: int
    kernel_size: Shape
    strides: Shape

    @property
    def _moves(self) -> list[tuple[int, int]]:
        """Each projector's axis and its number along that axis, with rows and columns in turn."""
        counts = [size - stride for size, stride in zip(self.kernel_size, self.strides)]
        return [(axis, n) for n, axis in itertools.product(range(max(counts)), (0, 1)) if n < counts[axis]]

    @property
    def _expands(self) -> bool:
        return bool(self._moves) and max(self.strides) > 1

    @property
    def _width(self) -> int:
        return self.inputs and max(self.inputs, self.outputs // math.prod(self.strides))

    @property
    def shapes(self) -> dict[str, Shape]:
        """By parameter name, with 0 for what depends on unknown inputs. The first one shows `inputs`."""
        width, groups, shapes = self._width, self.groups, dict[str, Shape]()
        if self._expands:
            shapes["expansion_weight"] = (groups * width, self.inputs, 1, 1)
        shapes["mixing_weight"] = (
            groups * self.outputs,
            width if self._expands else self.inputs,
            *self.strides,
        )
        if self._moves:
            shapes["projector_weight"] = (len(self._moves) * groups, width, (width + 1) // 2)
        return shapes

    def kernel(
        self, mixing_weight: Tensor, projector_weight: Tensor = None, expansion_weight: Tensor = None
    ) -> Tensor:
        """The product of legacy factors, with shape ``(groups * outputs, inputs, *kernel_size)``."""
        if not self._moves:
            return mixing_weight
        if not self._expands and self.outputs >= self.inputs:
            return self._spread(mixing_weight, projector_weight, self.inputs)
        kernel = self._transposed(mixing_weight, self.outputs, self._width, self.strides)
        kernel = self._spread(kernel, projector_weight, self.outputs)
        if self._expands:
            matrices = (x.reshape((self.groups, self._width, -1)) for x in (expansion_weight, kernel))
            kernel = operators(kernel).batch_dot(*matrices, transpose_a=True)
        return self._transposed(kernel, self.inputs, self.outputs, self.kernel_size)

    def norm(self, projector_weight: np.ndarray | None = None, **others: np.ndarray) -> float:
        """The product of the factors' norms as convolutions, whether they are orthogonal or not."""
        by_group = (factor.reshape(self.groups, len(factor) // self.groups, -1) for factor in others.values())
        norms = list(map(spectral_norm, by_group))
        # At any frequency, an eigenvalue p of P gives the two taps a gain of at most |p| + |1 - p|.
        for bases in () if projector_weight is None else np.split(projector_weight, len(self._moves)):
            norms.append(max(1, 2 * spectral_norm(bases) ** 2 - 1))
        return math.prod(norms)

    def _transposed(self, kernel: Tensor, rows: int, columns: int, size: Shape) -> Tensor:
        swapped = kernel.reshape((self.groups, rows, columns, -1)).transpose((0, 2, 1, 3))
        return swapped.reshape((self.groups * columns, rows, *size))

    def _spread(self, kernel: Tensor, projectors: Tensor, columns: int) -> Tensor:
        """Apply each projector's two taps to the rows of `kernel`, which starts as large as the stride."""
        F, groups, size = operators(kernel), self.groups, list(self.strides)
        for index, (axis, number) in enumerate(self._moves):
            basis = F.slice_axis(projectors, axis=0, begin=index * groups, end=(index + 1) * groups)
            matrix = kernel.reshape((groups, self._width, -1))
            inside = F.batch_dot(basis, F.batch_dot(basis, matrix, transpose_a=True))
            # At an odd width the halves are unequal. Moving them in turns keeps the kernel centred.
            early, late = (inside, matrix - inside) if number % 2 else (matrix - inside, inside)
            run, tap = math.prod(size[axis:]), math.prod(size[axis + 1 :])
            kernel = _padded(early, run, 0, tap) + _padded(late, run, tap, 0)
            size[axis] += 1
        return kernel.reshape((groups * self._width, columns, *size))


def _padded(x: Tensor, run: int, before: int, after: int) -> Tensor:
    """Each `run` of entries between zeros. As one image, because `pad` starts its threads for each."""
    widths = (0, 0, 0, 0, 0, 0, before, after)
    return operators(x).pad(x.reshape((1, 1, -1, run)), mode="constant", pad_width=widths)
