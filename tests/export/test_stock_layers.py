"""Every layer of `gluon.nn` and `gluon.rnn` converts, or the manual says that it does not."""

import gluon_cdopt as gc
from tests.export.support import assert_exports
from tests.support import ROOT, array, normal, ready, sequential

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import contrib, nn, rnn

# The shapes of one sample. Sixteen channels are enough for MKLDNN to use its blocked layouts.
SEQUENCE, IMAGE, VOLUME = (16, 9), (16, 7, 8), (16, 4, 5, 6)
SAMPLES = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}


class Unrolled(nn.Block):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x, lengths=None):
        return self.cell.unroll(4, x, merge_outputs=True, valid_length=lengths)


def filled(container, *children):
    for child in children:
        container.add(child)
    return container


def symbol_block():
    data = mx.sym.var("data")
    return nn.SymbolBlock(mx.sym.FullyConnected(data, num_hidden=3).tanh(), data)


def case(name, make, sample=IMAGE):
    return pytest.param(make, sample, id=name)


def layer(cls, *args, sample=IMAGE, **kwargs):
    settings = [*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]
    return case("-".join([cls.__name__, *settings]), lambda: cls(*args, **kwargs), sample)


def spatial_layers(rank, sample):
    conv, transposed = getattr(nn, f"Conv{rank}"), getattr(nn, f"Conv{rank}Transpose")
    yield layer(conv, 8, 2, strides=2, padding=1, dilation=2, groups=2, sample=sample)
    yield layer(
        transposed, 8, 3, strides=2, padding=1, output_padding=1, groups=2, in_channels=16, sample=sample
    )
    for kind in "Max", "Avg":
        yield layer(getattr(nn, f"Global{kind}Pool{rank}"), sample=sample)
        yield layer(getattr(nn, f"{kind}Pool{rank}"), 3, 2, 1, sample=sample)
        yield layer(getattr(nn, f"{kind}Pool{rank}"), 3, 2, 1, ceil_mode=True, sample=sample)


IN_BOTH_MODES = [
    *(entry for rank, sample in SAMPLES.items() for entry in spatial_layers(rank, sample)),
    layer(nn.AvgPool2D, 3, 2, 1, count_include_pad=False),
    layer(nn.AvgPool2D, 3, 3, 1, count_include_pad=False, ceil_mode=True),
    layer(nn.MaxPool2D, 3, 3, 1, ceil_mode=True),
    layer(nn.MaxPool2D, 2, layout="NHWC"),
    layer(nn.GlobalAvgPool2D, layout="NHWC"),
    *(layer(nn.Activation, kind) for kind in ["relu", "sigmoid", "tanh", "softrelu", "softsign"]),
    layer(nn.LeakyReLU, 0.3),
    layer(nn.PReLU),
    layer(nn.PReLU, in_channels=16),
    layer(nn.PReLU, in_channels=16, sample=(16,)),
    layer(nn.PReLU, in_channels=16, sample=(16, 16)),
    layer(nn.ELU, 0.7),
    layer(nn.SELU),
    layer(nn.GELU),
    layer(nn.Swish, 1.5),
    layer(nn.Dense, 3),
    layer(nn.Dense, 3, flatten=False, use_bias=False),
    layer(nn.Dropout, 0.5),
    layer(nn.Dropout, 0),
    layer(nn.Embedding, 3, 4),
    layer(nn.Flatten),
    layer(nn.BatchNorm),
    layer(nn.BatchNorm, sample=(16,)),
    layer(nn.BatchNorm, scale=False, center=False, epsilon=0.1),
    layer(nn.BatchNorm, axis=-1),
    layer(nn.BatchNorm, axis=2, scale=False),
    layer(nn.BatchNormReLU),
    layer(nn.LayerNorm),
    layer(nn.LayerNorm, axis=1, epsilon=0.1),
    case("HybridLambda", lambda: nn.HybridLambda(lambda F, x: x * 2)),
    case("Sequential", lambda: filled(nn.Sequential(), nn.Dense(3), nn.Dense(2))),
    case("HybridSequential", lambda: sequential(nn.Dense(3), nn.Dense(2))),
]
# Gluon itself cannot run these after npx.set_np().
IN_THE_LEGACY_MODE = [
    layer(nn.GroupNorm, 4),
    layer(nn.GroupNorm, 2, epsilon=0.1, sample=SEQUENCE),
    layer(nn.InstanceNorm, scale=True),
    layer(nn.InstanceNorm, axis=3),
    layer(nn.ReflectionPad2D, 2),
    case("SymbolBlock", symbol_block),
    layer(contrib.nn.SyncBatchNorm, num_devices=1),
    layer(contrib.nn.SyncBatchNorm, num_devices=1, scale=False, sample=(16,)),
    layer(contrib.nn.PixelShuffle2D, 2),
]
CELLS = {
    "RNNCell": lambda: rnn.RNNCell(5),
    "LSTMCell": lambda: rnn.LSTMCell(5),
    "GRUCell": lambda: rnn.GRUCell(5),
    "SequentialRNNCell": lambda: filled(rnn.SequentialRNNCell(), rnn.LSTMCell(5), rnn.GRUCell(3)),
    "HybridSequentialRNNCell": lambda: filled(rnn.HybridSequentialRNNCell(), rnn.GRUCell(5), rnn.RNNCell(3)),
    "DropoutCell": lambda: filled(rnn.SequentialRNNCell(), rnn.GRUCell(5), rnn.DropoutCell(0.5)),
    "ZoneoutCell": lambda: rnn.ZoneoutCell(rnn.LSTMCell(5), 0.3, 0.3),
    "ResidualCell": lambda: rnn.ResidualCell(rnn.GRUCell(6)),
    "BidirectionalCell": lambda: rnn.BidirectionalCell(rnn.LSTMCell(5), rnn.GRUCell(3)),
}
FUSED = [
    layer(rnn.RNN, 5, 2, sample=SEQUENCE),
    layer(rnn.RNN, 5, activation="tanh", bidirectional=True, sample=SEQUENCE),
    layer(rnn.LSTM, 5, 2, layout="NTC", bidirectional=True, dropout=0.5, sample=SEQUENCE),
    layer(rnn.GRU, 5, 2, sample=SEQUENCE),
]
BASE_CLASSES = {"Block", "HybridBlock", "RecurrentCell", "HybridRecurrentCell", "ModifierCell"}


@pytest.mark.parametrize(("make", "sample"), IN_BOTH_MODES + FUSED)
def test_layers_of_both_array_modes(make, sample, mode, path):
    assert_exports(make(), lambda batch: [normal(batch, *sample) * 2], path, example=2, sizes=(1, 5))


@pytest.mark.parametrize(("make", "sample"), IN_THE_LEGACY_MODE)
def test_layers_of_the_legacy_mode(make, sample, path):
    assert_exports(make(), lambda batch: [normal(batch, *sample) * 2], path, example=2, sizes=(1, 5))


@pytest.mark.parametrize("name", CELLS)
def test_unrolled_cells(name, path):
    assert_exports(Unrolled(CELLS[name]()), lambda batch: [normal(batch, 4, 6)], path)


@pytest.mark.parametrize("name", ["LSTMCell", "BidirectionalCell"])
def test_cells_unrolled_to_the_length_of_each_sequence(name, path):
    def inputs(batch):
        return [normal(batch, 4, 6), array(np.random.randint(1, 5, size=batch))]

    assert_exports(Unrolled(CELLS[name]()), inputs, path)


@pytest.mark.parametrize(
    ("make", "error", "message", "in_the_manual"),
    [
        (lambda: nn.Lambda("tanh"), TypeError, "can be hybridized", "`nn.Lambda`"),
        (
            lambda: rnn.LSTM(5, projection_size=3, input_size=4),
            ValueError,
            "projections",
            "`projection_size`",
        ),
    ],
)
def test_the_manual_names_the_layers_that_do_not_convert(make, error, message, in_the_manual, path):
    with pytest.raises(error, match=message):
        gc.export_onnx(ready(make()), path, normal(2, 3, 4))
    assert in_the_manual in (ROOT / "docs" / "onnx.md").read_text()


def test_no_layer_is_left_out():
    classes = {
        name for module in (nn, rnn) for name, value in vars(module).items() if isinstance(value, type)
    }
    tested = {entry.id.split("-")[0] for entry in IN_BOTH_MODES + IN_THE_LEGACY_MODE + FUSED}
    assert classes - tested - set(CELLS) - BASE_CLASSES == {"Lambda"}
