"""No prediction changes inside its radius, in random networks of every block that the bound knows."""

import gluon_cdopt as gc
from gluon_cdopt import lipschitz
from gluon_cdopt._gluon.blocks import walk
from gluon_cdopt.lipschitz import BatchCentering, GroupSort, Residual, certify
from gluon_cdopt.lipschitz._rules import RULES, SLOPES
from gluon_cdopt.manifolds import Sphere, Stiefel
from tests.lipschitz.attacks import flips
from tests.support import array, numpy, ready, sequential

import numpy as np
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import Identity

# One sample, by its number of spatial axes. Every block keeps the two channels.
SHAPES = {1: (2, 6), 2: (2, 4, 4), 3: (2, 2, 2, 4)}


def shape_keeping(axes):
    return [
        *(lambda name=name: nn.Activation(name) for name in SLOPES),
        *(nn.SELU, nn.GELU, nn.Swish, nn.PReLU, gc.ModReLU, GroupSort, Identity),
        *(nn.BatchNorm, BatchCentering),
        lambda: nn.LeakyReLU(1.5),
        lambda: nn.ELU(2.0),
        lambda: nn.Dropout(0.5),
        lambda: gc.CenteredLayer(axis=-1),
        lambda: getattr(nn, f"Conv{axes}D")(2, 3, padding=1, activation="tanh"),
        lambda: Residual(random_chain(shape_keeping(axes), 1)),
    ]


def spatial(axes):
    def layer(module, name, *args, **options):
        return lambda: getattr(module, name.format(axes))(*args, **options)

    makers = [
        layer(nn, "Conv{}DTranspose", 2, 2, 2),
        layer(gc, "ManifoldConv{}D", 2, 3, 2, 1, manifold_class=Stiefel),
        layer(gc, "ManifoldConv{}DTranspose", 2, 2, manifold_class=Sphere),
        *(layer(nn, name, 3, 2, 1) for name in ("MaxPool{}D", "AvgPool{}D")),
        *(layer(nn, name) for name in ("GlobalMaxPool{}D", "GlobalAvgPool{}D")),
    ]
    return makers + [layer(lipschitz, "OrthogonalConv{}D", 2, 3, 2, 1)] * (axes < 3)


ON_VECTORS = [
    lambda: gc.MyDense(6),
    lambda: gc.ManifoldDense(6, manifold_class=Stiefel),
    lambda: sequential(nn.Dense(6), gc.HalfFourier(6)),
]


def random_chain(makers, most):
    return sequential(*(make() for make in np.random.choice(makers, np.random.randint(most) + 1)))


def random_networks():
    """For each block, a network in which it follows one or two others."""
    for axes, shape in SHAPES.items():
        simple = shape_keeping(axes)
        # MXNet's BatchNormReLU runs on images only.
        featured = spatial(axes) + simple[-2:] + (simple + [nn.BatchNormReLU]) * (axes == 2)
        for make in featured:
            yield sequential(random_chain(simple, 2), make(), nn.Flatten(), nn.Dense(3)), shape
    for make in ON_VECTORS:
        yield sequential(random_chain(shape_keeping(1), 2), nn.Flatten(), make(), nn.Dense(3)), SHAPES[1]


def scramble(net):
    for name, param in net.collect_params().items():
        values = np.random.standard_normal(param.shape)
        if name.endswith("var"):
            values = 0.5 + np.abs(values)
        param.set_data(array(-np.abs(values) / 4 if name.endswith("bias") else values))


def test_radii_hold_and_inflated_ones_do_not():
    met, broken = set(), []
    for number, (net, shape) in enumerate(random_networks()):
        inputs = np.random.standard_normal((8, *shape)).astype("float32")
        ready(net)(array(inputs))
        scramble(net)
        net = gc.freeze(net) if number % 3 == 0 else net
        net.hybridize(number % 2 == 0)
        labels = numpy(net(array(inputs))).argmax(axis=1)
        radii = numpy(certify(net, inputs, labels))
        assert (radii > 0).mean() > 0.5, net
        samples = [x[radii > 0] for x in (inputs, labels)]
        assert not flips(net, *samples, radii[radii > 0]).any(), net
        broken.append(flips(net, *samples, 2 * radii[radii > 0], steps=2).any())
        met.update(type(block) for _, block in walk(net))
    assert met >= {*RULES, Residual}
    assert np.mean(broken) > 0.2
