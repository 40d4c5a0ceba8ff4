"""constrain and unconstrain, on blocks that know nothing of this package."""

import copy
import functools

from gluon_cdopt import (
    InfeasibleWeightError,
    ManifoldConv1DTranspose,
    MyDense,
    constrain,
    feasibility_report,
    freeze,
    transfers,
    unconstrain,
)
from gluon_cdopt.manifolds import GeneralizedStiefel, Oblique, SpecialOrthogonal, Sphere, Stiefel
from tests.manifolds.cases import POSITIVE
from tests.nn.cases import TWINS, Parent, over, per_gate, plain_copy
from tests.oracles import effective_rows, formulas
from tests.support import (
    array,
    assert_close,
    assert_same_weights,
    load_export,
    normal,
    nudge,
    nudge_constrained,
    numpy,
    ready,
    repickled,
    sequential,
    snapshot,
)

import mxnet as mx
import numpy as np
import pytest
import scipy.linalg
from mxnet.gluon import contrib, nn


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
        constrain(stock, name, Stiefel, restore=False)
    for param in twin.collect_params().values():
        nudge(param)
    expected = plain_copy(twin, case.effective)(*inputs)
    twin.save_parameters(str(tmp_path / "net"))
    stock.load_parameters(str(tmp_path / "net"))
    results = []
    for net in twin, stock:
        with mx.autograd.record():
            output = net(*inputs)
        output.backward()
        results.append([output, *(param.grad() for param in net.collect_params().values())])
    assert_close(output, expected)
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
    assert_close(net[0].gamma, np.full(4, 0.5))
    nudge(net[0].gamma)
    assert_close(net(x), standardized * formulas(Sphere).A(numpy(net[0].gamma)))


def test_every_convolution_of_resnet18():
    net, x = ready(mx.gluon.model_zoo.vision.resnet18_v1(classes=4), hybrid=True), normal(2, 3, 32, 32)
    net(x)
    keys = list(snapshot(net))
    names = [name for name, values in snapshot(net).items() if values.ndim == 4]
    for name in names:
        constrain(net, name, Stiefel, restore=False)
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
    assert_close(repickled(net[0].weight), net[0].weight, 0)


@pytest.mark.parametrize("kind", BLOCKS)
def test_a_copy_keeps_the_constraint(kind, mode):
    layer = ready(BLOCKS[kind]())
    constrain(layer, "weight", Stiefel)
    layer(normal(2, 6))
    for duplicate in copy.deepcopy(layer), repickled(layer):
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


def features_and_head():
    net = nn.HybridSequential()
    net.features = sequential(nn.Dense(6, in_units=6), nn.Activation("tanh"), nn.Dense(4, in_units=6))
    net.head = nn.Dense(3)
    return ready(net)


@pytest.mark.parametrize(
    ("pattern", "paths"),
    [
        ("features.*.weight", ["features.0.weight", "features.2.weight"]),
        ("*.weight", ["features.0.weight", "features.2.weight", "head.weight"]),
        ("features.[12].w?ight", ["features.2.weight"]),
    ],
)
def test_a_pattern_constrains_its_matches_and_no_others(pattern, paths, hybrid):
    net, x = features_and_head(), normal(2, 6)
    net.hybridize(hybrid)
    assert list(constrain(net, pattern, Stiefel)) == paths
    net(x)
    assert list(feasibility_report(net)) == paths
    nudge_constrained(net)
    assert_close(net(x), plain_copy(net, effective_rows)(x))


@pytest.mark.parametrize(
    ("pattern", "cls", "cause"),
    [
        ("*.kernel", Stiefel, "no parameter '\\*.kernel'"),
        ("features.*.weight", SpecialOrthogonal, "square"),
        ("features.*", Sphere, "bias.*zero"),
        ("*.weight", Stiefel, "head.weight is already constrained"),
    ],
)
def test_a_pattern_constrains_all_of_its_matches_or_none(pattern, cls, cause):
    net = features_and_head()
    net(normal(2, 6))
    constrain(net, "head.weight", Sphere)
    before = snapshot(net)
    with pytest.raises(ValueError, match=cause):
        constrain(net, pattern, cls)
    assert_same_weights(snapshot(net), before)
    assert list(feasibility_report(net)) == ["head.weight"]


def test_unconstrain_takes_a_pattern():
    net = features_and_head()
    net(normal(2, 6))
    constrain(net, "*.weight", Stiefel, restore=False)
    good = numpy(net.features[2].weight)
    net.features[2].weight.set_data(array(0 * good))
    with pytest.raises(InfeasibleWeightError, match="features.2.weight"):
        unconstrain(net, "features.*")
    assert len(feasibility_report(net)) == 3
    net.features[2].weight.set_data(array(good))
    unconstrain(net, "features.*")
    assert list(feasibility_report(net)) == ["head.weight"]
    for pattern, cause in ("features.*", "not constrained.*head.weight"), ("body.*", "no parameter"):
        with pytest.raises(ValueError, match=cause):
            unconstrain(net, pattern)


def test_a_pattern_takes_a_shared_weight_once():
    first = nn.Dense(6, in_units=6)
    net = ready(sequential(first, nn.Dense(6, params=first.params), first))
    assert list(constrain(net, "*.weight", Stiefel)) == ["0.weight"]


def test_the_result_tells_how_far_each_weight_moved(mode):
    net = features_and_head()
    W = 1.25 * scipy.linalg.polar(numpy(net.features[0].weight))[0]
    net.features[0].weight.set_data(array(W))
    V = numpy(net.features[2].weight)
    distance = np.linalg.norm(scipy.linalg.polar(V)[0] - V) / np.linalg.norm(V)
    moved = constrain(net, "*.weight", Stiefel)
    assert list(moved.values()) == [pytest.approx(0.2, rel=1e-4), pytest.approx(distance, rel=1e-4), None]
    assert [line.split(maxsplit=1) for line in str(moved).splitlines()[1:]] == [
        ["features.0.weight", "0.2"],
        ["features.2.weight", f"{distance:.3g}"],
        ["head.weight", "no values yet"],
    ]


@pytest.mark.parametrize(
    ("build", "gates"),
    [
        (lambda: contrib.rnn.Conv1DRNNCell((2, 5), 4, 3, 1), 1),
        (lambda: contrib.rnn.Conv2DLSTMCell((2, 5, 5), 4, 3, 3), 4),
        (lambda: contrib.rnn.Conv1DGRUCell((2, 5), 4, 3, 3), 3),
        (lambda: contrib.rnn.LSTMPCell(4, 6, input_size=2), 4),
    ],
)
def test_each_gate_of_a_contrib_cell_is_constrained_by_itself(build, gates):
    cell = ready(build())
    constrain(cell, "h2h_weight", Stiefel)
    for gate in numpy(cell.h2h_weight).reshape(gates, 4, -1):
        assert_close(gate @ gate.T, np.eye(4))


@pytest.mark.parametrize(
    ("build", "default"),
    [
        (lambda **kw: MyDense(3, 5, **kw), -1),
        (lambda **kw: ManifoldConv1DTranspose(3, 2, in_channels=5, **kw), 1),
    ],
)
def test_an_explicit_per_output_takes_the_first_axis_and_the_default_the_outputs(build, default):
    explicit = functools.partial(transfers.per_output, axis=default)
    for transfer, axis in (transfers.per_output, 0), (None, default), (explicit, default):
        weight = numpy(ready(build(manifold_class=Oblique, weight_var_transfer=transfer)).weight)
        norms = np.linalg.norm(np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1), axis=1)
        assert_close(norms, np.ones(len(norms)))


@pytest.mark.parametrize("wrap", [mx.gluon.rnn.ResidualCell, contrib.rnn.VariationalDropoutCell])
def test_a_wrapped_cell_keeps_its_gates_and_its_path(wrap, hybrid):
    cell, x = ready(wrap(mx.gluon.rnn.GRUCell(4, input_size=4)), hybrid), normal(2, 3, 4)
    assert list(constrain(cell, "*h2h_weight", Stiefel)) == ["base_cell.h2h_weight"]
    nudge_constrained(cell)
    assert_close(*(net.unroll(3, x, merge_outputs=True)[0] for net in (cell, plain_copy(cell, per_gate))))
    assert str(cell).count("on Stiefel") <= 1
