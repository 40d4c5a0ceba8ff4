"""Random networks of all our layers, sets and maps, wide enough to meet MKLDNN's blocked layouts.

A network grows one layer at a time, and each new layer runs in inference before it is constrained and
mapped. So does a pretrained network, and that call leaves its kernels in MKLDNN's layouts.
"""

import math

import gluon_cdopt as gc
from gluon_cdopt import geometry, lipschitz, manifolds, maps
from tests.support import array, numpy, sequential

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

# Whole blocks of 8 and 16 channels, and widths that leave a block partly empty.
WIDTHS = [8, 12, 16, 20, 24, 32, 48, 64]
MAX_ENTRIES = 40_000
TOKENS = 40


class Dice:
    def __init__(self, seed):
        self.state = np.random.RandomState(seed)

    def pick(self, options):
        return options[self.state.randint(len(options))]

    def chance(self, probability):
        return bool(self.state.rand() < probability)

    def shuffled(self, options):
        return [options[index] for index in self.state.permutation(len(options))]

    def normal(self, shape):
        return self.state.standard_normal(shape)

    def width(self, inputs):
        """Often the width of the input, since several sets hold only square matrices."""
        if inputs in WIDTHS and self.chance(0.5):
            return inputs
        return self.pick(WIDTHS)

    def divisor(self, *numbers):
        return self.pick([n for n in range(1, min(numbers) + 1) if all(m % n == 0 for m in numbers)])


# Each of the next functions draws a layer for an input of `shape`, or returns None if it has none.


def has_channels(shape, max_axes=3):
    return 1 <= len(shape) - 2 <= max_axes and shape[1] in WIDTHS


def convolution_options(dice, shape):
    channels, kernel = dice.width(shape[1]), dice.pick([1, 2, 3])
    return {
        "channels": channels,
        "kernel_size": kernel,
        "strides": min(kernel, dice.pick([1, 1, 2])),
        "padding": kernel // 2,
        "groups": dice.pick([1, dice.divisor(shape[1], channels), math.gcd(shape[1], channels)]),
        "use_bias": dice.chance(0.5),
        "activation": dice.pick([None, None, "tanh"]),
        "in_channels": shape[1],
    }


def convolution(dice, shape):
    if not has_channels(shape):
        return None
    name = f"Conv{len(shape) - 2}D"
    layer_class = dice.pick([getattr(nn, name), getattr(gc, f"Manifold{name}")])
    options = convolution_options(dice, shape)
    if options["kernel_size"] == 3 and dice.chance(0.2):
        options.update(dilation=2, padding=2)
    return layer_class(**options)


def transposed_convolution(dice, shape):
    if not has_channels(shape) or min(shape[2:]) < 2:
        return None
    layer_class = getattr(gc, f"ManifoldConv{len(shape) - 2}DTranspose")
    return layer_class(**convolution_options(dice, shape))


def orthogonal_convolution(dice, shape):
    if not has_channels(shape, max_axes=2):
        return None
    options = convolution_options(dice, shape)
    if options["strides"] == 1 and options["kernel_size"] == 3:
        options["padding_mode"] = dice.pick(["zeros", "circular"])
    return getattr(lipschitz, f"OrthogonalConv{len(shape) - 2}D")(**options)


def residual(dice, shape):
    if not has_channels(shape):
        return None
    classes = [getattr(gc, f"ManifoldConv{len(shape) - 2}D")]
    if len(shape) < 5:
        classes.append(getattr(lipschitz, f"OrthogonalConv{len(shape) - 2}D"))
    layer = dice.pick(classes)(shape[1], 3, padding=1, groups=dice.pick([1, 2, shape[1]]))
    after = dice.pick([[], [lipschitz.GroupSort()], [lipschitz.BatchCentering()]])
    return lipschitz.Residual(sequential(layer, *after))


def group_sort(dice, shape):
    axis, size = dice.pick([1, 1, -1]), dice.pick([2, 2, 4])
    return None if shape[axis] % size else lipschitz.GroupSort(size, axis)


def centering(dice, shape):
    axis = dice.pick([1, 1, -1])
    if dice.chance(0.7):
        return lipschitz.BatchCentering(axis)
    return gc.CenteredLayer(axis) if shape[axis] > 2 else gc.CenteredLayer()


def dense(dice, shape):
    inputs = math.prod(shape[1:])
    flatten = inputs <= 2048 and dice.chance(0.5)
    units = dice.width(inputs if flatten else shape[-1])
    layer_class = dice.pick([nn.Dense, gc.ManifoldDense])
    return layer_class(units, dice.pick([None, "tanh"]), use_bias=dice.chance(0.7), flatten=flatten)


def along_the_last_axis(dice, shape):
    units = dice.width(shape[-1])
    layers = [gc.MyDense(units), gc.ModReLU()]
    if len(shape) < 5 and shape[-1] >= 4:
        layers.append(gc.HalfFourier(shape[-1]))
    return dice.pick(layers)


def quadratic(dice, shape):
    if not 2 <= shape[-1] <= 32:
        return None
    layers = [gc.TensorReduction(8), gc.ManifoldBilinear(out_features=8)]
    if len(shape) == 3:
        layers.append(gc.ManifoldBiaffine(out_features=8))
    return dice.pick(layers)


def covariances(dice, shape):
    if not has_channels(shape) or math.prod(shape[2:]) < 4:
        return None
    layers = [geometry.CovariancePooling(center=dice.chance(0.5))]
    if dice.chance(0.7):
        layers.append(geometry.BiMap(8))
    # With a lower floor, float32 cannot tell the eigenvalues of a singular covariance from it.
    layers += dice.pick([[], [geometry.ReEig(0.05)], [geometry.LogEig(0.05)]])
    return sequential(*layers)


def hyperbolic(dice, shape):
    units = dice.width(shape[-1])
    last = dice.pick([geometry.PoincareDense, geometry.PoincareLogits])(units, curvature=0.1)
    # Float32 loses its digits near the rim, so the features are bounded and the ball is large.
    return sequential(nn.Activation("tanh"), geometry.ToPoincare(curvature=0.1), last)


class Unrolled(nn.HybridBlock):
    def __init__(self, cell, length):
        super().__init__()
        self.cell, self.length = cell, length

    def hybrid_forward(self, F, x):
        return self.cell.unroll(self.length, x, merge_outputs=True)[0]


def recurrent(dice, shape):
    if len(shape) != 3:
        return None
    name, hidden = dice.pick(["RNN", "LSTM", "GRU"]), dice.pick([8, 16, 32])
    if shape[1] <= 16 and dice.chance(0.7):
        return Unrolled(getattr(gc, f"Manifold{name}Cell")(hidden), shape[1])
    return getattr(gc, f"Manifold{name}")(hidden, layout="NTC", bidirectional=dice.chance(0.3))


def stock_layer(dice, shape):
    layers = [nn.Activation("relu"), nn.Activation("tanh")]
    if len(shape) == 4:  # With another number of axes, the stock layer fails after a stock convolution.
        layers.append(nn.BatchNorm())
    if has_channels(shape) and min(shape[2:]) >= 4:
        layers.append(getattr(nn, f"AvgPool{len(shape) - 2}D")())
    return dice.pick(layers)


LAYERS = [
    *[convolution] * 3,
    *[transposed_convolution, orthogonal_convolution, centering, recurrent] * 2,
    residual,
    group_sort,
    dense,
    along_the_last_axis,
    quadratic,
    covariances,
    hyperbolic,
    stock_layer,
]


class DiagonalMetric(manifolds.GeneralizedStiefel):
    """`GeneralizedStiefel` for a weight of any height."""

    def __init__(self, var_shape):
        super().__init__(var_shape, np.diag(np.linspace(0.5, 2, var_shape[-2])))


def all_sets():
    exported = [getattr(manifolds, name) for name in manifolds.__all__]
    classes = [cls for cls in exported if isinstance(cls, type) and issubclass(cls, manifolds.Manifold)]
    classes.remove(manifolds.Manifold)
    classes[classes.index(manifolds.GeneralizedStiefel)] = DiagonalMetric
    return classes


SETS = all_sets()
SET_ARGUMENTS = {manifolds.FixedRank: {"rank": 2}}


def constrain_at_random(dice, layer, path):
    """Put one weight on the first set, in a random order, that has a point of its shape."""
    for manifold_class in dice.shuffled(SETS):
        try:
            gc.constrain(layer, path, manifold_class, manifold_args=SET_ARGUMENTS.get(manifold_class))
        except ValueError as error:
            if "cannot constrain" not in str(error):
                raise
        else:
            return


def map_at_random(dice, layer, path):
    """Put on one weight the first map, in a random order, that fits it. Returns the map's parameters."""
    weight_maps = [
        maps.LowRank(4),
        maps.LowRank(1, manifold_class=manifolds.Stiefel),
        maps.Rotation(dice.pick([2, 3, 4])),
        maps.WeightNorm(),
        maps.Scale(0.8),
    ]
    for weight_map in dice.shuffled(weight_maps):
        try:
            return gc.parametrize(layer, path, weight_map)
        except ValueError as error:
            if "does not divide" not in str(error) and "has no direction" not in str(error):
                raise


def leave_the_start(dice, params):
    """Move parameters from their zeros and identities, which would hide a wrong term."""
    for param in params:
        values = numpy(param)
        param.set_data(array(values + 0.1 * dice.normal(values.shape)))


def constrain_and_map(dice, layer):
    params = layer._collect_params_with_prefix()
    leave_the_start(dice, [param for path, param in params.items() if path.endswith(("bias", "gate"))])
    constrained = gc.feasibility_report(layer)
    for path, param in params.items():
        if not path.endswith("weight"):
            continue
        if path not in constrained and dice.chance(0.65):
            constrain_at_random(dice, layer, path)
        map_count = dice.pick([0, 0, 1, 1, 2])
        if map_count and dice.chance(0.5):
            param.grad_req = "null"
        for _ in range(map_count):
            leave_the_start(dice, map_at_random(dice, layer, path).values())


def draw_layer(dice, x):
    """An initialized layer that has run on `x`, and whose output is not too large."""
    while True:
        layer = dice.pick(LAYERS)(dice, x.shape)
        if layer is None:
            continue
        layer.initialize(mx.init.Xavier(magnitude=3))
        if layer(x).size <= MAX_ENTRIES:
            return layer


def random_network(dice):
    """A float32 network that has only run eagerly, and an input for it."""
    net, batch, channels = nn.HybridSequential(), dice.pick([2, 3]), dice.pick(WIDTHS)
    if dice.chance(0.1):
        inputs = array(dice.state.randint(TOKENS, size=(batch, channels)))
        net.add(gc.ManifoldEmbedding(TOKENS, dice.pick(WIDTHS)))
        net.initialize(mx.init.Normal(0.5))
        constrain_and_map(dice, net[0])
    else:
        sides = dice.pick([(4,), (8,), (16,), (1, 1), (2, 2), (6, 5), (8, 8), (2, 3, 2), (4, 4, 4)])
        inputs = array(dice.normal((batch, channels, *sides)))
    for _ in range(dice.pick([2, 3, 4])):
        layer = draw_layer(dice, net(inputs))
        constrain_and_map(dice, layer)
        net.add(layer)
    return net, inputs
