"""A file agrees with its network on every input that it accepts, whatever the example was."""

import gluon_cdopt as gc
from gluon_cdopt.export._operators import CONVERTERS
from gluon_cdopt.manifolds import Lorentz, PoincareBall
from tests.export.support import assert_agrees, assert_exports, exported, run
from tests.support import array, assert_close, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument


def zeros(*shape):
    return array(np.zeros(shape))


def tokens(*shape):
    return array(np.random.randint(9, size=shape))


@pytest.mark.parametrize("token_dtype", ["float32", "int32", "int64"])
@pytest.mark.parametrize("layer_class", [nn.Embedding, gc.ManifoldEmbedding])
def test_tokens_out_of_range_get_the_nearest_row(layer_class, token_dtype, mode, path):
    layer = ready(layer_class(5, 3))
    session = exported(layer, path, array([[1, 2]], token_dtype))
    unusual = array([[-1, -7, 0, 4, 5, 1000, 2.9]], token_dtype)
    assert_close(run(session, unusual)[0][0], numpy(gc.freeze(layer).weight)[[0, 0, 0, 4, 4, 4, 2]])
    assert_agrees(session, layer, unusual)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.PReLU(mx.init.Normal(1), in_channels=4),
        lambda: nn.HybridLambda(lambda F, x: F.LRN(x, nsize=3)),
    ],
    ids=["PReLU", "LRN"],
)
def test_an_example_of_zeros_gives_a_right_file(make, path):
    layer = ready(make())
    assert_agrees(exported(layer, path, zeros(2, 4, 4, 4)), layer, normal(3, 4, 4, 4))


def test_an_example_for_which_the_network_gives_nan_will_do(path):
    net = nn.HybridLambda(lambda F, x: F.broadcast_div(x, x.norm(axis=1, keepdims=True)))
    assert_agrees(exported(net, path, zeros(2, 4)), net, normal(3, 4))


def test_the_logarithm_of_a_tiny_sigmoid(path):
    net = nn.HybridLambda(lambda F, x: x.sigmoid().log())
    assert_agrees(exported(net, path, zeros(2, 4)), net, array([[-10, -17, -20, -60]]))


@pytest.mark.parametrize(
    ("op", "make", "wrong"),
    [
        ("LeakyReLU", nn.ELU, lambda builder, node, x: builder.add("Relu", x)),
        ("clip", lambda: nn.HybridLambda(lambda F, x: x.clip(-6, 6)), lambda builder, node, x: x),
        (
            "Embedding",
            lambda: nn.Embedding(99, 2),
            lambda builder, node, x, w: builder.add("Gather", w, x.astype(int)),
        ),
        ("log1p", lambda: nn.HybridLambda(lambda F, x: x.sqrt().log1p()), lambda builder, node, x: x),
    ],
    ids=["for negative inputs", "for large inputs", "for tokens out of range", "for positive inputs"],
)
def test_an_example_of_zeros_does_not_hide_a_wrong_conversion(op, make, wrong, path, monkeypatch):
    monkeypatch.setitem(CONVERTERS, op, wrong)
    with pytest.raises(ValueError, match="inputs of shape"):
        gc.export_onnx(ready(make()), path, zeros(4, 8))
    assert not path.exists()


def test_a_conversion_that_is_wrong_only_for_short_inputs_is_refused(path, monkeypatch):
    def at_least_two_rows(builder, node, x):
        rows = builder.add("Max", builder.length(x, 0), 2)
        return builder.add("Expand", x, builder.shape([rows, 1]))

    monkeypatch.setitem(CONVERTERS, "Dropout", at_least_two_rows)
    with pytest.raises(ValueError, match=r"shape \(1, 3\), output 0 has shape \(2, 3\)"):
        gc.export_onnx(nn.Dropout(0.5), path, normal(4, 3))


def test_a_network_that_magnifies_rounding_is_not_refused(path):
    """For large inputs, the last digit of tanh decides the result."""
    net = nn.HybridLambda(lambda F, x: F.arctanh(F.tanh(x).clip(-1 + 1e-7, 1 - 1e-7)))
    assert_agrees(exported(net, path, normal(8, 16) / 4), net, normal(3, 16) / 4)


@pytest.mark.parametrize("example_length", [1, 4, 8, 10])
@pytest.mark.parametrize("kept", [8, 512])
def test_a_slice_that_cuts_only_long_sequences(example_length, kept, path):
    mx.npx.set_np()
    net = nn.HybridLambda(lambda F, x: x[:, :kept].sum(-1))
    session = exported(net, path, normal(2, example_length, 3))
    assert session.get_outputs()[0].shape == ["data_axis0", None]
    for length in 1, 4, 8, 9, 600:
        assert_agrees(session, net, normal(4, length, 3))


class Transformer(nn.HybridBlock):
    """One layer of attention, over a table of 512 positions that is cut to the length of the input."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(9, 8)
        self.positions = self.params.get("positions", shape=(1, 512, 8), init=mx.init.Normal(1))
        self.norm = nn.LayerNorm(in_channels=8)

    def hybrid_forward(self, F, ids, positions):
        x = self.words(ids)
        x = self.norm(F.broadcast_add(x, F.slice_like(positions, x, axes=(1,))))
        scores = F.batch_dot(x, x, transpose_b=True)
        is_word = F.broadcast_like((ids != 0).expand_dims(1), scores)
        return F.batch_dot(F.where(is_word, scores, F.ones_like(scores) * -1e9).softmax(), x)


@pytest.mark.parametrize("example_length", [1, 256, 512])
def test_a_table_of_positions_serves_every_length_up_to_its_own(example_length, path):
    net = ready(Transformer())
    session = exported(net, path, tokens(1, example_length))
    assert session.get_inputs()[0].shape == ["data_axis0", "data_axis1"]
    for length in 1, 100, 512:
        assert_agrees(session, net, tokens(2, length))
    with pytest.raises(InvalidArgument, match="invalid input: the input is longer"):
        run(session, tokens(1, 513))


@pytest.mark.parametrize(
    ("function", "good", "bad", "message"),
    [
        (lambda F, x: x.slice_axis(1, 0, 4), [(2, 5)], [(2, 3)], "needs a length of 4"),
        (lambda F, x: x.slice_axis(1, 2, None).sum(1), [(2, 5)], [(2, 2)], "is empty"),
        (lambda F, x: x.slice((None, 2), (None, None)).sum(1), [(2, 5)], [(2, 2)], "is empty"),
        (lambda F, x: x.split(2, axis=1), [(2, 4)], [(2, 5)], "equal parts"),
        (lambda F, x, y: F.elemwise_add(x, y), [(2, 3), (2, 3)], [(2, 3), (1, 3)], "same shape"),
        (lambda F, x: x.squeeze(), [(2, 3, 1)], [(1, 3, 1)], "squeeze needs an axis"),
        (lambda F, x: F.Pooling(x.swapaxes(1, 2), (3,), stride=(2,)), [(2, 5, 3)], [(2, 2, 3)], "window"),
    ],
)
def test_the_file_raises_where_onnx_alone_would_give_another_answer(function, good, bad, message, path):
    session = exported(nn.HybridLambda(function), path, *(normal(*shape) for shape in good))
    with pytest.raises(InvalidArgument, match=f"invalid input: .*{message}"):
        run(session, *(normal(*shape) for shape in bad))


def test_the_file_refuses_a_length_outside_its_sequence(path):
    net = nn.HybridLambda(lambda F, x, lengths: F.SequenceLast(x, lengths, use_sequence_length=True))
    session = exported(net, path, normal(4, 2, 3), array([4, 1]))
    for lengths in [0, 1], [1, 5]:
        with pytest.raises(InvalidArgument, match="invalid input: a sequence's length"):
            run(session, normal(4, 2, 3), array(lengths))


@pytest.mark.parametrize("example", [1, 2])
def test_axes_that_must_change_together_are_free(example, path):
    def masked(F, x, mask):
        return x * F.broadcast_like(mask.expand_dims(2), x)

    assert_exports(nn.HybridLambda(masked), lambda n: [normal(n, n, 3), normal(n, n)], path, example)


def test_many_inputs_share_a_free_batch(path):
    net = nn.HybridLambda(lambda F, *inputs: F.add_n(*inputs))
    assert_exports(net, lambda n: [normal(n, 2) for _ in range(9)], path)


def test_a_length_that_must_be_a_multiple_is_free(path):
    net = nn.HybridLambda(lambda F, x: x.reshape((0, -1, 16, 3)).mean(2))
    assert_exports(net, lambda n: [normal(n, 16 * n, 3)], path)


@pytest.mark.parametrize("pool", [nn.MaxPool1D, nn.AvgPool1D])
def test_pooling_that_rounds_up_follows_the_length(pool, path):
    net = sequential(nn.HybridLambda(lambda F, x: x.swapaxes(1, 2)), pool(3, 3, 1, ceil_mode=True))
    assert_exports(net, lambda n: [normal(2, n, 4)], path, sizes=[3, 4, 6, 7])


def test_a_boolean_mask_as_an_input(path):
    mx.npx.set_np()
    net = nn.HybridLambda(lambda F, x, mask: F.np.where(mask, x, 0))
    assert_exports(net, lambda n: [normal(n, 4), normal(n, 4) > 0], path)


@pytest.mark.parametrize("manifold_class", [PoincareBall, Lorentz])
def test_hyperbolic_distances(manifold_class, dtype, mode, path):
    manifold = manifold_class((1, 4))

    def points(count):
        rows = np.random.uniform(-0.45, 0.45, (count, 4))
        if manifold_class is Lorentz:
            rows[:, 0] = np.sqrt(1 + (rows[:, 1:] ** 2).sum(axis=1))
        return array(rows, dtype)

    net = nn.HybridLambda(lambda F, x, y: manifold.dist(x, y))
    session = assert_exports(net, lambda n: [points(n), points(n)], path)
    same = points(5)
    assert_close(run(session, same, same)[0], np.zeros(5))


def test_a_reversed_slice_that_is_empty_in_mxnet_is_refused(path):
    mx.npx.set_np()
    net = nn.HybridLambda(lambda F, x: x[:, -2::-1].sum(axis=1))
    session = assert_exports(net, lambda n: [normal(2, n)], path, example=10, sizes=[2, 4])
    with pytest.raises(InvalidArgument, match="invalid input.*is empty"):
        run(session, normal(2, 1))


def test_hashed_ids_get_the_rows_that_mxnet_gives_them(mode, path):
    net = ready(sequential(nn.HybridLambda(lambda F, ids: ids % 1000), nn.Embedding(1000, 3)))
    ids = array(np.random.randint(-(2**62), 2**62, size=(3, 4)), "int64")
    assert_agrees(exported(net, path, np.array([[1, 2]])), net, ids)


def test_a_norm_neither_overflows_nor_underflows(path):
    session = exported(nn.HybridLambda(lambda F, x: F.norm(x, axis=-1)), path, zeros(2, 2))
    (norms,) = run(session, array([[3e19, 4e19], [3e-24, 4e-24]]))
    np.testing.assert_allclose(norms, [5e19, 5e-24], rtol=1e-6)


def test_log_softmax_over_a_free_axis(path):
    scores = nn.HybridLambda(lambda F, x: F.log_softmax(x.squeeze(axis=-1)))
    assert_exports(sequential(nn.Dense(1, flatten=False), scores), lambda n: [normal(2, n, 6)], path, 10, [4])


def test_an_example_of_zeros_may_hold_sequence_lengths(path):
    net = nn.HybridLambda(lambda F, x, lengths: F.SequenceLast(x, lengths, use_sequence_length=True, axis=1))
    assert_agrees(exported(net, path, zeros(2, 4, 6), zeros(2)), net, normal(3, 5, 6), array([1, 5, 2]))


@pytest.mark.parametrize("leading", [lambda n: (), lambda n: (n + 1,), lambda n: (n + 1, 1)])
@pytest.mark.parametrize("example", [2, 6])
def test_a_square_mask_leaves_the_length_free(leading, example, path):
    def attention(F, x, mask):
        scores = F.broadcast_add(F.batch_dot(x, x, transpose_b=True), mask.reshape((-1, 0, 0), reverse=True))
        return F.batch_dot(F.softmax(scores), x)

    def inputs(n):
        return [normal(n + 1, n, 6), normal(*leading(n), n, n)]

    assert_exports(nn.HybridLambda(attention), inputs, path, example, sizes=[1, 4, 9])


def test_a_square_input_must_stay_square(path):
    net = nn.HybridLambda(lambda F, x: x + x.transpose())
    session = assert_exports(net, lambda n: [normal(n, n)], path)
    with pytest.raises(InvalidArgument, match="invalid input.*equally long"):
        run(session, normal(1, 4))


def test_numpys_take_refuses_what_mxnet_does(path):
    mx.npx.set_np()
    net = nn.HybridLambda(lambda F, ids: F.np.take(F.np.arange(1000.0), ids, axis=0))
    session = exported(net, path, np.array([[1, 2, 3]], "int32"))
    assert_agrees(session, net, array([[0, 999]], "int32"))
    with pytest.raises(InvalidArgument, match="invalid input.*out of range"):
        run(session, array([[-1]], "int32"))


def test_gather_nd_with_float_indices(path):
    def last_steps(F, x, lengths):
        return F.gather_nd(x, F.stack(F.contrib.arange_like(lengths), lengths - 1))

    net = nn.HybridLambda(last_steps)
    session = exported(net, path, normal(2, 10, 6), array([3, 10]))
    assert_agrees(session, net, normal(4, 5, 6), array([1, 5, 0, 0.5]))


def test_squeeze_with_an_example_of_one(path):
    net = sequential(nn.Dense(1), nn.HybridLambda(lambda F, x: x.squeeze()))
    assert_exports(net, lambda n: [normal(n, 6)], path, example=1)


def test_an_empty_list_of_states_is_no_output(path):
    assert_exports(nn.HybridLambda(lambda F, x: (x + 1, [])), lambda n: [normal(n, 6)], path)


@pytest.mark.parametrize(
    "resize",
    [
        lambda F, x: F.contrib.AdaptiveAvgPooling2D(x.expand_dims(1), output_size=(3, 2)),
        lambda F, x: F.contrib.BilinearResize2D(x.expand_dims(1), scale_height=2, scale_width=2),
    ],
)
def test_an_axis_that_a_conversion_cannot_follow_is_fixed(resize, path):
    session = assert_exports(nn.HybridLambda(resize), lambda n: [normal(n, 10, 6)], path)
    assert session.get_inputs()[0].shape == ["data_axis0", 10, 6]


@pytest.mark.parametrize(
    "function",
    [
        lambda F, x: F.np.pad(x, ((0, 0), (2, 2), (0, 0)), mode="reflect"),
        lambda F, x: tuple(F.np.array_split(x, 3, axis=1)),
    ],
)
def test_operators_that_need_a_least_length(function, path):
    mx.npx.set_np()
    session = assert_exports(nn.HybridLambda(function), lambda n: [normal(2, n, 6)], path, 10, [3, 8, 12])
    with pytest.raises(InvalidArgument, match="invalid input.*needs a length"):
        run(session, normal(2, 2, 6))


def test_an_operator_with_unknown_shapes_is_named(path):
    mx.npx.set_np()
    with pytest.raises(ValueError, match="_npi_hstack.*cannot infer"):
        exported(nn.HybridLambda(lambda F, x: F.np.hstack([x, x])), path, normal(2, 3, 4))


@pytest.mark.parametrize(
    ("index", "index_dtype"), [(2**32 + 1, "int64"), (1e20, "float32"), (np.nan, "float32")]
)
@pytest.mark.parametrize(
    "make", [lambda: nn.Embedding(5, 2), lambda: nn.HybridLambda(lambda F, x: F.one_hot(x, 5))]
)
def test_an_index_that_overflows_in_mxnet_is_refused(make, index, index_dtype, path):
    session = exported(ready(make()), path, array([[1, 2]], index_dtype))
    with pytest.raises(InvalidArgument, match="invalid input.*32 bits"):
        run(session, array([[index]], index_dtype))
