"""An orthogonal convolution's kernel, as a product of matrices on the Stiefel manifold.

The construction is BCOP (Li et al. 2019, arXiv:1911.00937), with the strides of AOC (Boissin et al. 2025,
arXiv:2501.07930). Each group of channels passes through up to three kinds of factor:

- `expansion_weight` is a 1 x 1 convolution to the *working width*, the number of channels that the
  projectors act on. A layer has it only if it has both a stride and projectors.
- `projector_weight` holds one basis `U` for each pixel by which the kernel exceeds the stride, along each
  axis. With the projector ``P = U U'``, the two-tap convolution ``[P, I - P]`` shifts half of the channel
  space by one pixel, which keeps norms and makes the kernel one pixel larger.
- `mixing_weight` is a convolution whose kernel is as large as its stride, so it multiplies disjoint patches
  by one matrix. It comes last, except in a layer of stride 1 that has no fewer outputs than inputs. There
  it comes first, so that the projectors act on the larger number of channels.

Either every factor keeps norms or every factor's transpose does, so the same is true of their product.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._arrays import Tensor, operators
from .._checks import Shape
from ..transfers import Rearrangement, identity, per_output
from ._norms import spectral_norm

FACTOR_NAMES = ("expansion_weight", "mixing_weight", "projector_weight")


@dataclass(frozen=True)
class PerGroup:
    """The transfer that makes a factor one tall matrix for each group, or for each projector."""

    groups: int

    def __call__(self, shape: Shape) -> Rearrangement:
        is_projector_weight = len(shape) == 3
        if is_projector_weight:
            return identity(shape)
        if self.groups == 1:
            return per_output(shape)
        rows, columns = shape[0] // self.groups, math.prod(shape[1:])
        by_group = (self.groups, rows, columns)
        if rows >= columns:
            return Rearrangement(shape, by_group)
        return Rearrangement(shape, (self.groups, columns, rows), split=by_group, axes=(0, 2, 1))


class _Projector(NamedTuple):
    """The axis along which a projector enlarges the kernel, and how many did so before it."""

    axis: int
    number: int


@dataclass(frozen=True)
class Factorization:
    """The shapes of one layer's factors, and their product.

    `inputs` and `outputs` count the channels of one group. `inputs` is 0 while it is not known.
    `kernel_size` and `strides` are pairs: a 1-D convolution counts as a 2-D one with a height of 1.
    """

    inputs: int
    outputs: int
    groups: int
    kernel_size: Shape
    strides: Shape

    @property
    def _projectors(self) -> list[_Projector]:
        """In the order of `projector_weight`, which alternates between the axes."""
        counts = [size - stride for size, stride in zip(self.kernel_size, self.strides)]
        projectors = []
        for number in range(max(counts)):
            projectors += [_Projector(axis, number) for axis in (0, 1) if number < counts[axis]]
        return projectors

    @property
    def _has_expansion(self) -> bool:
        return bool(self._projectors) and max(self.strides) > 1

    @property
    def _working_width(self) -> int:
        if not self.inputs:
            return 0
        return max(self.inputs, self.outputs // math.prod(self.strides))

    @property
    def shapes(self) -> dict[str, Shape]:
        """By parameter name, with 0 for a length that is not known. Axis 1 of the first one is `inputs`."""
        groups, width = self.groups, self._working_width
        shapes: dict[str, Shape] = {}
        if self._has_expansion:
            shapes["expansion_weight"] = (groups * width, self.inputs, 1, 1)
            shapes["mixing_weight"] = (groups * self.outputs, width, *self.strides)
        else:
            shapes["mixing_weight"] = (groups * self.outputs, self.inputs, *self.strides)
        if self._projectors:
            shapes["projector_weight"] = (len(self._projectors) * groups, width, (width + 1) // 2)
        return shapes

    def kernel(
        self, mixing_weight: Tensor, projector_weight: Tensor = None, expansion_weight: Tensor = None
    ) -> Tensor:
        """The product of legacy tensors, with shape ``(groups * outputs, inputs, *kernel_size)``."""
        if not self._projectors:
            return mixing_weight
        is_mixed_first = not self._has_expansion and self.outputs >= self.inputs
        if is_mixed_first:
            return self._enlarged(mixing_weight, projector_weight, columns=self.inputs)

        # The projectors act on the kernel's inputs, so the product is built with those as its rows.
        kernel = self._transposed(mixing_weight, self.outputs, self._working_width, self.strides)
        kernel = self._enlarged(kernel, projector_weight, columns=self.outputs)
        if self._has_expansion:
            by_group = (self.groups, self._working_width, -1)
            expansion = expansion_weight.reshape(by_group)
            kernel = operators(kernel).batch_dot(expansion, kernel.reshape(by_group), transpose_a=True)
        return self._transposed(kernel, self.inputs, self.outputs, self.kernel_size)

    def norm(self, projector_weight: np.ndarray | None = None, **other_factors: np.ndarray) -> float:
        """A bound on the convolution's norm: the product of its factors' norms, orthogonal or not."""
        norm = 1.0
        for factor in other_factors.values():
            norm *= spectral_norm(factor.reshape(self.groups, len(factor) // self.groups, -1))
        if projector_weight is not None:
            for bases in np.split(projector_weight, len(self._projectors)):
                # At any frequency, an eigenvalue p of P gives the two taps a gain of at most |p| + |1 - p|.
                largest_eigenvalue = spectral_norm(bases) ** 2
                norm *= max(1, 2 * largest_eigenvalue - 1)
        return norm

    def _transposed(self, kernel: Tensor, rows: int, columns: int, size: Shape) -> Tensor:
        """From ``(groups * rows, columns, *size)`` to ``(groups * columns, rows, *size)``."""
        swapped = kernel.reshape((self.groups, rows, columns, -1)).transpose((0, 2, 1, 3))
        return swapped.reshape((self.groups * columns, rows, *size))

    def _enlarged(self, kernel: Tensor, projector_weight: Tensor, columns: int) -> Tensor:
        """Apply every projector's two taps to the rows of `kernel`, which starts as large as the stride."""
        F, groups = operators(kernel), self.groups
        size = list(self.strides)
        for index, (axis, number) in enumerate(self._projectors):
            basis = F.slice_axis(projector_weight, axis=0, begin=index * groups, end=(index + 1) * groups)
            matrix = kernel.reshape((groups, self._working_width, -1))
            inside = F.batch_dot(basis, F.batch_dot(basis, matrix, transpose_a=True))
            outside = matrix - inside
            # At an odd width the parts have unequal ranks. Shifting them in turn keeps the kernel centred.
            if number % 2:
                staying, shifted = inside, outside
            else:
                staying, shifted = outside, inside
            # In the flat kernel, the taps along this axis span `run` entries, and one of them `tap` entries.
            run, tap = math.prod(size[axis:]), math.prod(size[axis + 1 :])
            kernel = _padded(staying, run, before=0, after=tap) + _padded(shifted, run, before=tap, after=0)
            size[axis] += 1
        return kernel.reshape((groups * self._working_width, columns, *size))


def _padded(x: Tensor, run: int, before: int, after: int) -> Tensor:
    """`x` with zeros before and after each run of `run` entries."""
    # The runs become the rows of one image, because MXNet's pad starts its threads anew for each image.
    image = x.reshape((1, 1, -1, run))
    return operators(x).pad(image, mode="constant", pad_width=(0, 0, 0, 0, 0, 0, before, after))
