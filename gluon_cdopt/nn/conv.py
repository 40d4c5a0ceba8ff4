"""Gluon's convolutions, with one row of the constrained matrix per output channel."""

from __future__ import annotations

import math
from types import ModuleType
from typing import Any

from mxnet.gluon import nn

from .. import _kernels
from .._arrays import Tensor, as_kind, in_current_mode, is_numpy_kind, legacy
from .._gluon import blocks
from .._gluon.deconvolution import DefersGroups
from .._gluon.parameter import Unmapped
from .._gluon.stand_ins import folds_in
from ._base import FeedforwardTwin
from ._folding import effective, fold
from ._inputs import check_input


@folds_in(blocks.Convolution)
def _convolution(
    stock: Any, layer: Any, F: ModuleType, x: Tensor, weight: Unmapped, bias: Any = None
) -> Tensor:
    """With few pixels, `A` of the weight costs more than the convolution, so it acts on each output pixel."""
    shape, options = check_input(layer, x, weight.param.dtype), blocks.operator_options(layer)
    (channels, *rest), mapping = weight.param.shape, None
    if shape is not None and options["num_group"] == 1 and options["layout"][1] == "C":
        rows = max(1, shape[0] * math.prod(shape[2:]) // math.prod(options["stride"]))
        # Laying the output out by pixels, and back, takes two passes over it.
        if _kernels.cheapest({"weight": math.prod(rest), "pixels": 2 * rows}) == "pixels":
            mapping = fold(weight, rows, axis=0)
    if mapping is None:
        return stock(layer, F, x, in_current_mode(effective(weight)), bias)
    raw = F.Convolution(legacy(x), weight.raw, name="fwd", **{**options, "no_bias": True})
    pixels = raw.transpose((0, *range(2, len(rest) + 1), 1))
    mapped = mapping(pixels.reshape((-1, channels)))
    if bias is not None:
        mapped = F.broadcast_add(mapped, legacy(bias).reshape((1, -1)))
    y = F.reshape_like(mapped, pixels).transpose((0, len(rest), *range(1, len(rest))))
    y = as_kind(y, is_numpy_kind(x))
    return y if layer.act is None else layer.act(y)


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
