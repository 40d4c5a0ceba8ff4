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
    """`ax` or a new one, with whole numbers along its x axis."""
    import matplotlib.pyplot as plt  # Imported here, so that importing the package stays quick.

    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    ax.xaxis.set_major_locator(plt.MaxNLocator(integer=True, nbins="auto"))
    return ax


def _weights_by_path(source: Any) -> dict[str, Any]:
    """The weights to draw: a block's parameters that are constrained or are matrices, or `source` itself."""
    if not isinstance(source, Block):
        return {"": source}
    # Keyed by parameter, so that a shared one is drawn once.
    paths = {param: path for path, (_, param) in named_parameters(source).items()}
    weights = {}
    for param, path in paths.items():
        if is_constrained(param) or len(param.shape or ()) > 1:
            weights[path] = param
    if not weights:
        raise ValueError(f"{source.name} has no weight to draw")
    return weights


def _tall_matrices(weight: Any) -> np.ndarray:
    """A weight's matrices with shape ``(count, n, p)``, transposed if need be so that ``n >= p``."""
    values = _variables(weight) if is_constrained(weight) else _one_row_per_output(weight)
    matrices = values.reshape(-1, *values.shape[-2:]).astype(np.float64)
    if matrices.shape[1] > matrices.shape[2]:
        return matrices
    return matrices.swapaxes(1, 2)


def _variables(param: Parameter) -> np.ndarray:
    """The manifold's variable for each gate of a constrained weight, stacked. A vector becomes a column."""
    variables = np.stack([X.asnumpy() for X in param.constraint.variables(param.preview())])
    if variables.ndim == 2:
        return variables[..., None]
    return variables


def _one_row_per_output(weight: Any) -> np.ndarray:
    """An unconstrained parameter, or an array, as a matrix. A vector becomes a row."""
    wait_until_readable()
    if isinstance(weight, Parameter):
        weight = legacy(weight.list_data()[0])
    values = np.atleast_2d(_checks.real_array("weight", weight))
    return values.reshape(len(values), -1)


def _legend_entry(label: str | None, path: str) -> str:
    return f"{label} {path}".strip() if label else path


def violation(history: Sequence[Any], ax: Axes | None = None, *, label: str | None = None) -> Axes:
    """The constraint violation over training, on a logarithmic scale.

    Parameters
    ----------
    history : sequence
        One `feasibility_report` per step, drawn as a raw and an effective line for each parameter,
        or one number per step.
    ax : Axes, optional
    label : str, optional
        The run's name in the legend. It precedes each parameter's name,
        or replaces it if there is only one.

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
        for path in history[0]:
            name = label if label and len(history[0]) == 1 else _legend_entry(label, path)
            effective = [report[path].effective for report in history]
            raw = [report[path].raw for report in history]
            (line,) = ax.plot(effective, label=f"{name}, effective")
            ax.plot(raw, "--", color=line.get_color(), alpha=0.6, label=f"{name}, raw")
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
        For a constrained parameter, the matrix is its raw weight in the manifold's layout, as a forward
        pass would find it. Anything else is read as a matrix with one row per output. A block with
        several weights, such as an LSTM or a `Sequential`, gets a line for each, named by its path.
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
    weights = _weights_by_path(weight)
    spectra = [np.linalg.svd(_tall_matrices(each), compute_uv=False).ravel() for each in weights.values()]
    ax = _axes(ax)
    for path, values in zip(weights, spectra):
        name = label if len(weights) == 1 else _legend_entry(label, path)
        descending = np.sort(values)[::-1]
        ax.plot(np.arange(1, len(values) + 1), descending, marker=".", label=name)
    ax.update_datalim([(1, 0)])  # Show zero, or rounding errors around one would fill the plot.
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
    weights = _weights_by_path(weight)
    if len(weights) > 1:
        raise ValueError(
            f"gram draws one weight, but {weight.name} has {', '.join(weights)}: pass one of them"
        )
    (only_weight,) = weights.values()
    products = np.hstack([matrix.T @ matrix for matrix in _tall_matrices(only_weight)])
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
