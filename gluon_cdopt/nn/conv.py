"""Gluon's convolutions, with one row of the constrained matrix per output channel."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from mxnet.gluon import nn

from .. import _kernels
from .._arrays import Tensor, as_kind, is_numpy_kind, legacy, operators
from .._checks import Shape
from .._gluon import blocks
from .._gluon.deconvolution import DefersGroups
from .._gluon.folding import LazyWeight, folded_product_of
from ..maps import side_paths
from ._base import FeedforwardTwin
from ._folding import fold
from ._inputs import check_input, floating


class ManifoldConv1D(FeedforwardTwin, nn.Conv1D):
    """A 1-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, W)`` to ``(N, channels, W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv1D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv1D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8))).shape
    (1, 4, 6)
    """


class ManifoldConv2D(FeedforwardTwin, nn.Conv2D):
    """A 2-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv2D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv2D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8))).shape
    (1, 4, 6, 6)
    """


class ManifoldConv3D(FeedforwardTwin, nn.Conv3D):
    """A 3-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, D, H, W)`` to ``(N, channels, D', H', W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv3D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv3D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8, 8))).shape
    (1, 4, 6, 6, 6)
    """


class ManifoldConv1DTranspose(FeedforwardTwin, DefersGroups, nn.Conv1DTranspose):
    """A 1-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, W)`` to ``(N, channels, W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv1DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv1DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8))).shape
    (1, 4, 10)
    """


class ManifoldConv2DTranspose(FeedforwardTwin, DefersGroups, nn.Conv2DTranspose):
    """A 2-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv2DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv2DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8))).shape
    (1, 4, 10, 10)
    """


class ManifoldConv3DTranspose(FeedforwardTwin, DefersGroups, nn.Conv3DTranspose):
    """A 3-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, D, H, W)`` to ``(N, channels, D', H', W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv3DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args, restore
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv3DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8, 8))).shape
    (1, 4, 10, 10, 10)
    """


@folded_product_of(blocks.Convolution, ManifoldConv1D, ManifoldConv2D, ManifoldConv3D)
def _convolution(layer: Any, F: ModuleType, x: Tensor, weight: LazyWeight, bias: Any = None) -> Tensor | None:
    shape = check_input(layer, x, weight.param.dtype)
    options = blocks.operator_options(layer)
    is_channels_first = options["layout"][1] == "C"
    if shape is None or options["num_group"] > 1 or not is_channels_first:
        return None
    product = side_paths.convolution if weight.param.maps else _constrained_convolution
    y = product(floating(x, weight.param.dtype), weight, legacy(bias), shape, options)
    if y is None:
        return None
    y = as_kind(y, is_numpy_kind(x))
    return y if layer.act is None else layer.act(y)


def _constrained_convolution(
    x: Tensor, weight: LazyWeight, bias: Tensor | None, shape: Shape, options: dict[str, Any]
) -> Tensor | None:
    """With few pixels, `A` of the weight costs more than the convolution, so it acts on each output pixel."""
    channels, *filter_shape = weight.param.shape
    rows = max(1, shape[0] * math.prod(shape[2:]) // math.prod(options["stride"]))
    # Laying the output out by pixels, and back, takes two passes over it.
    if _kernels.cheapest({"weight": math.prod(filter_shape), "pixels": 2 * rows}) != "pixels":
        return None
    factor = fold(weight, rows, axis=0)
    if factor is None:
        return None
    F = operators(x)
    product = F.Convolution(x, weight.raw, name="fwd", **{**options, "no_bias": True})
    last_axis = len(shape) - 1
    pixels = product.transpose((0, *range(2, last_axis + 1), 1))
    y = factor(pixels.reshape((-1, channels)))
    if bias is not None:
        y = F.broadcast_add(y, bias.reshape((1, -1)))
    return F.reshape_like(y, pixels).transpose((0, last_axis, *range(1, last_axis)))
