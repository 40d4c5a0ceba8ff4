"""The one mechanism: a parameter that carries its constraint and reads as ``A(W)`` in a forward pass."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter
from mxnet.gluon.loss import Loss
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, from_numpy, in_current_mode, legacy
from ..constraint import Constraint
from ..errors import InfeasibleWeightError, ManifoldWarning
from . import deconvolution, graphs, scope

# Loading or saving a weight whose effective value is further off than this gives a warning.
MAX_QUIET_VIOLATION = 1e-2
_SAY_WHICH = "Say which you mean, with gluon_cdopt.effective_weight(param) or gluon_cdopt.raw_weight(param)"
_folding_methods: set[Callable[..., Any]] = set()


class Unmapped(NamedTuple):
    """What a method marked with `folds` gets as its constrained `weight`, to apply `A` itself."""

    param: ManifoldParameter
    raw: Tensor


def folds(hybrid_forward: Any) -> Any:
    """Mark a `hybrid_forward` that can take an `Unmapped` weight. A subclass's own gets ``A(W)``."""
    _folding_methods.add(hybrid_forward)
    return hybrid_forward


class ManifoldParameter(Parameter):
    """A Gluon parameter with a constraint, which is Euclidean until `impose` sets another.

    It also mends what stock parameters get wrong in copies and after ``npx.set_np()``, so the biases
    beside a constrained weight are of this class too.
    """

    default_ctx: mx.Context | None = None
    # Counts assignments, so that a trainer notices values that it has not checked.
    revision = 0
    _constraint: Constraint
    _grad_stype: str
    _var_signature: Any = None
    _warned: frozenset[str] = frozenset()
    _beta_is_traced = False

    @classmethod
    def adopt(cls, param: Parameter) -> ManifoldParameter:
        require_adoptable(param)
        if type(param) is Parameter:
            param.__class__, param._constraint = cls, Constraint()
        return param

    @property
    def is_constrained(self) -> bool:
        return not self._constraint.is_free

    @property
    def has_shape(self) -> bool:
        return has_shape(self)

    @property
    def has_data(self) -> bool:
        return self._data is not None

    @property
    def declared(self) -> Constraint:
        """The constraint, which may not be fitted to a shape yet."""
        return self._constraint

    @property
    def constraint(self) -> Constraint:
        if not self._constraint.weight_shape:
            if not self.has_shape:
                raise ValueError(
                    f"the shape of {self.name} is not known yet: run one batch through the network, "
                    "or give the layer its input size"
                )
            _fit(self._constraint, self)
        return self._constraint

    @property
    def penalty_param(self) -> float:
        return self._constraint.beta

    @penalty_param.setter
    def penalty_param(self, value: float) -> None:
        value = _checks.number("penalty_param", value, allow_zero=True)
        if self._beta_is_traced and value != self._constraint.beta:
            graphs.invalidate(self)
        self._constraint.beta = value

    def impose(self, constraint: Constraint, values: NDArray | None = None) -> None:
        """Set the constraint, with the `values` that `prepare` gave for it."""
        if values is not None:
            self.assign(values)
        self._constraint, self._warned = constraint, frozenset()
        self.revision += 1
        graphs.invalidate(self)

    def warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned |= {cause}
            warnings.warn(f"{self.name} {message}", ManifoldWarning, stacklevel=3)

    # Reading

    def raw(self, ctx: mx.Context | None = None) -> NDArray:
        """`W` as a legacy array, on `ctx` or else on the first context."""
        require_data(self)
        return legacy(self._data[0] if ctx is None else super().data(ctx))

    def effective(self, weight: Tensor) -> Tensor:
        """``A(weight)`` as a legacy tensor, computed once for a whole traced graph or unrolled sequence."""
        is_symbol, trace = isinstance(weight, Symbol), graphs.trace.get()
        memo = trace.effective if is_symbol and trace is not None else scope.sequence.get()
        place = graphs.subgraph_name() if is_symbol else (weight.context, mx.autograd.is_recording())
        key = (self, self.revision, place)
        apply: Callable[[Tensor], Tensor] = self._traced_a if is_symbol else self.constraint.A
        if memo is None:
            return apply(legacy(weight))
        if key not in memo:
            memo[key] = apply(legacy(weight))
        return memo[key]

    def _traced_a(self, weight: Symbol) -> Symbol:
        trace = graphs.trace.get()
        if trace is not None and not self.has_shape:
            trace.provisional = True  # Shape inference cannot pass backward through A.
            return weight
        if trace is not None and trace.is_rehearsal:
            return weight
        constraint = self.constraint
        try:
            with mx.name.Prefix(f"{self.name}_{graphs.subgraph_name()}"):
                return constraint.A(weight)
        except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
            if trace is not None and not trace.root._active:
                trace.provisional = True  # An eager block, which traces only to infer shapes.
                return weight
            raise TypeError(
                f"cannot hybridize {self.name} on {constraint!r}: {error}. Write A(X) with operators that "
                "take symbols (see gluon_cdopt.manifolds.operators), or do not hybridize this block"
            ) from error

    def _as_read(self, weight: Tensor) -> Any:
        call = scope.call.get()
        if call is scope.FEEDING or not self.is_constrained:
            return weight
        if call is None:
            if isinstance(weight, NDArray):
                self._warn_if_recorded("data() outside any forward pass")
            return weight
        block: Any = call.block
        deconvolution.protect(block)
        if isinstance(block, Loss) and (block.params._shared or self not in block.params.values()):
            message = (
                f"is read in the loss {block.name}, where it is the effective weight A(W), on which a "
                f"regularizer of the constraint vanishes. {_SAY_WHICH}"
            )
            call.doubts.setdefault(self, functools.partial(self.warn, "loss", message))
        method = getattr(block.hybrid_forward, "__func__", None) if call.collects else None
        if method in _folding_methods and block.weight is self and self.has_shape:
            return Unmapped(self, legacy(weight))
        effective = self.effective(weight)
        return scope.read_only(effective) if isinstance(effective, NDArray) else in_current_mode(effective)

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        return self._as_read(super().data(ctx))

    def list_data(self) -> list[NDArray]:
        self._warn_if_recorded("list_data()")
        return super().list_data()

    def _warn_if_recorded(self, reader: str) -> None:
        if self.is_constrained and mx.autograd.is_recording() and scope.call.get() is not scope.FEEDING:
            gives = "which gives the raw weight W and not the effective weight A(W)"
            self.warn("read", f"is read under autograd.record() by {reader}, {gives}. {_SAY_WHICH}")

    def var(self) -> Symbol:
        signature = (self._shape, np.dtype(self.dtype))
        if signature != self._var_signature:  # Gluon keeps the variable of the first trace for ever.
            self._var: Symbol | None = None
            self._var_signature = signature
        return self._as_read(in_current_mode(super().var()))

    def _reduce(self) -> NDArray:
        values = scope.within(scope.call, scope.FEEDING, super()._reduce)
        if scope.call.get() is not scope.FEEDING:
            remedy = "Train with ManifoldTrainer, or add get_quad_penalty(net) with a larger penalty_param"
            self._warn_if_off("saved", remedy)
        return values

    def _warn_if_off(self, action: str, remedy: str) -> None:
        if self.is_constrained and action not in self._warned:
            violation = self.constraint.effective_violation(self.raw())
            if not violation <= MAX_QUIET_VIOLATION:
                cause = (
                    f"was {action} off {self.constraint!r}: its effective value has ||C|| = {violation:.3g}"
                )
                self.warn(action, f"{cause}. No value was changed. {remedy}")

    # Writing

    def assign(self, values: NDArray) -> None:
        with mx.autograd.pause():
            self.set_data(in_current_mode(values))

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        super().initialize(init, self.default_ctx if ctx is None else ctx, *args, **kwargs)

    def _finish_deferred_init(self) -> None:
        if not self._deferred_init:
            return
        init, contexts, default_init, values = self._deferred_init
        redrawn: list[str] = []
        with mx.autograd.pause():
            if values is None:
                values, redrawn = self._draw(init, default_init)
            if redrawn:  # About one large square draw in a hundred is singular by chance.
                values, redrawn = self._draw(init, default_init)
            self._deferred_init: tuple[Any, ...] = ()
            self._init_impl(values, contexts)
        if redrawn:
            self.warn(
                "redrawn",
                f"starts at random in {'; '.join(dict.fromkeys(redrawn))}: its initial values there (zero or "
                f"rank-deficient) have no projection onto {self.constraint!r}. Give values that have one",
            )

    def _draw(self, init: Any, default_init: Any) -> tuple[NDArray, list[str]]:
        # A vector that follows the net's initializer is drawn as a row, which Xavier accepts.
        shape = (1, *self.shape) if len(self.shape) == 1 and self.init is None else self.shape
        # The mx.np samplers cannot fill float64.
        with mx.util.np_array(mx.npx.is_np_array() and np.dtype(self.dtype) != np.float64):
            values = in_current_mode(mx.nd.zeros(shape, mx.cpu(), self.dtype))
            mx.init.create(default_init)(mx.init.InitDesc(self.name, {"__init__": init}), values)
        values = legacy(values).reshape(self.shape)
        return self.constraint.start_from(values) if self.is_constrained else (values, [])

    def _init_impl(self, data: NDArray, ctx_list: list[mx.Context]) -> None:
        super()._init_impl(data if data.stype != "default" else in_current_mode(data), ctx_list)
        self.revision += 1

    def _init_grad(self) -> None:
        if self.is_constrained and self.grad_req == "add" and self._grad_stype != "default":
            self._grad_stype = "default"  # A lookup cannot add to a sparse gradient.
            graphs.invalidate(self)
        super()._init_grad()

    def _load_init(self, data: NDArray, ctx: Any, *args: Any, **kwargs: Any) -> None:
        if ctx is None and not self.has_data and not self._deferred_init:
            ctx = self.default_ctx
        super()._load_init(in_current_mode(data), ctx, *args, **kwargs)
        remedy = "If it was trained without the constraint, load it into plain layers and then call constrain"
        self._warn_if_off("loaded", remedy)

    def set_data(self, data: NDArray) -> None:
        super().set_data(data)
        self.revision += 1

    def reset_ctx(self, ctx: Any) -> None:
        scope.within(scope.call, scope.FEEDING, super().reset_ctx, ctx)

    def cast(self, dtype: Any) -> None:
        if self.is_constrained:
            _checks.float_dtype(f"the dtype of {self.name}", dtype)
        super().cast(dtype)
        self.revision += 1

    # Copying

    def __getstate__(self) -> dict[str, Any]:
        values = self.raw().asnumpy() if self.has_data else None
        transient: dict[str, Any] = {
            "_grad": None,
            "_trainer": None,
            "_var": None,
            "_changed_at": 0,
            "_warned": frozenset(),
        }
        return {**vars(self), **transient, "_data": values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_changed_at" not in state:  # Pickled by 0.1.0, which kept the constraint's keywords apart.
            keywords = vars(state.pop("recipe")) if "recipe" in state else {}
            state["_constraint"] = Constraint(beta=state.pop("penalty_param", 0), **keywords)
        self.__dict__.update(state)
        if self.has_data:
            self._init_impl(from_numpy(state["_data"], ctx=mx.cpu()), self._ctx_list)


def has_shape(param: Parameter) -> bool:
    return bool(param._shape) and min(param._shape) > 0


def stored(param: Parameter) -> NDArray | None:
    """The first copy of any parameter's values as a legacy array, if it has values."""
    return None if param._data is None else legacy(param._data[0])


def is_constrained(param: Parameter) -> bool:
    return isinstance(param, ManifoldParameter) and param.is_constrained


def is_restored(param: Parameter) -> bool:
    """Whether steps of `param` are capped and restored."""
    return is_constrained(param)


def require_adoptable(param: Parameter) -> None:
    if type(param) not in (Parameter, ManifoldParameter) or param._stype != "default":
        raise TypeError(f"{param.name} must be an ordinary dense Parameter, got {param!r}")


def require_data(param: Parameter) -> None:
    if param._data is None:
        remedy = "run one batch through the network" if param._deferred_init else "call initialize()"
        raise ValueError(f"{param.name} is not initialized yet: {remedy} first")


def _fit(constraint: Constraint, param: Parameter) -> None:
    try:
        constraint.fit(tuple(map(int, param._shape)), param.dtype)
    except ValueError as error:
        raise ValueError(f"cannot constrain {param.name} of shape {param._shape}: {error}") from error


def prepare(param: Parameter, constraint: Constraint) -> NDArray | None:
    """Do all that can fail in constraining `param`, and change nothing. Returns its projected values."""
    require_adoptable(param)
    _checks.float_dtype(f"the dtype of {param.name}", param.dtype)
    if has_shape(param):
        _fit(constraint, param)
    values = stored(param)
    try:
        return None if values is None or constraint.is_free else constraint.project(values)
    except InfeasibleWeightError as error:
        raise InfeasibleWeightError(f"cannot constrain {param.name}: {error}", error.violation) from None


def read_raw(param: Parameter, ctx: mx.Context | None) -> Tensor:
    """`W` as the forward pass in progress can use it: a variable, or the array on `ctx`."""
    if not isinstance(param, Parameter):
        raise TypeError(f"param must be a Gluon Parameter, such as layer.weight; got {type(param).__name__}")
    if (call := scope.call.get()) is not None and call is not scope.FEEDING:
        call.doubts[param] = lambda: None
    if scope.is_symbolic():
        graphs.depend_on([param])
        return scope.within(scope.call, scope.FEEDING, param.var)
    require_data(param)
    return in_current_mode(scope.within(scope.call, scope.FEEDING, param.data, ctx))


def penalty(terms: dict[ManifoldParameter, float], ctx: mx.Context | None, like: Parameter | None) -> Tensor:
    """The sum of each factor times ``||C(W)||_F^2``, as the current mode's scalar; zero is `like`'s kind."""
    is_symbolic, trace, parts = scope.is_symbolic(), graphs.trace.get(), []
    for param, factor in terms.items():
        param._beta_is_traced |= is_symbolic
        if not factor:
            continue
        if is_symbolic and trace is not None and not param.has_shape:
            trace.provisional = True
            continue
        if ctx is None and not is_symbolic and mx.autograd.is_recording() and len(param.list_ctx()) > 1:
            raise ValueError(
                f"{param.name} is on several contexts, {param.list_ctx()}: "
                "pass the context of the loss that the penalty is added to, as ctx"
            )
        weight = legacy(read_raw(param, ctx)) if is_symbolic else param.raw(ctx)
        parts.append(factor * param.constraint.squared_violation(weight))
    dtype = "float32" if like is None else like.dtype
    if parts:
        total = sum(parts[1:], parts[0])
    elif is_symbolic:
        total = mx.sym.zeros((1,), dtype)
    else:
        total = mx.nd.zeros(1, ctx or (like and like.list_ctx()[0]), dtype)
    return total.as_np_ndarray().reshape(()) if mx.npx.is_np_array() else total
