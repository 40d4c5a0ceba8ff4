"""The one mechanism: a parameter that carries its constraint and reads as ``A(W)`` in a forward pass."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import mxnet as mx
import numpy as np
from mxnet.gluon import Block, Parameter, Trainer
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from .. import _checks
from .._arrays import Tensor, as_float_array, from_numpy, in_current_mode, legacy
from .._host import on_host
from ..constraint import Constraint
from ..errors import InfeasibleWeightError, ManifoldWarning
from . import graphs, patches, scope, tracing, upkeep
from .read_only import read_only
from .scope import Reader


class Unmapped(NamedTuple):
    """What a method marked with `folds` gets as its constrained `weight`, to apply `A` itself."""

    param: ManifoldParameter
    raw: Tensor


def folds(hybrid_forward: Any) -> Any:
    """Mark a `hybrid_forward` that can take an `Unmapped` weight. A subclass's own gets ``A(W)``."""
    hybrid_forward.folding = hybrid_forward  # Not a flag, which functools.wraps would hand on.
    return hybrid_forward


class ManifoldParameter(Parameter):
    """A Gluon parameter with a constraint, which is Euclidean until `impose` sets another.

    It also mends what stock parameters get wrong in copies and after ``npx.set_np()``, so the biases
    beside a constrained weight are of this class too.
    """

    # Set by the modules above this one: how a block, and a trainer, are fitted to a constrained weight.
    adapt_block: ClassVar[Callable[[Block], None]]
    adapt_trainer: ClassVar[Callable[[Trainer], None]]

    default_ctx: mx.Context | None = None
    # Those that an operator adds to its product with this weight.
    biases: tuple[Parameter, ...] = ()
    # What the effective weight passes through after A.
    maps: tuple[Any, ...] = ()
    after_initialize: Callable[[], None] | None = None
    # Counts the changes of its values, so that no effective weight outlives them.
    revision = 0
    upkeep: upkeep.Upkeep
    _constraint: Constraint
    _data: Any
    _deferred_init: tuple[Any, ...]
    _grad: Any
    _grad_stype: str
    _stand_ins: dict[mx.Context, tuple[NDArray, NDArray]]
    _var: Symbol | None
    _var_signature: Any = (None, None)
    _warned: frozenset[str] = frozenset()
    _beta_is_traced = _is_loading = False
    _constrained_at = 0

    @classmethod
    def adopt(cls, param: Parameter) -> ManifoldParameter:
        require_adoptable(param)
        if type(param) is Parameter:
            patches.install()
            param.__class__, param._constraint, param.upkeep = cls, Constraint(), upkeep.Upkeep()
            param.upkeep.is_exposed = param.has_data
            param._stand_ins = {}
        return param

    @property
    def is_constrained(self) -> bool:
        return not self._constraint.is_free

    @property
    def is_plain(self) -> bool:
        """Whether it reads as it is stored."""
        return self._constraint.is_free and not self.maps

    @property
    def is_restored(self) -> bool:
        return self._constraint.restore and not self._constraint.is_free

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

    @property
    def restore(self) -> bool:
        return self._constraint.restore

    @restore.setter
    def restore(self, value: bool) -> None:
        if _checks.flag("restore", value) != self.restore:
            constraint = copy.copy(self._constraint)
            constraint.restore = bool(value)
            enlist_trainer(self, constraint)
            self._constraint = constraint
            self.upkeep.handed_out()

    def impose(self, constraint: Constraint, values: NDArray | None = None) -> None:
        """Set the constraint, with the `values` that `prepare` gave for it."""
        self._constraint, self._warned = constraint, frozenset()
        if values is not None:
            self.assign(values)
        graphs.invalidate(self)
        if self.is_constrained:
            self._constrained_at = self._changed_at

    def drop_maps(self) -> None:
        self.maps = ()
        graphs.invalidate(self)

    def warn(self, cause: str, message: str) -> None:
        if cause not in self._warned:
            self._warned |= {cause}
            warnings.warn(f"{self.name} {message}", ManifoldWarning, stacklevel=3)

    # Reading

    def raw(self, ctx: mx.Context | None = None) -> NDArray:
        """`W` as it lies: a legacy array, on `ctx` or else on the first context, that is not to be kept."""
        require_data(self)
        return legacy(self._data[0] if ctx is None else super().data(ctx))

    def current(self, ctx: mx.Context | None = None) -> NDArray:
        """`raw`, once what was written by hand has been projected."""
        self._prepare_to_read(scope.call.get())
        return self.raw(ctx)

    def seen(self) -> NDArray:
        """`current` for a report, which also shows a weight that cannot be used."""
        if self.is_restored and self.has_data:
            self.upkeep.before_looking(self)
        return self.raw()

    def raw_var(self) -> Symbol:
        if (trace := tracing.trace.get()) is not None:
            trace.is_ours = True
        shape, dtype = signature = (self.shape, np.dtype(self.dtype))
        if signature != self._var_signature:  # Gluon keeps the variable of the first trace for ever.
            if self._var is not None and trace is not None and self in trace.unshaped:
                self._var._set_attr(__shape__=str(tuple(shape)))
            else:
                forget_variable(self)
            self._var_signature = signature
        return in_current_mode(super().var())

    def effective(self, weight: Tensor) -> Tensor:
        """``A(weight)`` through the maps: a legacy tensor, computed once for a traced graph or a sequence."""
        is_symbol, trace = isinstance(weight, Symbol), tracing.trace.get()
        if is_symbol and trace is not None and not self.has_shape:
            trace.unshaped[self] = legacy(weight)
        if is_symbol and tracing.is_sketching():
            return legacy(weight)
        memo = trace.effective if is_symbol and trace is not None else scope.sequence.get()
        place = tracing.subgraph_name() if is_symbol else (weight.context, mx.autograd.is_recording())
        key = (self, self.revision, place)
        apply: Callable[[Tensor], Tensor] = self._traced_a if is_symbol else self._mapped
        if memo is None:
            return apply(legacy(weight))
        if key not in memo:
            memo[key] = apply(legacy(weight))
        return memo[key]

    def _mapped(self, weight: Tensor) -> Tensor:
        weight = self.constraint.A(weight) if self.is_constrained else weight
        for weight_map in self.maps:
            weight = weight_map(self, weight)
        return weight

    def _traced_a(self, weight: Symbol) -> Symbol:
        def apply(constraint: Constraint, weight: Symbol) -> Symbol:
            try:
                with mx.name.Prefix(f"{self.name}_{tracing.subgraph_name()}"):
                    return self._mapped(weight)
            except (TypeError, AttributeError, AssertionError, NotImplementedError) as error:
                culprit = "its map and A(X)" if self.maps else "A(X)"
                raise TypeError(
                    f"cannot hybridize {self.name} on {constraint!r}: {error}. Write {culprit} with "
                    "operators that take symbols (see gluon_cdopt.manifolds.operators), or do not hybridize"
                ) from error

        return self.traced(apply, lambda weight: weight, weight)

    def traced(
        self, function: Callable[..., Symbol], sketch: Callable[..., Symbol], weight: Symbol
    ) -> Symbol:
        """``function(constraint, weight)``, for which `sketch` stands in while the shape is not known."""
        trace = tracing.trace.get()

        def either(weight: Symbol) -> Symbol:
            if trace is None or (self.has_shape and not trace.is_sketching):
                return function(self.constraint, weight)
            if not self.has_shape:  # Shape inference cannot pass backward through A.
                trace.unshaped[self] = weight
            trace.is_provisional |= not trace.is_sketching
            return sketch(weight)

        return either(weight) if self.has_shape else tracing.needs_shapes(either)(weight)

    def _prepare_to_read(self, call: scope.Call | None) -> bool:
        """Restore the weight if this reader needs that. Returns whether it computes with the weight."""
        if not self.is_restored or self._data is None:
            return call is not None or (bool(self.maps) and mx.autograd.is_recording())
        if mx.autograd.is_recording():
            self.upkeep.before_recording(self, is_first_read=call is None or self not in call.checked)
            if call is not None:
                call.checked.add(self)
            return True
        (self.upkeep.before_looking if call is None else self.upkeep.before_inference)(self)
        return call is not None

    def _in_forward_pass(self, weight: Tensor, call: scope.Call | None) -> Any:
        if call is not None and call.reader is Reader.HYBRID_FORWARD:
            block: Any = call.block
            ManifoldParameter.adapt_block(block)
            function = getattr(block.hybrid_forward, "__func__", None)
            if getattr(function, "folding", False) is function and block.weight is self and not self.maps:
                return Unmapped(self, legacy(weight))
        effective = self.effective(weight)
        return read_only(effective) if isinstance(effective, NDArray) else in_current_mode(effective)

    def _lent(self, arrays: Any) -> Any:
        self.upkeep.handed_out()
        self.revision += 1
        return arrays

    def _with_gradient(self, weight: NDArray) -> NDArray:
        """MKLDNN gives a bias a gradient only if the weight of its product takes one too."""
        is_needed = self._grad is None and any(bias._grad is not None for bias in self.biases)
        if not (is_needed and mx.autograd.is_recording()):
            return weight
        original, stand_in = self._stand_ins.get(weight.context, (None, None))
        if original is not weight:
            stand_in = weight.detach()
            stand_in.attach_grad()
            self._stand_ins[weight.context] = weight, stand_in
        return stand_in

    def data(self, ctx: mx.Context | None = None) -> NDArray:
        weight, call = super().data(ctx), scope.call.get()
        is_fed = call is not None and call.reader is Reader.GRAPH
        if self.is_plain:
            return weight if call is None or call.reader is Reader.FORWARD else self._with_gradient(weight)
        if not self._prepare_to_read(call):
            return self._lent(weight)
        weight = self._with_gradient(weight)
        return weight if is_fed else self._in_forward_pass(weight, call)

    def list_data(self) -> list[NDArray]:
        arrays = super().list_data()
        if self.is_plain:
            return arrays
        if mx.autograd.is_recording():
            return [self.data(ctx) for ctx in self._ctx_list]
        self._prepare_to_read(None)
        return self._lent(arrays)

    def raw_for_user(self, ctx: mx.Context | None) -> NDArray:
        self.current(ctx)
        return self._lent(super().data(ctx))

    def var(self) -> Symbol:
        call = scope.call.get()
        is_mapped = not self.is_plain and call is not None and call.reader is not Reader.GRAPH
        return self._in_forward_pass(self.raw_var(), call) if is_mapped else self.raw_var()

    def _reduce(self) -> NDArray:
        """What is saved. It raises before Gluon opens the file."""
        copies = legacy(super().list_data())
        if self.is_restored:
            self.upkeep.before_saving(self)
        with mx.autograd.pause():
            values = copies[0].copyto(mx.cpu())
            if len(copies) > 1:
                values = mx.nd.add_n(*(data.copyto(mx.cpu()) for data in copies)) / len(copies)
                is_averaged = self.is_restored and self.upkeep.as_loaded is None
                values = upkeep.restored(self, values) if is_averaged else values
        if self.is_constrained and not np.isfinite(on_host([values])[0]).all():
            raise InfeasibleWeightError(
                f"{self.name} holds NaN or infinity, so nothing was saved. Go back to the last checkpoint"
            )
        return in_current_mode(values)

    # Writing

    def assign(self, values: NDArray) -> None:
        """Store values that are feasible."""
        with mx.autograd.pause():
            self._store(in_current_mode(values))

    def _store(self, values: Any) -> None:
        if self.has_data and len(self._shape) > 2:
            on_host(legacy(self._data))  # Inference may have left a kernel in a layout that takes no write.
        super().set_data(values)
        self._changed()

    def _changed(self) -> None:
        self.revision += 1
        self.upkeep.assigned()
        if (follow := getattr(self._trainer, "_follow", None)) is not None:
            follow(self)

    def set_data(self, data: Any) -> None:
        if self.is_restored and not self._is_loading and (self.has_data or self._deferred_init):
            data = data.tostype("default") if getattr(data, "stype", "default") != "default" else data
            with mx.autograd.pause():
                values = as_float_array(f"the values of {self.name}", data).astype(self.dtype, copy=False)
                self.shape = values.shape
                data = in_current_mode(upkeep.restored(self, values))
        self._store(data)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        kept = self._data, self._grad, self._deferred_init
        try:
            super().initialize(init, self.default_ctx if ctx is None else ctx, *args, **kwargs)
        except InfeasibleWeightError:
            self._data, self._grad, self._deferred_init = kept
            raise
        if self.after_initialize is not None:
            self.after_initialize()

    def _finish_deferred_init(self) -> None:
        if not self._deferred_init:
            return
        init, contexts, default_init, values = self._deferred_init
        zeros: list[str] = []
        with mx.autograd.pause(), upkeep.naming(self):
            if values is None:
                try:
                    values, zeros = self._draw(init, default_init)
                except (
                    InfeasibleWeightError
                ):  # About one large square draw in a hundred is singular by chance.
                    values, zeros = self._draw(init, default_init)
            self._deferred_init = ()
            self._init_impl(values, contexts)
        if zeros:
            self.warn(
                "zeros",
                f"starts at random in {'; '.join(dict.fromkeys(zeros))}: its initial values there are zero, "
                f"which has no projection onto {self.constraint!r}",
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
        self.upkeep = upkeep.Upkeep()
        self._changed()

    def _init_grad(self) -> None:
        if self.is_constrained and self.grad_req == "add" and self._grad_stype != "default":
            self._grad_stype = "default"  # A lookup cannot add to a sparse gradient.
            graphs.invalidate(self)
        super()._init_grad()

    def _load_init(self, data: NDArray, ctx: Any, *args: Any, **kwargs: Any) -> None:
        if ctx is None and not self.has_data and not self._deferred_init:
            ctx = self.default_ctx
        self._is_loading = True
        try:
            super()._load_init(in_current_mode(data), ctx, *args, **kwargs)
        finally:
            self._is_loading = False
        if self.is_constrained:
            self.upkeep.loaded(self)

    def _set_trainer(self, trainer: Trainer) -> None:
        super()._set_trainer(trainer)
        if self.is_restored and trainer is not None:
            self.upkeep.is_suspect, self.upkeep.passed = True, None  # The tolerance may be another.
            ManifoldParameter.adapt_trainer(trainer)

    def _keeping_status(self, change: Callable[[], None]) -> None:
        """Run what replaces the arrays by others with the same values, as nearly as their dtype allows."""
        if self.has_data:
            self.seen()
        was_loaded = self.upkeep.as_loaded is not None
        change()
        self._changed()
        self.upkeep.is_suspect = True
        if was_loaded:
            self.upkeep.loaded(self)

    def reset_ctx(self, ctx: Any) -> None:
        def move() -> None:
            contexts = [ctx or mx.current_context()] if ctx is None or isinstance(ctx, mx.Context) else ctx
            with mx.autograd.pause():
                self._init_impl(self.raw(), contexts)

        self._keeping_status(move) if self.is_constrained and self.has_data else super().reset_ctx(ctx)

    def cast(self, dtype: Any) -> None:
        if self.is_constrained:
            _checks.float_dtype(f"the dtype of {self.name}", dtype)
        self._keeping_status(lambda: Parameter.cast(self, dtype))
        for weight_map in self.maps:
            weight_map.block.cast(dtype)

    # Copying

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_data": self.seen().asnumpy() if self.has_data else None, "_changed_at": 0}
        for name in "upkeep", "_stand_ins", "_warned", "_constrained_at", "_var_signature":
            state.pop(name, None)
        return {**state, "_grad": None, "_trainer": None, "_var": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_changed_at" not in state:  # Pickled by 0.1.0, which kept the constraint's keywords apart.
            keywords = vars(state.pop("recipe")) if "recipe" in state else {}
            state["_constraint"] = Constraint(beta=state.pop("penalty_param", 0), **keywords)
        patches.install()
        self.__dict__.update(state, upkeep=upkeep.Upkeep(), _stand_ins={}, _var_signature=(None, None))
        if self.has_data:
            self._init_impl(from_numpy(state["_data"], ctx=mx.cpu()), self._ctx_list)
            if self.is_constrained:
                self.upkeep.loaded(self)


def has_shape(param: Parameter) -> bool:
    return bool(param._shape) and min(param._shape) > 0


def stored(param: Parameter) -> Any:
    """The first copy of any parameter's values as a legacy array, if it has values."""
    return None if param._data is None else legacy(param._data[0])


def stored_gradient(param: Parameter, context: int) -> NDArray:
    return legacy(param._grad[context])


def is_constrained(param: Parameter) -> bool:
    return isinstance(param, ManifoldParameter) and param.is_constrained


def is_plain(param: Parameter) -> bool:
    return not isinstance(param, ManifoldParameter) or param.is_plain


def is_restored(param: Parameter) -> bool:
    """Whether `param` is kept on its manifold by more than its penalty."""
    return isinstance(param, ManifoldParameter) and param.is_restored


def forget_variable(param: Parameter) -> None:
    param._var = None
    # Making a variable turns a constant initializer's array into a list, on which it fails the next time.
    if isinstance(param.init, mx.init.Constant) and isinstance(param.init._kwargs["value"], list):
        param.init._kwargs["value"] = np.array(param.init._kwargs["value"])


def enlist_trainer(param: Parameter, constraint: Constraint) -> None:
    """Make the trainer that holds `param` ready to keep `constraint`, or raise if it cannot be."""
    if param._trainer is not None and constraint.restore and not constraint.is_free:
        try:
            ManifoldParameter.adapt_trainer(param._trainer)
        except ValueError as error:
            raise ValueError(f"cannot keep {param.name} on its manifold: {error}") from None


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
        note = constraint.layout_note(param._shape)
        raise ValueError(f"cannot constrain {param.name} of shape {param._shape}: {error}{note}") from error


def prepare(param: Parameter, constraint: Constraint) -> NDArray | None:
    """Do all that can fail in constraining `param`, and change nothing. Returns its projected values."""
    require_adoptable(param)
    _checks.float_dtype(f"the dtype of {param.name}", param.dtype)
    if has_shape(param):
        _fit(constraint, param)
    values = stored(param)
    if values is None and param._deferred_init and param._deferred_init[3] is not None:
        values = as_float_array(param.name, param._deferred_init[3]).astype(param.dtype)
    try:
        with mx.autograd.pause():
            return None if values is None or constraint.is_free else constraint.project(values)
    except InfeasibleWeightError as error:
        message = f"cannot constrain {param.name}: {error}{constraint.layout_note(param._shape)}"
        raise InfeasibleWeightError(message, error.violation) from None
