"""The one mechanism: a parameter that carries its constraint and reads as ``A(W)`` in a forward pass."""

from __future__ import annotations

from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import HybridBlock, Parameter
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._ops import Tensor, from_numpy, in_current_mode, legacy
from ..constraint import Constraint, Recipe
from ..errors import InfeasibleWeightError
from . import calls, deconvolution, graphs


class FoldsConstraint:
    """Marks a layer that takes its `weight` raw, to fold `A` into its own product."""

    weight: ManifoldParameter


class ManifoldParameter(Parameter):
    """A Gluon parameter with a constraint, which is Euclidean until `impose` sets another.

    It also mends what stock parameters get wrong in copies and after ``npx.set_np()``, so the biases
    beside a constrained weight are of this class too.
    """

    recipe = Recipe()
    penalty_param = 0.0
    default_ctx: mx.Context | None = None
    # Counts assignments, so that a trainer notices values that it has not checked.
    revision = 0
    _constraint: Constraint | None = None
    _var_signature: Any = None
    # Blocks whose graphs were traced before the shape was known, with the inputs they were traced for.
    _provisional_graphs: tuple[tuple[HybridBlock, Any], ...] = ()

    @classmethod
    def adopt(cls, param: Parameter) -> ManifoldParameter:
        if type(param) not in (Parameter, cls) or param._stype != "default":
            raise TypeError(f"{param.name} must be an ordinary dense Parameter, got {param!r}")
        param.__class__ = cls
        return param

    @property
    def is_constrained(self) -> bool:
        return not self.recipe.is_free

    @property
    def has_shape(self) -> bool:
        return bool(self._shape) and min(self._shape) > 0

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def constraint(self) -> Constraint:
        if self._constraint is None:
            if not self.has_shape:
                raise ValueError(
                    f"the shape of {self.name} is not known yet: run one batch through the network, "
                    "or give the layer its input size"
                )
            self._constraint = self._fit(self.recipe)
        return self._constraint

    def _fit(self, recipe: Recipe) -> Constraint:
        try:
            return Constraint(recipe, tuple(map(int, self._shape)), self.dtype)
        except ValueError as error:
            raise ValueError(f"cannot constrain {self.name} of shape {self._shape}: {error}") from error

    def impose(self, recipe: Recipe, penalty_param: float) -> None:
        """Set the constraint, and project any values. An error changes nothing."""
        penalty_param = _checks.number("penalty_param", penalty_param, allow_zero=True)
        _checks.float_dtype(f"the dtype of {self.name}", self.dtype)
        constraint = self._fit(recipe) if self.has_shape else None
        if constraint is not None and self.has_data and not recipe.is_free:
            try:
                self.assign(constraint.project(self.raw()))
            except InfeasibleWeightError as error:
                raise InfeasibleWeightError(
                    f"cannot constrain {self.name}: {error}", error.violation
                ) from None
        self.recipe, self.penalty_param, self._constraint = recipe, penalty_param, constraint
        graphs.drop_graphs_using(self)

    def release(self) -> None:
        self.recipe, self.penalty_param, self._constraint = Recipe(), 0.0, None

    def raw(self, ctx: mx.Context | None = None) -> NDArray:
        """`W` as a legacy array, on `ctx` or else on the first context."""
        require_data(self)
        return legacy(self._data[0] if ctx is None else super().data(ctx))

    def assign(self, values: NDArray) -> None:
        with mx.autograd.pause():
            self.set_data(in_current_mode(values))

    # Reading

    def effective(self, weight: Tensor) -> Tensor:
        """``A(weight)``, computed once for a whole traced graph or unrolled sequence."""
        if not self.is_constrained:
            return weight
        scope = calls.innermost(calls.TRACING) if isinstance(weight, Symbol) else None
        scope = scope or calls.innermost(calls.UNROLLING)
        memo = {} if scope is None else scope.memo
        if self not in memo:
            is_symbol = isinstance(weight, Symbol)
            memo[self] = self._trace(legacy(weight)) if is_symbol else self.constraint.A(legacy(weight))
        return in_current_mode(memo[self])

    def _trace(self, weight: Symbol) -> Symbol:
        trace = calls.innermost(calls.TRACING)
        if trace is not None and not self.has_shape:
            # Shape inference cannot pass backward through A. Trace without it now, and again later.
            self._provisional_graphs += ((trace.block, trace.local("args")),)
            return weight
        constraint = self.constraint
        try:
            with mx.name.Prefix(f"{self.name}_"):
                return constraint.A(weight)
        except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            if trace is not None and not trace.block._active:
                return weight  # An eager block, which traces only to infer shapes.
            raise TypeError(
                f"cannot hybridize {self.name} on {constraint!r}: {error}. Write A(X) with operators that "
                "take symbols (see gluon_cdopt.manifolds.operators), or do not hybridize this block"
            ) from error

    def _as_read(self, weight: Tensor) -> Tensor:
        block = calls.reading_block() if self.is_constrained else None
        if block is None or (isinstance(block, FoldsConstraint) and block.weight is self):
            return weight
        deconvolution.protect(block)
        return self.effective(weight)

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        return self._as_read(super().data(ctx))

    def var(self) -> Symbol:
        signature = (self._shape, np.dtype(self.dtype))
        if signature != self._var_signature:  # Gluon keeps the variable of the first trace for ever.
            self._var: Symbol | None = None
            self._var_signature = signature
        return self._as_read(in_current_mode(super().var()))

    def _reduce(self) -> NDArray:
        return super()._reduce() if len(self.list_ctx()) > 1 else super().data().copyto(mx.cpu())

    # Writing

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        super().initialize(init, self.default_ctx if ctx is None else ctx, *args, **kwargs)

    def _finish_deferred_init(self) -> None:
        if not self._deferred_init:
            return
        init, contexts, default_init, values = self._deferred_init
        with mx.autograd.pause():
            if values is None:
                values = self._draw(init, default_init)
            self._deferred_init: tuple[Any, ...] = ()
            self._init_impl(values, contexts)

    def _draw(self, init: Any, default_init: Any) -> NDArray:
        # A vector that follows the net's initializer is drawn as a row, which Xavier accepts.
        shape = (1, *self.shape) if len(self.shape) == 1 and self.init is None else self.shape
        # The mx.np samplers cannot fill float64.
        with mx.util.np_array(mx.npx.is_np_array() and np.dtype(self.dtype) != np.float64):
            values = in_current_mode(mx.nd.zeros(shape, mx.cpu(), self.dtype))
            mx.init.create(default_init)(mx.init.InitDesc(self.name, {"__init__": init}), values)
        values = legacy(values).reshape(self.shape)
        return self.constraint.start_from(values) if self.is_constrained else values

    def _init_impl(self, data: NDArray, ctx_list: list[mx.Context]) -> None:
        super()._init_impl(data if data.stype != "default" else in_current_mode(data), ctx_list)
        self.revision += 1
        provisional, self._provisional_graphs = self._provisional_graphs, ()
        for root, args in provisional:
            others = [p for p in root.collect_params().values() if isinstance(p, ManifoldParameter)]
            for param in others:  # One new trace serves them all.
                param._provisional_graphs = tuple(g for g in param._provisional_graphs if g[0] is not root)
            graphs.retrace(root, args)

    def _load_init(self, data: NDArray, ctx: Any, *args: Any, **kwargs: Any) -> None:
        if ctx is None and not self.has_data and not self._deferred_init:
            ctx = self.default_ctx
        super()._load_init(in_current_mode(data), ctx, *args, **kwargs)

    def set_data(self, data: NDArray) -> None:
        super().set_data(data)
        self.revision += 1

    def cast(self, dtype: Any) -> None:
        if self.is_constrained:
            _checks.float_dtype(f"the dtype of {self.name}", dtype)
        super().cast(dtype)

    # Copying

    def __getstate__(self) -> dict[str, Any]:
        values = self.raw().asnumpy() if self.has_data else None
        transient = {"_grad": None, "_trainer": None, "_var": None, "_provisional_graphs": ()}
        return {**vars(self), **transient, "_data": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self.has_data:
            self._init_impl(from_numpy(state["_data"], ctx=mx.cpu()), self._ctx_list)


def is_constrained(param: Parameter) -> bool:
    return isinstance(param, ManifoldParameter) and param.is_constrained


def require_data(param: Parameter) -> None:
    if param._data is None:
        remedy = "run one batch through the network" if param._deferred_init else "call initialize()"
        raise ValueError(f"{param.name} is not initialized yet: {remedy} first")
