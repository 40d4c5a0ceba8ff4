"""Plots of constraints. Each draws on a matplotlib `Axes`, a new one by default, and returns it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from mxnet.gluon import Block, Parameter

from . import _checks
from ._arrays import legacy
from ._gluon.blocks import named_parameters
from ._gluon.deconvolution import wait_until_readable
from ._gluon.parameter import is_constrained

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["gram", "singular_values", "violation"]


def _axes(ax: Axes | None) -> Axes:
    import matplotlib.pyplot as plt  # Here, so that importing the package does not pay for it.

    ax = plt.subplots(layout="constrained")[1] if ax is None else ax
    ax.xaxis.set_major_locator(plt.MaxNLocator(integer=True, nbins="auto"))
    return ax


def _weights(source: Any) -> dict[str, Any]:
    """By path, a block's parameters that are constrained or are matrices; or `source` itself."""
    if not isinstance(source, Block):
        return {"": source}
    paths = {param: path for path, (_, param) in named_parameters(source).items()}
    weights = {path: p for p, path in paths.items() if is_constrained(p) or len(p.shape or ()) > 1}
    if not weights:
        raise ValueError(f"{source.name} has no weight to draw")
    return weights


def _tall_matrices(weight: Any) -> np.ndarray:
    """A parameter's constrained matrices, or an array with one row per output, as ``(count, n, p)``."""
    if is_constrained(weight):
        values = np.stack([X.asnumpy() for X in weight.constraint.variables(weight.preview())])
        values = values[..., None] if values.ndim == 2 else values
    else:
        wait_until_readable()
        values = _checks.real_array(
            "weight", legacy(weight.list_data()[0]) if isinstance(weight, Parameter) else weight
        )
        values = np.atleast_2d(values)
        values = values.reshape(len(values), -1)
    matrices = values.reshape(-1, *values.shape[-2:]).astype(np.float64)
    return matrices if matrices.shape[1] > matrices.shape[2] else matrices.swapaxes(1, 2)


def violation(history: Sequence[Any], ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The constraint violation over training, on a logarithmic scale.

    Parameters
    ----------
    history : sequence
        One `feasibility_report` per step, drawn as a raw and an effective line for each parameter,
        or one number per step.
    ax : Axes, optional
    label : str, optional
        Names the run in the legend, in place of a lone parameter's name.

    Returns
    -------
    Axes

    Examples
    --------
    >>> violation([1e-7, 1e-3, 1e-5], label="SGD").get_yscale()
    'log'
    """
    if len(history) == 0:
        raise ValueError("history is empty: append feasibility_report(net) to it after each step")
    ax = _axes(ax)
    if isinstance(history[0], Mapping):
        for name in history[0]:
            title = label if label and len(history[0]) == 1 else f"{label or ''} {name}".strip()
            (line,) = ax.plot([report[name].effective for report in history], label=f"{title}, effective")
            raw = [report[name].raw for report in history]
            ax.plot(raw, "--", color=line.get_color(), alpha=0.6, label=f"{title}, raw")
    else:
        ax.plot(_checks.real_array("history", history), label=label)
    ax.set_yscale("log", nonpositive="mask")
    ax.set(xlabel="step", ylabel=r"$\|C\|_F$")
    return _with_legend(ax)


def singular_values(weight: Any, ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """A weight's singular values, largest first. On the Stiefel manifold all are one.

    Parameters
    ----------
    weight : block, Parameter or array
        A constrained raw weight is seen in its layout, anything else with one row per output. A block
        with several weights, such as an LSTM or a `Sequential`, gets a line for each, named by its path.
    ax : Axes, optional
    label : str, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> singular_values(np.diag([1.0, 3.0])).lines[0].get_ydata()
    array([3., 1.])
    """
    weights = _weights(weight)
    spectra = [np.linalg.svd(_tall_matrices(each), compute_uv=False).ravel() for each in weights.values()]
    ax = _axes(ax)
    for path, values in zip(weights, spectra):
        title = label if len(weights) == 1 else f"{label or ''} {path}".strip()
        ax.plot(np.arange(1, len(values) + 1), np.sort(values)[::-1], marker=".", label=title)
    ax.update_datalim([(1, 0)])
    ax.autoscale_view()
    ax.set(xlabel="index", ylabel="singular value")
    return _with_legend(ax)


def gram(weight: Any, ax: Axes | None = None) -> Axes:
    """The smaller Gram matrix of a weight, as an image. On the Stiefel manifold it is the identity.

    Parameters
    ----------
    weight : block, Parameter or array
        As in `singular_values`, but a single weight. The gates of a recurrent weight are drawn side by side.
    ax : Axes, optional

    Returns
    -------
    Axes

    Examples
    --------
    >>> gram(np.ones((2, 5))).images[0].get_array().tolist()
    [[5.0, 5.0], [5.0, 5.0]]
    """
    weights = _weights(weight)
    if len(weights) > 1:
        raise ValueError(
            f"gram draws one weight, but {weight.name} has {', '.join(weights)}: pass one of them"
        )
    products = np.hstack([matrix.T @ matrix for matrix in _tall_matrices(*weights.values())])
    limit = np.abs(products).max() or 1.0
    ax = _axes(ax)
    ax.locator_params("y", integer=True)
    image = ax.imshow(products, cmap="RdBu_r", vmin=-limit, vmax=limit)
    ax.figure.colorbar(image, ax=ax, label="inner product")
    return ax


def _with_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax
