"""Each operator's conversion against MXNet, at other lengths than the example's and on awkward values.

A case is a list of expressions. In them, `x` and `y` have shape (batch, time, 4), `image` has
(batch, 4, 6, 7), and `ids` has (batch, time), with whole numbers from -3 to 6. `lengths` has shape (batch,),
with numbers from 1 to the time. `F` is `mx.nd` or `mx.sym`, and `np` and `npx` are `F.np` and `F.npx`.
"""

from tests.export.support import assert_agrees, exported, run
from tests.support import array, normal

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import HybridBlock

ANY_NUMBER = "abs arctan arcsinh cbrt cos cosh degrees exp expm1 negative radians sign sin sinh square tanh"
ROUNDING = "ceil fix floor rint trunc"
POSITIVE = "log log10 log1p log2 reciprocal sqrt"
BELOW_ONE = "arccos arcsin arctanh tan"
COMPARISONS = ["==", "!=", "<", "<=", ">", ">="]
LEGACY_BINARY = "add sub mul maximum minimum hypot equal not_equal greater greater_equal lesser lesser_equal"
LOGICAL = "logical_and logical_or logical_xor"


def functions(module):
    return [
        ", ".join(f"{module}.{name}(x)" for name in ANY_NUMBER.split()),
        ", ".join(f"{module}.{name}(ids / 2), {module}.{name}(x)" for name in ROUNDING.split()),
        ", ".join(f"{module}.{name}(x * x + 0.5)" for name in POSITIVE.split()),
        ", ".join(f"{module}.{name}({module}.sin(x) * 0.9)" for name in BELOW_ONE.split()),
        f"{module}.arccosh(x * x + 1.5), {module}.log1p(x * 1e-9) * 1e9, {module}.expm1(x * 1e-9) * 1e9",
        ", ".join(f"ids {sign} 2, ids {sign} 1.5, ids {sign} 2 - ids" for sign in COMPARISONS),
        "x + 2, x - 2, 2 - x, x * 2, x / 2, 2 / (x * x + 1), x**2, x + y, x - y, x * y, x / (y * y + 1)",
        f"{module}.maximum(x, 0.5), {module}.minimum(x, 0.5), {module}.maximum(x, y), {module}.minimum(x, y)",
        f"{module}.hypot(x, y), {module}.hypot(x, 2), (x * x + 1) ** y, {module}.power(2, x)",
        f"{module}.logical_not(ids), {module}.clip(x, -0.5, 1)",
        f"{module}.zeros_like(x), {module}.ones_like(x)",
    ]


LEGACY = [
    *functions("F"),
    "F.round(ids / 2), F.erf(x), F.relu(x), F.sigmoid(x), F.softsign(x), F.rsqrt(x * x + 1)",
    "F.hard_sigmoid(x * 3), F.smooth_l1(x, scalar=1.5), F.contrib.div_sqrt_dim(x), F.add_n(x, y, x)",
    "F.BlockGrad(x), F.identity(x), F.MakeLoss(x), F.make_loss(x), F.contrib.gradientmultiplier(x, scalar=2)",
    "F.cast(x * 3, 'int32'), F.amp_cast(x, dtype='float32'), *F.amp_multicast(x, y, num_outputs=2)",
    ", ".join(
        f"F.broadcast_{name}(ids, ids.max(0, True) - 3)" for name in f"{LEGACY_BINARY} {LOGICAL}".split()
    ),
    ", ".join(
        f"F._internal._{name}(ids, ids - 1), F._internal._{name}_scalar(ids, 2)" for name in LOGICAL.split()
    ),
    "F.broadcast_div(x, (y * y + 1).sum(1, True)), F.broadcast_power(x * x + 1, y.mean(1, True))",
    "ids % 3, ids % -2.5, F._internal._rmod_scalar(ids, 5)",
    "F._internal._mod(ids, 2 - ids), F.broadcast_mod(ids, -ids - 1)",
    "ids.astype('int32') != 0, ids.astype('int32') > 1.5",
    "ids.astype('int64') * 3 - 1, ids.astype('int32') % 3",
    "ids.astype('int32') / 2, F.relu(ids.astype('int32'))",
    "ids.astype('int32').clip(0, 2), ids.astype('int32').sum(1)",
    "ids.astype('int32') >= 1.5, ids.astype('int32') * 0.5",
    "ids.astype('int32') == 1.5, ids.astype('int32') ** 2",
    "F.where(x > 0, x, y), F.where(lengths > 1, x, y)",
    "F.where(x > 0, x, F.ones_like(x) * -1e18).softmax(axis=1)",
    "x.reshape((0, -1)), x.reshape((-3, 0)), x.reshape((-1, 0), reverse=True), x.reshape((0, 0, -4, 2, -1))",
    "x.reshape((-4, 1, -1, -2)), x.reshape((-1,)), x.reshape((0, -3)), x.reshape((-1, 1, 0), reverse=True)",
    "F.reshape_like(x.flatten(), y), F.reshape_like(x.reshape((-1, 4)), ids, 0, 1, 0, 2), x.expand_dims(-2)",
    "x.sum(2, True).squeeze(2), x.transpose(), x.transpose((1, 0, 2))",
    "x.swapaxes(0, 2), F.swapaxes(x, -1, -2)",
    "F.depth_to_space(image, 2), F.space_to_depth(image.slice_axis(3, 0, 6), 2)",
    "x.sum(2, True).broadcast_axes(axis=2, size=3), F.broadcast_to(x.sum(2, True), shape=(0, 0, 2))",
    "F.broadcast_like(x.sum(1, True), y), F.broadcast_like(x.sum(2, True), y, lhs_axes=(2,), rhs_axes=(1,))",
    "x.tile((2, 1)), x.tile((2, 1, 1, 3)), x.repeat(2, axis=1), x.repeat(3), x.flip(1), F.reverse(x, (0, 2))",
    "F.concat(x, y), F.concat(x, y, dim=-1), F.stack(x, y), F.stack(x, y, axis=-1)",
    "*x.split(2, axis=2), *x.split(4, axis=-1, squeeze_axis=True)",
    "*F.split_v2(x, (1, 3), axis=2), *F.split_v2(x, 2, 2)",
    ", ".join(
        f"F.pad(image, '{mode}', (0, 0, 0, 0, 1, 2, 3, 0), 1.5)" for mode in ["constant", "edge", "reflect"]
    ),
    "F.Pooling(F.pad(-image * image, 'constant', (0, 0, 0, 0, 1, 1, 1, 1)), (3, 3), 'max')",
    "F.contrib.arange_like(x, axis=1), F.contrib.arange_like(x, start=2, step=0.5)",
    "F.shape_array(x), F.size_array(x)",
    "x.slice((None, None, 1), (None, 3, None)), x.slice((0, -1), (None, None), (1, -1)), x.slice((0,), (1,))",
    "x.slice_axis(1, -1, None), x.slice_axis(-1, 1, -1), F.slice_like(F.concat(x, y), ids, axes=(1,))",
    "F.take(x, ids), F.take(x, ids, axis=2, mode='wrap')",
    "F.take(x, ids.astype('int32') % 4, axis=-1, mode='raise')",
    "F.pick(x, ids), F.pick(x, ids, mode='wrap', keepdims=True), F.pick(ids, lengths, axis=1)",
    "F.one_hot(ids, 5), F.one_hot(ids / 2, 3, on_value=2, off_value=-1, dtype='int32')",
    "F.gather_nd(x.transpose(), F.stack(ids % 4, ids * 0))",
    "F.SequenceMask(x, lengths, True, value=-2, axis=1), F.SequenceMask(x.swapaxes(0, 1), lengths - 1, True)",
    "F.SequenceLast(x, lengths, True, axis=1)",
    "F.SequenceLast(x.swapaxes(0, 1), lengths, True), F.SequenceLast(x)",
    "F.SequenceReverse(x.swapaxes(0, 1), lengths, True), F.SequenceReverse(x), F.SequenceMask(x)",
    ", ".join(f"F.linalg.extractdiag(F.linalg.syrk(x, True), offset={k})" for k in (0, 1, -2)),
    "F.linalg.makediag(x), F.linalg.syrk(x, alpha=2), F.linalg.extracttrian(F.batch_dot(x, y, True))",
    "F.linalg.extracttrian(F.batch_dot(x, y, True), lower=False)",
    "F.linalg.extracttrian(F.batch_dot(x, y, True), 1)",
    ", ".join(
        f"x.{name}(), x.{name}(1), x.{name}((0, -1), True), x.{name}(1, exclude=True)"
        for name in ["sum", "mean", "max", "min", "prod"]
    ),
    "x.norm(), x.norm(1, axis=1), x.norm(axis=(1, 2), keepdims=True), F.cumsum(x, axis=1), F.cumsum(x)",
    "x.argmax(1), x.argmin(-1, keepdims=True), ids.argmax(1), ids.argmin(1), lengths.argmax(0)",
    "x.sort(-1), x.sort(1, is_ascend=False), x.argsort(1)",
    "x.topk(k=2), *x.topk(1, 0, 'both', True), x.topk(2, 2, 'mask')",
    "x.softmax(), x.softmax(axis=1, temperature=2)",
    "x.log_softmax(axis=0), F.softmin(x), F.SoftmaxActivation(x)",
    "F.softmax(ids, (lengths - 1).astype('int32'), use_length=True)",
    "F.SoftmaxActivation(image, mode='channel')",
    "F.batch_dot(x, y, transpose_b=True), F.batch_dot(image, image, True)",
    "F.linalg.gemm2(x, y, True, alpha=2)",
    "F.linalg.gemm(F.linalg.syrk(x), y, x, alpha=2, beta=3), F.dot(lengths, lengths), F.dot(ids, ids, True)",
    "F.dot(x, y, transpose_b=True), F.dot(x, y, transpose_a=True), F.dot(x, y.sum(0), transpose_b=True)",
    "F.contrib.interleaved_matmul_selfatt_qk(F.concat(x, y, x * y, dim=2), heads=2)",
    "F.contrib.interleaved_matmul_selfatt_valatt("
    "F.concat(x, y, x * y, dim=2), F.batch_dot(x.swapaxes(0, 1), y.transpose((1, 2, 0))).repeat(2, 0), 2)",
    ", ".join(f"F.L2Normalization(x, mode='{mode}')" for mode in ["instance", "channel", "spatial"]),
    "F.LRN(image * 30, nsize=3), F.LRN(image, nsize=5, alpha=0.5, beta=0.6, knorm=1.5)",
    "F.UpSampling(image, scale=2, sample_type='nearest'), F.contrib.AdaptiveAvgPooling2D(image, (4, 3))",
    "F.UpSampling(image, F.arange(100).reshape((4, 1, 5, 5)).sin(), "
    "scale=3, sample_type='bilinear', num_filter=4, num_args=2)",
    "F.contrib.BilinearResize2D(image, height=9, width=4), F.contrib.AdaptiveAvgPooling2D(image, 1)",
    "F.contrib.BilinearResize2D(image, height=9, width=4, align_corners=False)",
    "F.Pooling(image, (2, 3), 'sum', stride=(2, 2), pad=(1, 1))",
    "F.Pooling(image, pool_type='sum', global_pool=True)",
]
NUMPY = [
    *functions("np"),
    "npx.relu(x), npx.sigmoid(x), npx.erf(x), np.absolute(x), np.copy(x)",
    "np.full_like(x, 2.5), ids % 3, 5 % ids, ids % (2 - ids)",
    "(x > 0) * x, (x > 0).astype('float32').sum(1)",
    "(x > 0).sum(axis=1), np.invert(x > 0), (ids != 0).mean(axis=1)",
    "np.bitwise_and(x > 0, y > 0), np.bitwise_or(x > 0, y > 0), np.bitwise_xor(x > 0, y > 0)",
    "ids.astype('int32') != 0, ids.astype('int64') / 2",
    "ids.astype('int32') * 0.5, ids.astype('int32') >= 1.5",
    "np.isnan(ids / ids), np.isinf(1 / ids), np.isfinite(1 / ids), np.any(x > 1, axis=1), np.all(x > -1)",
    "np.where(x > 0, x, y), np.where(x > 0, x, -1), np.where(x > 0, 2, y), np.where(ids, 2, 3)",
    "np.tril(np.matmul(x, y.swapaxes(1, 2))), np.tril(x, 1)",
    "np.tril(np.ones_like(ids), -1), np.tril(lengths)",
    "x[:, :8].sum(-1), x[:, -1], x[0], x[:, ::2, 1:], x[:, ::-1], x[:, :, 2]",
    "x.reshape(-1, 2), npx.reshape(x, (-5, -2))",
    "npx.reshape(x, (-2, -2, -6, -1, 2)), npx.reshape(x, (-1, -2), reverse=True)",
    "npx.reshape(np.expand_dims(x, 1), (-2, -3, -4))",
    "np.squeeze(x.sum(2, keepdims=True), 2), npx.batch_flatten(x)",
    "x.transpose(), x.transpose(1, 0, 2), np.moveaxis(image, 1, -1), np.broadcast_to(x.sum((0, 1)), (2, 4))",
    "np.concatenate([x, y]), np.concatenate([x, y], -1), np.concatenate([x, x], 1)",
    "np.stack([x, y], 1)",
    "*np.split(x, 2, 2), *np.split(x, [1, 3], -1), np.tile(x, 2)",
    "np.repeat(x, 2, 1), np.flip(x, 1), np.flip(x)",
    "np.roll(x, 2, 1), np.roll(x, (-1, 5), (0, 2)), np.take(x, ids, 1, mode='clip'), npx.pick(x, ids)",
    "np.pad(x, ((0, 0), (1, 2), (0, 1)), mode='constant', constant_values=2)",
    "np.pad(x, ((0, 0), (1, 0), (2, 1)), mode='edge')",
    ", ".join(
        f"np.{name}(x), np.{name}(x, 1), np.{name}(x, (0, 2), keepdims=True)"
        for name in ["sum", "mean", "max", "min", "prod", "var", "std"]
    ),
    "np.var(x, 2, ddof=1), np.cumsum(x, 1), np.argmax(x), np.argmin(x, 1), np.sort(x, 1), np.argsort(x)",
    "np.linalg.norm(x), np.linalg.norm(x, axis=-1, keepdims=True)",
    "np.linalg.norm(x, 1, axis=1), np.linalg.norm(x, 'fro', (1, 2))",
    "np.dot(x, y.swapaxes(1, 2)), np.dot(lengths, lengths)",
    "np.dot(x, y.sum()), np.dot(x, y.sum((0, 1))), np.matmul(lengths, ids)",
    "np.tensordot(x, y, ((0, 2), (0, 2))), np.tensordot(x, y.sum(0), 2), np.einsum('bti,bsi->bts', x, y)",
]


class Expression(HybridBlock):
    def __init__(self, text):
        super().__init__()
        self.code = f"[{text}]"
        used = compile(self.code, "case", "eval").co_names
        self.input_names = [name for name in ["x", "y", "image", "ids", "lengths"] if name in used]

    def hybrid_forward(self, F, *inputs):
        return eval(self.code, {"F": F, "np": F.np, "npx": F.npx, **dict(zip(self.input_names, inputs))})

    def inputs(self, batch, time, dtype="float32"):
        arrays = {
            "x": normal(batch, time, 4, dtype=dtype),
            "y": normal(batch, time, 4, dtype=dtype),
            "image": normal(batch, 4, 6, 7, dtype=dtype),
            "ids": array(np.random.randint(-3, 7, size=(batch, time)), dtype),
            "lengths": array(np.random.randint(time, size=batch) + 1, dtype),
        }
        return [arrays[name] for name in self.input_names]


def assert_converts(text, path, dtype="float32", tolerance=2e-5):
    net = Expression(text)
    net.hybridize()
    session = exported(net, path, *net.inputs(3, 10, dtype))
    for batch, time in (1, 1), (2, 4), (5, 13):
        assert_agrees(session, net, *net.inputs(batch, time, dtype), tolerance=tolerance)


@pytest.mark.parametrize("text", LEGACY)
def test_legacy_operators(text, path):
    assert_converts(text, path)


@pytest.mark.parametrize("text", NUMPY)
def test_operators_of_mx_np(text, path):
    mx.npx.set_np()
    assert_converts(text, path)


def test_hyperbolic_functions_keep_their_digits_in_float64(path):
    terms = [
        f"F.{name}(x * {scale}) / {scale}" for name in ["sinh", "arcsinh", "expm1"] for scale in (1e-12, 1)
    ]
    terms += ["F.arctanh(x * 1e-12) * 1e12", "F.arctanh(x / (1 + x.abs()))", "F.log1p(x * x)", "F.cosh(x)"]
    terms += ["F.arccosh(1 + x * x)", "F.arcsinh(x * 1e200)"]
    assert_converts(", ".join(terms), path, "float64", tolerance=1e-13)


def test_nan_passes_through_bounds_and_activations(path):
    net = Expression("F.minimum(x, 1), F.maximum(x, 1), F.minimum(x, y), x.clip(0, 1), F.relu(x), F.tanh(x)")
    x, y = net.inputs(3, 10)
    session = exported(net, path, x, y)
    x[0] = np.nan
    for actual, expected in zip(run(session, x, y), net(x, y)):
        np.testing.assert_allclose(actual, expected.asnumpy(), atol=1e-6, equal_nan=True)
