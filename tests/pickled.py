"""Objects that a user may have pickled, chosen to name every class that such a pickle can hold.

Released pickles name this module's functions and classes too, so those must stay.
"""

import pickle
from pathlib import Path

import gluon_cdopt as gc
from gluon_cdopt import lipschitz, transfers
from gluon_cdopt import manifolds as m
from tests.support import array, nudge, numpy, ready, sequential, snapshot

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

METRIC = np.diag([1.0, 2, 3, 4, 5, 6])


def taps_first(shape):
    out, channels, taps = shape
    return (
        lambda weight: weight.transpose((2, 1, 0)).reshape((taps * channels, out)),
        lambda X: X.reshape((taps, channels, out)).transpose((2, 1, 0)),
        (taps * channels, out),
    )


class Ellipsoid(m.Manifold):
    """A user's manifold that holds a constant."""

    def __init__(self, var_shape):
        super().__init__(var_shape)
        self.scales = m.Constant(np.linspace(1, 2, np.prod(var_shape)).reshape(var_shape), "scales")

    def C(self, X):
        return (X * X * self.scales.like(X)).sum() - 1

    def A(self, X):
        return m.operators(X).broadcast_div(2 * X, (2 + self.C(X)).reshape((1, 1)))


class Unrolled(nn.HybridBlock):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def hybrid_forward(self, F, x):
        return self.cell.unroll(3, x, merge_outputs=True)[0]


def dense(units, cls, **args):
    return gc.ManifoldDense(units, "tanh", manifold_class=cls, manifold_args=args, penalty_param=0.5)


def constrained(layer, cls):
    gc.constrain(layer, "weight", cls, penalty_param=0.25)
    return layer


def tied():
    first = dense(6, m.Stiefel)
    return sequential(first, nn.Dense(6, params=first.params))


def certified():
    return sequential(
        lipschitz.OrthogonalConv2D(4, 3, padding=1, padding_mode="circular", penalty_param=0.5),
        lipschitz.GroupSort(),
        lipschitz.OrthogonalConv2D(8, 3, strides=2, groups=2, activation="tanh"),
        lipschitz.OrthogonalConv2D(4, 1, use_bias=False),
        gc.ManifoldDense(3, manifold_class=m.SpectralBall),
    )


def mixed():
    return sequential(nn.Dense(6, "tanh"), dense(6, m.Stiefel), dense(6, m.Stiefel), nn.Dense(2))


class CountingTrainer(mx.gluon.Trainer):
    """A user's subclass."""

    steps = 0

    def step(self, batch_size):
        self.steps += 1
        super().step(batch_size)


def rayleigh(x):
    return (mx.nd.array([3, 1, 2], dtype="float64") * x * x).sum()


# By name: how to build the block, and the shapes of its inputs.
BLOCKS = {
    "constants": (
        lambda: sequential(
            dense(6, m.GeneralizedStiefel, B=METRIC),
            dense(6, m.SymplecticStiefel),
            dense(6, m.Symmetric),
            dense(6, m.SpecialOrthogonal),
            dense(6, Ellipsoid),
            dense(2, m.Hyperbolic),
            dense(4, m.StiefelRange),
        ),
        [(4, 6)],
    ),
    "custom-transfer": (
        lambda: gc.ManifoldConv1D(2, 3, manifold_class=m.Stiefel, weight_var_transfer=taps_first),
        [(2, 4, 5)],
    ),
    "gates": (lambda: gc.ManifoldLSTM(4, bidirectional=True, manifold_class=m.Stiefel), [(3, 2, 5)]),
    "cell": (lambda: Unrolled(gc.ManifoldGRUCell(4, manifold_class=m.Stiefel)), [(2, 3, 5)]),
    "transposed": (
        lambda: gc.ManifoldConv2DTranspose(4, 3, strides=2, groups=2, manifold_class=m.Stiefel),
        [(2, 6, 3, 3)],
    ),
    "lesson": (
        lambda: sequential(
            gc.MyDense(5, 6, manifold_class=m.Stiefel),
            gc.CenteredLayer(),
            gc.TensorReduction(4, 5, manifold_class=m.Oblique),
            gc.HalfFourier(4),
        ),
        [(4, 6)],
    ),
    "bilinear": (
        lambda: gc.ManifoldBilinear(3, 4, 2, device=mx.cpu(0), manifold_class=m.Stiefel),
        [(4, 3), (4, 4)],
    ),
    "biaffine": (
        lambda: gc.ManifoldBiaffine(3, 4, 2, manifold_class=m.Sphere, weight_var_transfer=transfers.identity),
        [(2, 5, 3), (2, 3, 4)],
    ),
    "embedding": (lambda: gc.ManifoldEmbedding(7, 3, sparse_grad=True, manifold_class=m.Oblique), [(2, 5)]),
    "stock": (
        lambda: sequential(
            constrained(nn.Conv1D(4, 3), m.Stiefel),
            constrained(nn.Conv1DTranspose(3, 2), m.Oblique),
            constrained(nn.Dense(2), m.Grassmann),
        ),
        [(2, 3, 6)],
    ),
    "tied": (tied, [(4, 6)]),
    "free": (lambda: gc.ManifoldDense(3), [(4, 6)]),
}
BLOCKS_SINCE_0_2 = {
    "sets": (
        lambda: sequential(
            dense(6, m.PositiveDefinite, min_eigenvalue=0.2),
            dense(6, m.FixedRank, rank=2),
            dense(6, m.SpectralBall, radius=0.5),
            dense(6, m.Simplex),
            dense(6, m.DoublyStochastic),
            dense(6, m.PoincareBall, curvature=2),
            dense(6, m.ComplexStiefel),
            dense(4, m.Lorentz, curvature=2),
        ),
        [(4, 6)],
    ),
    "certified": (certified, [(2, 3, 6, 6)]),
    "modrelu": (lambda: sequential(dense(4, m.Stiefel), gc.ModReLU()), [(4, 6)]),
    "modrelu-cell": (
        lambda: Unrolled(gc.ManifoldRNNCell(4, activation=gc.ModReLU(), manifold_class=m.Stiefel)),
        [(2, 3, 5)],
    ),
}
BLOCKS_SINCE_0_3 = {
    "certified-residual": (
        lambda: sequential(
            lipschitz.OrthogonalConv1D(4, 3, padding=1, padding_mode="circular"),
            lipschitz.BatchCentering(),
            lipschitz.Residual(sequential(lipschitz.OrthogonalConv1D(4, 1), lipschitz.GroupSort())),
            gc.ManifoldDense(3, manifold_class=m.Stiefel, weight_var_transfer=transfers.per_input),
        ),
        [(2, 3, 6)],
    ),
}
MANIFOLDS = [
    (m.Euclidean, (3, 4), {}),
    (m.Sphere, (2, 3), {}),
    (m.Oblique, (4, 3), {}),
    (m.Stiefel, (2, 5, 3), {}),
    (m.Grassmann, (5, 2), {}),
    (m.SpecialOrthogonal, (3, 3), {}),
    (m.GeneralizedStiefel, (6, 3), {"B": METRIC}),
    (m.Hyperbolic, (6, 2), {}),
    (m.SymplecticStiefel, (6, 4), {}),
    (m.StiefelRange, (4, 2), {"e_vec": [1, 2, 0, -1]}),
    (m.Symmetric, (3, 3), {}),
    (m.SkewSymmetric, (3, 3), {}),
    (Ellipsoid, (2, 3), {}),
]
MANIFOLDS_SINCE_0_2 = [
    (m.PositiveDefinite, (2, 3, 3), {"min_eigenvalue": 0.2}),
    (m.FixedRank, (6, 4), {"rank": 2}),
    (m.SpectralBall, (3, 5), {"radius": 0.5}),
    (m.Simplex, (3, 4), {}),
    (m.DoublyStochastic, (4, 4), {}),
    (m.Lorentz, (4, 3), {"curvature": 2}),
    (m.PoincareBall, (4, 3), {"curvature": 2}),
    (m.ComplexStiefel, (6, 4), {}),
]
TRAINERS = {"trained": gc.ManifoldTrainer, "trained-by-stock": mx.gluon.Trainer}
WHOLE_TRAINERS = {
    "trainer": (mx.gluon.Trainer, "adam"),
    "trainer-muon": (gc.ManifoldTrainer, "muon"),
    "trainer-subclass": (CountingTrainer, "adam"),
}


def _block_that_ran(name, drift=0.01):
    build, shapes = {**BLOCKS, **BLOCKS_SINCE_0_2, **BLOCKS_SINCE_0_3}[name]
    block = ready(build(), init=mx.init.Normal(0.3))
    inputs = [np.random.randint(7, size=s) if name == "embedding" else np.random.randn(*s) for s in shapes]
    block(*map(array, inputs))
    for param in block.collect_params().values():
        nudge(param, drift)
    return _beside_its_results(block, inputs)


def _block_in_training(trainer_class):
    """Its plain parameters refer to their trainer."""
    block, x = ready(mixed(), init=mx.init.Normal(0.3)), np.random.randn(4, 6)
    trainer = trainer_class(block.collect_params(), "adam", {"learning_rate": 0.002})
    train(block, trainer, x, steps=3)
    return _beside_its_results(block, [x]), trainer


def four_equal_layers():
    """Enough of them for a trainer to stack."""
    return ready(sequential(*[dense(6, m.Stiefel) for _ in range(4)]), init=mx.init.Normal(0.3))


def train(block, trainer, x, steps):
    for _ in range(steps):
        with mx.autograd.record():
            loss = (block(array(x)) - 1) ** 2
        loss.backward()
        trainer.step(len(x))


def _trainer_beside_its_next_step(trainer_class, optimizer):
    block, x = four_equal_layers(), np.random.randn(4, 6)
    trainer = trainer_class(block.collect_params(), optimizer, {"learning_rate": 0.002})
    train(block, trainer, x, steps=3)
    saved = pickle.dumps((block, trainer), protocol=4)
    train(block, trainer, x, steps=1)
    return {"pickle": saved, "x": x, "next": snapshot(block)}


def _beside_its_results(block, inputs):
    return {
        "block": block,
        "inputs": inputs,
        "output": numpy(block(*map(array, inputs))),
        "weights": snapshot(block),
        "penalty": numpy(gc.get_quad_penalty(block)),
        "constrained": list(gc.feasibility_report(block)),
    }


def _bare_manifold(cls, shape, args):
    manifold = cls(shape, **args)
    X = numpy(manifold.Init_point(dtype="float64")) + 0.02 * np.random.standard_normal(shape)
    return {"manifold": manifold, "X": X, "A": manifold.A(X), "C": manifold.C(X)}


def write(folder):
    """Pickle each object beside what it computed."""
    mx.random.seed(0), np.random.seed(0)
    contents = {name: _block_that_ran(name) for name in BLOCKS}
    report = gc.feasibility_report(contents["constants"]["block"])
    contents["report"] = {"report": report, "rows": {name: tuple(row[1:]) for name, row in report.items()}}
    contents["manifolds"] = [_bare_manifold(*case) for case in MANIFOLDS]
    contents["layouts"] = [transfers.per_output((2, 3, 4), axis=1), transfers.row_major((6, 2, 2))]
    contents["deferred"] = [
        prepare(sequential(dense(3, m.GeneralizedStiefel, B=METRIC), constrained(nn.Dense(2), m.Stiefel)))
        for prepare in (lambda net: net, ready)
    ]
    hybridized = _block_that_ran("bilinear")
    hybridized["block"].hybridize()
    hybridized["block"](*map(array, hybridized["inputs"]))
    contents["hybridized"] = hybridized

    contents.update({name: _block_that_ran(name, drift=0.002) for name in BLOCKS_SINCE_0_2})
    contents["bare-sets"] = [_bare_manifold(*case) for case in MANIFOLDS_SINCE_0_2]
    net, inputs = contents["certified"]["block"], contents["certified"]["inputs"]
    contents["certified"]["bound"] = float(lipschitz.lipschitz_bound(net, inputs[0].shape))
    contents["certified-frozen"] = _beside_its_results(gc.freeze(net), inputs)
    contents["certified-deferred"] = [certified(), ready(certified())]
    loss, logits = lipschitz.MarginLoss(0.5, 0.25), np.random.randn(3, 4)
    contents["margin-loss"] = loss, logits, numpy(loss(array(logits), array([0, 3, 1])))
    problem = gc.Problem(m.Sphere((3,)), rayleigh, beta=5)
    contents["problem"] = problem, problem.solve([1, 1, 1])
    movements = gc.constrain(ready(sequential(nn.Dense(2, in_units=3), nn.Dense(2))), "*.weight", m.Stiefel)
    contents["movements"] = movements, dict(movements)
    trainers = {}  # They must outlive the pickling.
    for name, trainer_class in TRAINERS.items():
        contents[name], trainers[name] = _block_in_training(trainer_class)

    contents.update({name: _block_that_ran(name, drift=0.002) for name in BLOCKS_SINCE_0_3})
    for name, (trainer_class, optimizer) in WHOLE_TRAINERS.items():
        contents[name] = _trainer_beside_its_next_step(trainer_class, optimizer)

    Path(folder).mkdir()
    for name, content in contents.items():
        Path(folder, f"{name}.pickle").write_bytes(pickle.dumps(content, protocol=4))
