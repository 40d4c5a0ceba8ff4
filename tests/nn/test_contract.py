"""What every exported layer promises."""

import copy
import inspect

import gluon_cdopt
from gluon_cdopt import ManifoldTrainer, feasibility_report, freeze, get_quad_penalty
from gluon_cdopt import manifolds as m
from gluon_cdopt.manifolds import Euclidean, Oblique, Sphere, Stiefel
from tests.nn.cases import EVERY_LAYER, GEOMETRY, GEOMETRY_WITH_WEIGHTS, TWINS, WEIGHTED, Parent, over
from tests.support import (
    TOLERANCE,
    array,
    assert_close,
    assert_current_kind,
    assert_gradient,
    assert_same_weights,
    exported_operators,
    load_export,
    manifold_warnings,
    needs_a_gpu,
    normal,
    nudge,
    numpy,
    ready,
    repickled,
    restore_again,
    run_python,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest


def drifted(case, hybrid, inputs, **keywords):
    """A network that has run once, with its weights off their manifolds."""
    net = Parent(case.build(**keywords))
    net.cast(inputs[0].dtype)
    ready(net, hybrid, ctx=inputs[0].ctx, init=mx.init.Normal(0.3))
    with mx.autograd.record():
        net(*inputs)
    for param in net.collect_params().values():
        nudge(param)
    return net


def stock_twin(case, params, dtype):
    stock = Parent(case.build_stock())
    stock.cast(dtype)
    stock.initialize()
    for name, param in stock.layer._reg_params.items():
        param.shape = params[name].shape
        param._finish_deferred_init()
        param.set_data(array(params[name], dtype))
    return stock


def oracle(case, manifold_class, inputs, raw):
    """The output by NumPy, or by stock Gluon with the weights that NumPy maps."""
    params = {
        name: case.effective(manifold_class, w) if case.constrains(name) else w for name, w in raw.items()
    }
    if case.formula:
        return case.formula(*inputs, **params)
    if case.cls is gluon_cdopt.ManifoldConv3DTranspose:  # Stock Gluon has none in float64.
        return scattered(inputs[0], case.arguments["strides"], **params)
    with mx.util.np_array(False), mx.util.np_shape(False):
        stock, x = stock_twin(case, params, "float64").layer, array(inputs[0], "float64")
        if hasattr(stock, "unroll"):
            return numpy(
                stock.unroll(3, x, stock.begin_state(len(x), dtype="float64"), merge_outputs=True)[0]
            )
        return numpy(stock(x))


def scattered(x, strides, weight, bias):
    """A transposed convolution by its definition: each input position adds a copy of the kernel."""
    kernel = weight.shape[2:]
    y = np.zeros((len(x), len(bias), *((n - 1) * s + k for n, s, k in zip(x.shape[2:], strides, kernel))))
    for position in np.ndindex(x.shape[2:]):
        window = [slice(i * s, i * s + k) for i, s, k in zip(position, strides, kernel)]
        y[(..., *window)] += np.tensordot(x[(..., *position)], weight, 1)
    return y + bias[:, None, None, None]


def raw_weights(net):
    return {name: numpy(param) for name, param in net.layer._reg_params.items()}


def take_step(net, inputs, trainer=None):
    trainer = trainer or mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})
    with mx.autograd.record():
        output = net(*inputs)
        loss = (output * normal(*output.shape, ctx=output.ctx)).sum()
    loss.backward()
    trainer.step(1)


def test_every_exported_layer_has_a_case():
    modules = gluon_cdopt, gluon_cdopt.geometry
    exported = [getattr(module, name) for module in modules for name in module.__all__]
    layers = {item for item in exported if isinstance(item, type) and issubclass(item, mx.gluon.HybridBlock)}
    assert layers == {case.cls for case in EVERY_LAYER}, "see tests/nn/cases.py"


@over(EVERY_LAYER)
@pytest.mark.parametrize(
    ("manifold_class", "mode", "hybrid", "dtype"),
    [  # Every pair of values occurs.
        (Euclidean, "nd", False, "float64"),
        (Euclidean, "np", True, "float32"),
        (Sphere, "nd", True, "float32"),
        (Sphere, "np", False, "float64"),
        (Oblique, "nd", False, "float32"),
        (Oblique, "np", True, "float64"),
        (Stiefel, "nd", True, "float64"),
        (Stiefel, "np", False, "float32"),
    ],
    indirect=["mode"],
)
def test_output_and_gradients_use_the_effective_weight(case, manifold_class, mode, hybrid, dtype):
    assert_uses_the_effective_weight(case, manifold_class, hybrid, dtype)


ANY_SHAPE = [
    (m.FixedRank, {"rank": 2}),
    *((cls, {}) for cls in (m.SpectralBall, m.Simplex, m.Lorentz, m.PoincareBall)),
]
SQUARE = [(cls, {}) for cls in (m.PositiveDefinite, m.DoublyStochastic, m.ComplexStiefel)]


ONE_OF_A_KIND = ("MyDense", "Bilinear", "Embedding", "Conv2D", "Conv1DTranspose", "RNN", "GRUCell")


@over([case for case in WEIGHTED if case.cls.__name__.endswith(ONE_OF_A_KIND)])
def test_other_families_compute_train_and_freeze(case, mode):
    families = ANY_SHAPE + SQUARE * ("hidden_size" in case.arguments)
    for index, (cls, args) in list(enumerate(families))[mode == "np" :: 2]:
        net, inputs = assert_uses_the_effective_weight(
            case, cls, index % 4 < 2, "float32", manifold_args=args
        )
        restore_again(net)
        take_step(net, inputs, ManifoldTrainer(net.collect_params(), "adam", {"learning_rate": 1}))
        assert max(row.effective for row in feasibility_report(net).values()) <= 1e-3
        assert_close(freeze(net)(*inputs), net(*inputs), 1e-2)


def assert_uses_the_effective_weight(case, manifold_class, hybrid, dtype, **keywords):
    inputs = case.inputs(dtype, mx.cpu(1))
    net = drifted(case, hybrid, inputs, manifold_class=manifold_class, **keywords)
    takes_indices = case.cls is gluon_cdopt.ManifoldEmbedding
    inputs[0].attach_grad("null" if takes_indices else "write")
    with mx.autograd.record():
        output = net(*inputs)
    assert_current_kind(output)
    assert (output.dtype, output.ctx) == (np.dtype(dtype), mx.cpu(1))
    values, raw = [numpy(x) for x in inputs], raw_weights(net)
    assert_close(output, oracle(case, manifold_class, values, raw), TOLERANCE[dtype])

    head, tolerance = np.random.standard_normal(output.shape), max(TOLERANCE[dtype], 1e-7)
    output.backward(array(head, dtype, mx.cpu(1)))

    def loss(x=values[0], **changed):
        return np.vdot(head, oracle(case, manifold_class, [x, *values[1:]], {**raw, **changed}))

    for name in raw if case in GEOMETRY else filter(case.constrains, raw):
        gradient = getattr(net.layer, name).grad()
        assert_gradient(gradient, lambda w, name=name: loss(**{name: w}), raw[name], tolerance)
    if not takes_indices:
        assert_gradient(inputs[0].grad, loss, values[0], tolerance)
    return net, inputs


@over(WEIGHTED)
def test_the_graph_of_the_first_recorded_call_applies_a(case, mode):
    inputs = case.inputs()
    net = ready(Parent(case.build(Sphere)), hybrid=True)
    with mx.autograd.record():
        output = net(*inputs)
        loss = (output * normal(*output.shape)).sum()
    loss.backward()
    for name, raw in raw_weights(net).items():
        if case.constrains(name):  # Only through A is the gradient tangent to the sphere.
            gradient = numpy(getattr(net.layer, name).grad())
            assert abs(np.vdot(gradient, raw)) < 1e-5 * np.linalg.norm(gradient)


@over(WEIGHTED)
def test_weights_start_on_the_manifold(case, mode):
    net = Parent(case.build())
    for init in "uniform", "xavier", "orthogonal", "zeros":
        with manifold_warnings() as caught:
            net.initialize(mx.init.create(init), [mx.cpu(0), mx.cpu(1)], force_reinit=init != "uniform")
            net(*case.inputs())
        has_own_default = case.cls in (gluon_cdopt.ManifoldBilinear, gluon_cdopt.ManifoldBiaffine)
        assert bool(caught) == (init == "zeros" and not has_own_default)
        assert net.layer.feasibility() <= 1e-5
        for param in net.collect_params().values():
            assert_close(*param.list_data(), 0)


@over(WEIGHTED)
def test_penalty_and_feasibility_agree_with_c(case, mode):
    net = drifted(case, False, case.inputs(), penalty_param=0.25)
    layer = net.layer
    weights = [getattr(layer, name).data() for name in raw_weights(net) if case.constrains(name)]
    squared = sum(np.sum(numpy(layer.C(weight)) ** 2) for weight in weights)
    assert squared > 1e-3
    assert_close(layer.A(weights[0]), case.effective(Stiefel, numpy(weights[0])))
    assert layer.feasibility() == pytest.approx(np.sqrt(squared), rel=1e-4)
    assert numpy(layer.quad_penalty()).item() == pytest.approx(squared, rel=1e-4)
    assert numpy(get_quad_penalty(net)).item() == pytest.approx(0.25 * squared, rel=1e-4)
    assert isinstance(layer.manifold, Stiefel)
    assert repr(layer).endswith("manifold=Stiefel)")


@over([case for case in EVERY_LAYER if case.effective])
def test_the_trainer_keeps_it_feasible(case, mode, hybrid):
    net = ready(Parent(case.build()), hybrid, init=mx.init.Normal(0.3))
    trainer = ManifoldTrainer(net.collect_params(), "adam", {"learning_rate": 1})
    for _ in range(3):
        take_step(net, case.inputs(), trainer)
        assert max(row.effective for row in feasibility_report(net).values()) <= 1e-3


@over(WEIGHTED + GEOMETRY_WITH_WEIGHTS)
def test_a_bare_layer_loads_its_checkpoint_unchanged(case, mode, tmp_path):
    layer = drifted(case, False, case.inputs()).layer
    if case in GEOMETRY:  # None of them takes restore=False, so its checkpoint must be feasible.
        gluon_cdopt.project(layer)
    layer.save_parameters(str(tmp_path / "layer"))
    for loaded in case.build(restore=False), ready(case.build(restore=False)):
        loaded.load_parameters(str(tmp_path / "layer"))
        Parent(loaded)(*case.inputs())
        assert_same_weights(snapshot(loaded), snapshot(layer))


@over(WEIGHTED + GEOMETRY_WITH_WEIGHTS)
@pytest.mark.parametrize(
    ("duplicate", "mode", "hybrid"),
    [
        (copy.deepcopy, "nd", False),
        (copy.deepcopy, "np", True),
        (repickled, "nd", True),
        (repickled, "np", False),
    ],
    indirect=["mode"],
)
def test_a_copy_is_independent_and_trainable(case, duplicate, mode, hybrid):
    inputs = case.inputs(ctx=mx.cpu(1))
    net = drifted(case, False, inputs)
    net.layer.hybridize(hybrid)
    take_step(net, inputs)
    before = snapshot(net)
    penalty = numpy(net.layer.quad_penalty()) if case in WEIGHTED else None
    other = Parent(duplicate(net.layer))
    assert_close(other(*inputs), net(*inputs))
    take_step(other, inputs)
    assert any((after != before[name]).any() for name, after in snapshot(other).items())
    if case in WEIGHTED:
        assert numpy(other.layer.quad_penalty()) != penalty == numpy(net.layer.quad_penalty())
    assert_same_weights(snapshot(net), before)


@over(EVERY_LAYER)
def test_exports_agree_with_the_network(case, mode, tmp_path):
    inputs = case.inputs()
    net = drifted(case, True, inputs)
    for model in net, freeze(net, tolerance=0.5):
        output = model(*inputs)
        model.export(str(tmp_path / "net"))
        assert_close(load_export(tmp_path, len(inputs))(*inputs), output, 1e-6)


RUN_EXPORTS = """
import sys
from pathlib import Path
sys.modules["gluon_cdopt"] = None  # Importing it now fails.
import numpy
vars(numpy).setdefault("bool", bool)  # MXNet needs this on Python 3.12.
import mxnet as mx
for folder in Path(sys.argv[1]).iterdir():
    inputs = mx.nd.load(f"{folder}/inputs")
    names = ["data"] if len(inputs) == 1 else ["data0", "data1"]
    net = mx.gluon.SymbolBlock.imports(f"{folder}/net-symbol.json", names, f"{folder}/net-0000.params")
    numpy.save(f"{folder}/output.npy", net(*inputs).asnumpy())
"""


def test_every_frozen_export_runs_without_this_package(tmp_path):
    expected = {}
    for index, case in enumerate(EVERY_LAYER):
        folder, inputs = tmp_path / str(index), case.inputs()
        folder.mkdir()
        frozen = freeze(drifted(case, True, inputs), tolerance=0.5)
        expected[folder] = frozen(*inputs)
        frozen.export(str(folder / "net"))
        mx.nd.save(str(folder / "inputs"), list(inputs))
    run_python("-c", RUN_EXPORTS, tmp_path)
    for folder, output in expected.items():
        assert_close(np.load(folder / "output.npy"), output, 1e-6)


@over(WEIGHTED)
def test_freezing_leaves_the_graph_of_an_unconstrained_layer(case, mode, tmp_path):
    inputs = case.inputs()
    net = drifted(case, True, inputs)
    before = snapshot(net)
    frozen, free = freeze(net, tolerance=0.5), ready(Parent(case.build(Euclidean)), hybrid=True)
    frozen(*inputs), free(*inputs)
    assert exported_operators(frozen, tmp_path) == exported_operators(free, tmp_path)
    assert exported_operators(frozen, tmp_path) != exported_operators(net, tmp_path)
    assert_same_weights(snapshot(net), before)
    for name, weight in raw_weights(frozen).items():
        if case.constrains(name):
            assert np.linalg.norm(numpy(net.layer.C(weight))) <= 1e-5


@over(TWINS)
def test_a_frozen_checkpoint_loads_into_the_stock_layer(case, hybrid, tmp_path):
    inputs = case.inputs()
    frozen = freeze(drifted(case, hybrid, inputs), tolerance=0.5)
    frozen.save_parameters(str(tmp_path / "net"))
    stock = Parent(case.build_stock())
    stock.load_parameters(str(tmp_path / "net"))
    assert_close(frozen(*inputs), stock(*inputs))


@over(TWINS)
def test_a_euclidean_twin_equals_the_stock_layer(case, hybrid):
    inputs = case.inputs()
    net = drifted(case, hybrid, inputs, manifold_class=Euclidean)
    stock = stock_twin(case, raw_weights(net), "float32")
    outputs = []
    for model in net, stock:
        with mx.autograd.record():
            outputs.append(model(*inputs))
        outputs[-1].backward()
    assert_close(*outputs, 1e-6)
    for name in raw_weights(net):
        assert_close(getattr(net.layer, name).grad(), getattr(stock.layer, name).grad(), 1e-6)


@over(TWINS)
def test_a_twin_takes_the_arguments_of_the_stock_layer(case):
    ours, theirs = (inspect.signature(cls).parameters for cls in (case.cls, case.stock))
    assert all(ours[name] == parameter for name, parameter in theirs.items())
    assert set(ours) - set(theirs) == {
        "manifold_class",
        "penalty_param",
        "restore",
        "weight_var_transfer",
        "manifold_args",
    }


@over(WEIGHTED + GEOMETRY_WITH_WEIGHTS)
def test_sizes_are_checked_at_construction(case):
    name = "out_features" if "out_features" in case.arguments else next(iter(case.arguments))
    for size in 0, -1, 2.5, "3", True:
        with pytest.raises((TypeError, ValueError), match=f"{name} must be a positive integer"):
            case.cls(**{**case.arguments, name: size})


@needs_a_gpu
@over(EVERY_LAYER)
def test_a_gpu_agrees_with_the_cpu(case, mode, hybrid):
    inputs = case.inputs()
    net = drifted(case, hybrid, inputs)
    expected = numpy(net(*inputs))
    net.collect_params().reset_ctx(mx.gpu())
    assert_close(net(*(x.copyto(mx.gpu()) for x in inputs)), expected, 1e-4)
