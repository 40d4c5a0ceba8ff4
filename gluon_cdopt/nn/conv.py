"""Gluon's convolutions, with one row of the constrained matrix per output channel."""

from typing import Any

import mxnet as mx
from mxnet.gluon import nn

from ._base import StockTwin


class _DefersGroups:
    """With legacy shapes, Gluon refuses a grouped transposed convolution that has no `in_channels` yet."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with mx.util.np_shape(True):
            super().__init__(*args, **kwargs)


class ManifoldConv1D(StockTwin, nn.Conv1D):
    """A 1-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, W)`` to ``(N, channels, W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv1D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv1D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8))).shape
    (1, 4, 6)
    """


class ManifoldConv2D(StockTwin, nn.Conv2D):
    """A 2-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv2D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv2D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8))).shape
    (1, 4, 6, 6)
    """


class ManifoldConv3D(StockTwin, nn.Conv3D):
    """A 3-D convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, D, H, W)`` to ``(N, channels, D', H', W')``.
    `weight` has shape ``(channels, in_channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv3D`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv3D(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8, 8))).shape
    (1, 4, 6, 6, 6)
    """


class ManifoldConv1DTranspose(StockTwin, _DefersGroups, nn.Conv1DTranspose):
    """A 1-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, W)`` to ``(N, channels, W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv1DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv1DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8))).shape
    (1, 4, 10)
    """


class ManifoldConv2DTranspose(StockTwin, _DefersGroups, nn.Conv2DTranspose):
    """A 2-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, H, W)`` to ``(N, channels, H', W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv2DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv2DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8))).shape
    (1, 4, 10, 10)
    """


class ManifoldConv3DTranspose(StockTwin, _DefersGroups, nn.Conv3DTranspose):
    """A 3-D transposed convolution whose filters lie on a manifold.

    It maps ``(N, in_channels, D, H, W)`` to ``(N, channels, D', H', W')``.
    `weight` has shape ``(in_channels, channels / groups, *kernel_size)``.

    Parameters
    ----------
    *args, **kwargs
        Those of `mxnet.gluon.nn.Conv3DTranspose`.
    manifold_class, penalty_param, weight_var_transfer, manifold_args
        The constraint, as in `constrain`.

    Examples
    --------
    >>> from gluon_cdopt.manifolds import Stiefel
    >>> layer = ManifoldConv3DTranspose(4, 3, manifold_class=Stiefel)
    >>> layer.initialize()
    >>> layer(mx.nd.ones((1, 2, 8, 8, 8))).shape
    (1, 4, 10, 10, 10)
    """
