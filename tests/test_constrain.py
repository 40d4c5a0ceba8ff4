"""constrain and unconstrain, on blocks that know nothing of this package."""

import copy
import pickle
import time

from gluon_cdopt import (
    InfeasibleWeightError,
    ManifoldConv2DTranspose,
    constrain,
    feasibility_report,
    freeze,
    transfers,
    unconstrain,
)
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, SpecialOrthogonal, Sphere, Stiefel
from tests.manifolds.cases import POSITIVE
from tests.nn.cases import TWINS, Parent, over
from tests.oracles import effective_rows, formulas
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    load_export,
    normal,
    nudge,
    numpy,
    ready,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
from mxnet.gluon import nn


class PlainDense(nn.Block):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(3, 6))

    def forward(self, x):
        return (x.reshape((-1, 1, 6)) * self.weight.data()).sum(axis=2)


class HybridDense(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.weight = self.params.get("weight", shape=(3, 0), allow_deferred_init=True)

    def hybrid_forward(self, F, x, weight):
        product = F.npx.fully_connected if mx.npx.is_np_array() else F.FullyConnected
        return product(x, weight, no_bias=True, num_hidden=3)


BLOCKS = {"plain": PlainDense, "hybrid": HybridDense, "stock": lambda: nn.Dense(3, use_bias=False)}


def assert_applies_a(net, layer, cls=Stiefel, **args):
    x = normal(2, 6)
    net(x)
    nudge(layer.weight)
    assert_close(net(x), numpy(x) @ effective_rows(cls, numpy(layer.weight), **args).T)


@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("moment", ["constructed", "initialized", "run", "loaded"])
@pytest.mark.filterwarnings("ignore:All children")
def test_any_block_at_any_moment(kind, moment, mode, hybrid, tmp_path):
    layer, net = BLOCKS[kind](), nn.Sequential() if kind == "plain" else nn.HybridSequential()
    net.add(layer)
    net.hybridize(hybrid)
    if moment != "constructed":
        net.initialize()
    if moment in ("run", "loaded"):
        net(normal(2, 6))
        trained = numpy(layer.weight)
    if moment == "loaded":
        net.save_parameters(str(tmp_path / "net"))
        net.load_parameters(str(tmp_path / "net"))
    constrain(net, "0.weight", Stiefel)
    if moment == "constructed":
        net.initialize()
    if moment in ("run", "loaded"):
        assert_close(layer.weight, scipy.linalg.polar(trained)[0])
    assert_applies_a(net, layer)
    assert list(snapshot(net)) == ["0.weight"]


@over(TWINS)
def test_a_constrained_stock_layer_equals_its_twin(case, hybrid, tmp_path):
    twin, stock, inputs = (
        ready(Parent(case.build())),
        ready(Parent(case.build_stock()), hybrid),
        case.inputs(),
    )
    twin(*inputs), stock(*inputs)
    for name in feasibility_report(twin):
        constrain(stock, name, Stiefel)
    for param in twin.collect_params().values():
        nudge(param)
    twin.save_parameters(str(tmp_path / "net"))
    stock.load_parameters(str(tmp_path / "net"))
    results = []
    for net in twin, stock:
        with mx.autograd.record():
            output = net(*inputs)
        output.backward()
        results.append([output, *(param.grad() for param in net.collect_params().values())])
    for ours, theirs in zip(*results):
        assert_close(theirs, ours)


def test_a_child_alone_reaches_its_parents_cached_graph(mode):
    layer = nn.Dense(3, use_bias=False)
    net = ready(sequential(sequential(layer)), hybrid=True)
    net(normal(2, 6))
    constrain(layer, "weight", GeneralizedStiefel, manifold_args={"B": POSITIVE})
    assert_applies_a(net, layer, GeneralizedStiefel, B=POSITIVE)


def test_tied_weights_follow_in_every_block(mode, hybrid):
    embedding = nn.Embedding(6, 3)
    net = ready(sequential(embedding, nn.Dense(6, use_bias=False, params=embedding.params)), hybrid)
    net(array([1, 4]))
    constrain(net, "1.weight", Oblique)
    nudge(embedding.weight)
    table = effective_rows(Oblique, numpy(embedding.weight))
    assert_close(net(array([1, 4])), table[[1, 4]] @ table.T)
    assert list(feasibility_report(net)) == ["0.weight"]
    with pytest.raises(ValueError, match="already constrained"):
        constrain(net, "0.weight", Oblique)


def test_a_vector_parameter(mode, hybrid):
    net = ready(sequential(nn.LayerNorm()), hybrid)
    x = normal(2, 4)
    standardized = numpy(net(x))
    constrain(net, "0.gamma", Sphere)
    assert_close(net(x), standardized / 2)


def test_every_convolution_of_resnet18():
    net, x = ready(mx.gluon.model_zoo.vision.resnet18_v1(classes=4), hybrid=True), normal(2, 3, 32, 32)
    net(x)
    keys = list(snapshot(net))
    names = [name for name, values in snapshot(net).items() if values.ndim == 4]
    for name in names:
        constrain(net, name, Stiefel)
    report = feasibility_report(net)
    assert len(report) == 20 and max(row.raw for row in report.values()) < 1e-4
    on_manifold = numpy(net(x))
    for name in names:
        net._collect_params_with_prefix()[name].data()[:] *= 1.005
    # Without A, twenty such factors would change the output by several percent.
    assert_close(net(x), on_manifold, 2e-3)
    assert_close(freeze(net)(x), on_manifold, 1e-4)
    assert list(snapshot(net)) == keys


def channels_last(shape):
    out, channels, taps = shape
    return (
        lambda weight: weight.transpose((2, 1, 0)).reshape((taps * channels, out)),
        lambda X: X.reshape((taps, channels, out)).transpose((2, 1, 0)),
        (taps * channels, out),
    )


@pytest.mark.parametrize("transfer", [channels_last, transfers.identity])
def test_a_transfer_of_ones_own(transfer, mode, hybrid):
    net = ready(sequential(nn.Conv1D(2, 3, use_bias=False)), hybrid)
    constrain(net, "0.weight", Stiefel, weight_var_transfer=transfer)
    x = normal(5, 4, 3)
    net(x)
    nudge(net[0].weight)
    to_variable, to_weight, _ = transfer((2, 4, 3))
    filters = to_weight(formulas(Stiefel).A(to_variable(numpy(net[0].weight))))
    assert_close(net(x), np.einsum("nct,oct->no", numpy(x), filters)[..., None])
    assert_close(pickle.loads(pickle.dumps(net[0].weight)), net[0].weight, 0)


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_copy_keeps_the_constraint(kind, mode):
    layer = ready(BLOCKS[kind]())
    constrain(layer, "weight", Stiefel)
    layer(normal(2, 6))
    for duplicate in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_applies_a(duplicate, duplicate)
    assert feasibility_report(layer)["weight"].raw < 1e-5


def test_unconstrain_bakes_the_projection_in(mode, hybrid):
    net = ready(sequential(nn.Dense(3, use_bias=False)), hybrid)
    constrain(net, "0.weight", Stiefel)
    assert_applies_a(net, net[0])
    projected = scipy.linalg.polar(numpy(net[0].weight))[0]
    unconstrain(net, "0.weight")
    assert_close(net[0].weight, projected)
    nudge(net[0].weight)
    x = normal(2, 6)
    assert_close(net(x), numpy(x) @ numpy(net[0].weight).T)
    with pytest.raises(ValueError, match="not constrained"):
        unconstrain(net, "0.weight")
    constrain(net, "0.weight", Sphere)
    assert_applies_a(net, net[0], Sphere)


@pytest.mark.parametrize(
    ("name", "cls", "error", "cause"),
    [
        ("weight", Stiefel, ValueError, "It has: 0.weight, 0.bias"),
        ("0.weight", SpecialOrthogonal, ValueError, "square"),
        ("0.weight", "Stiefel", TypeError, "manifold_class"),
        ("0.bias", Sphere, InfeasibleWeightError, "bias.*zero"),
    ],
)
def test_a_refusal_changes_nothing(name, cls, error, cause):
    net = ready(sequential(nn.Dense(3, in_units=6)))
    before = snapshot(net)
    with pytest.raises(error, match=cause):
        constrain(net, name, cls)
    assert_same_weights(snapshot(net), before)
    assert not feasibility_report(net)


def test_an_imported_graph_is_refused(tmp_path):
    net = ready(sequential(nn.Dense(3)), hybrid=True)
    net(normal(2, 6))
    net.export(str(tmp_path / "net"))
    with pytest.raises(TypeError, match="SymbolBlock.*Build the network from Gluon layers"):
        constrain(load_export(tmp_path), net[0].weight.name, Stiefel)


def on_the_sphere(layer):
    constrain(layer, "weight", Sphere, weight_var_transfer=transfers.identity)
    return layer


@pytest.mark.parametrize("read", [on_the_sphere, freeze, copy.deepcopy])
def test_a_weight_is_read_whole_while_a_stock_deconvolution_runs(read, hybrid):
    layer = ready(ManifoldConv2DTranspose(32, 3, strides=2, in_channels=16), hybrid)
    weight = np.random.standard_normal(layer.weight.shape)
    weight /= np.linalg.norm(weight)
    layer.weight.set_data(array(weight))
    x = normal(64, 16, 48, 48)
    with mx.autograd.record():
        layer(x).wait_to_read()  # The first call spends its start on setting up.
        layer(x)
    time.sleep(0.003)  # Lets the operator start.
    assert_close(read(layer).weight, weight)
