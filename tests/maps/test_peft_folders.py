"""Folders in PEFT's format, as far as they can be tested without PEFT. tests/peers has the real library."""

import json

import gluon_cdopt as gc
from gluon_cdopt import maps
from tests.maps.support import adapt, freeze_all
from tests.support import assert_close, normal, numpy, ready, sequential

import mxnet as mx
import numpy as np
import pytest
import safetensors.numpy
from mxnet.gluon import nn, rnn

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
NAMES = {"0": "encoder.query", "1": "encoder.norm", "2": "classifier"}


def network():
    mx.random.seed(0)
    return ready(sequential(nn.Dense(4, in_units=6), nn.BatchNorm(in_channels=4), nn.Dense(2, in_units=4)))


def saved(folder, is_frozen=True):
    net = freeze_all(network()) if is_frozen else network()
    adapter = gc.parametrize(net, "0.weight", maps.LowRank(2, alpha=6))
    adapt(net, adapter, normal(8, 6) + 1)
    adapter.save_peft(folder, NAMES.get)
    return net


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_folder_has_the_factors_and_only_statistics_that_moved(is_frozen, mode, tmp_path):
    net, other, x = saved(tmp_path / "new" / "folder", is_frozen), network(), normal(5, 6)
    config = json.loads((tmp_path / "new/folder" / CONFIG).read_text())
    arrays = safetensors.numpy.load_file(tmp_path / "new/folder" / WEIGHTS)
    down, up = (arrays.pop(f"base_model.model.encoder.query.lora_{side}.weight") for side in "AB")
    update = config["lora_alpha"] / config["r"] * up @ down
    assert_close(gc.effective_weight(net[0].weight), numpy(net[0].weight) + update)
    assert config["modules_to_save"] == (None if is_frozen else ["encoder.norm"])
    assert len(arrays) == (0 if is_frozen else 5)
    gc.load_adapter(other, tmp_path / "new/folder", NAMES.get)
    assert_close(other(x), net(x))


def configured(**settings):
    def change(folder):
        config = json.loads((folder / CONFIG).read_text())
        (folder / CONFIG).write_text(json.dumps({**config, **settings}))

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-3])


def with_arrays(**changes):
    def change(folder):
        arrays = safetensors.numpy.load_file(folder / WEIGHTS)
        arrays.update({f"base_model.model.{key}": values for key, values in changes.items()})
        kept = {key: values for key, values in arrays.items() if values is not None}
        safetensors.numpy.save_file(kept, folder / WEIGHTS)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (cut(CONFIG), f"{CONFIG} is cut short"),
        (cut(WEIGHTS), f"{WEIGHTS} is cut short"),
        (lambda folder: (folder / CONFIG).unlink(), f"no {CONFIG}"),
        (lambda folder: (folder / CONFIG).write_text("[]"), "peft_type=None"),
        (configured(a_later_setting=True), "a_later_setting"),
        (configured(r=3), r"weight_map.u has shape \(4, 2\)"),
        (configured(lora_alpha="big"), "alpha must be"),
        (configured(rank_pattern={"(": 1}), "encoder.query"),
        (configured(use_dora=True), "lacks its lora_magnitude_vector"),
        (with_arrays(**{"encoder.query.lora_B.weight": None}), "lacks its lora_B.weight"),
        (with_arrays(**{"encoder.query.lora_B.bias": np.ones(4)}), "lora_B.bias"),
        (with_arrays(**{"pooler.weight": np.ones(4)}), "'pooler'.*rename"),
        (with_arrays(**{"classifier.bias": np.ones(4)}), "2.bias has shape"),
    ],
)
def test_a_folder_that_does_not_fit_is_named_and_changes_nothing(change, cause, tmp_path):
    net = network()
    saved(tmp_path)
    change(tmp_path)
    with pytest.raises(ValueError, match=cause) as caught:
        gc.load_adapter(net, tmp_path, NAMES.get)
    assert str(tmp_path) in str(caught.value) and str(net) == str(network())


@pytest.mark.parametrize(
    ("rename", "error", "cause"),
    [
        (NAMES, TypeError, "a dict's get"),
        ({"0": "encoder.query"}.__getitem__, ValueError, "no name for the layer '1'"),
        (lambda path: 3, TypeError, "gave 3"),
        (lambda path: "same", ValueError, "both 0 and 1"),
        (lambda path: None, ValueError, "Pass a rename"),
    ],
)
def test_a_bad_rename_is_refused_in_both_directions(rename, error, cause, tmp_path):
    saved(tmp_path)
    with pytest.raises(error, match=cause):
        gc.load_adapter(network(), tmp_path, rename)
    with pytest.raises(error, match=cause):
        gc.parametrize(network(), "0.weight", maps.LowRank(2)).save_peft(tmp_path, rename)


def test_each_reader_says_when_it_is_given_the_other_kind_of_path(tmp_path):
    saved(tmp_path)
    adapter = gc.parametrize(network(), "0.weight", maps.LowRank(2))
    adapter.save(tmp_path / "task")
    with pytest.raises(ValueError, match="call load_adapter"):
        adapter.load(tmp_path)
    with pytest.raises(ValueError, match="give load_adapter the folder"):
        gc.load_adapter(network(), tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match="rename is for a folder"):
        gc.load_adapter(network(), tmp_path / "task", NAMES.get)


def dense():
    return nn.Dense(4, in_units=4)


def tied():
    first = dense()
    return [first, nn.Dense(4, in_units=4, params=first.params)]


LORA, NORM = maps.LowRank(2), maps.WeightNorm()


@pytest.mark.parametrize(
    ("layers", "mapped", "added", "cause"),
    [
        (lambda: [dense()], [("0.weight", maps.Rotation(2))], "$^", r"Rotation\(2\)"),
        (lambda: [dense()], [("0.weight", LORA), ("0.weight", LORA)], "$^", "one LowRank"),
        (lambda: [dense()], [("0.bias", LORA)], "$^", "bias has a map"),
        (lambda: [dense()], [("0.weight", LORA)], ".*weight$", "trained whole"),
        (lambda: [dense()], [], ".*", "at least one LowRank"),
        (lambda: [dense(), dense()], [("*.weight", LORA), ("0.weight", NORM)], "$^", "use_dora"),
        (lambda: [nn.Embedding(5, 4)], [("0.weight", LORA), ("0.weight", NORM)], "$^", "DoRA"),
        (lambda: [nn.Conv1D(4, 1, groups=2, in_channels=4)], [("0.weight", LORA)], "$^", "groups"),
        (lambda: [nn.Conv1DTranspose(4, 1, in_channels=4)], [("0.weight", LORA)], "$^", "Conv1DTranspose"),
        (lambda: [dense(), rnn.GRUCell(2, input_size=4)], [("0.weight", LORA)], "gru", "GRUCell"),
        (tied, [("0.weight", LORA)], "$^", "shared"),
        (lambda: [nn.PReLU(), dense()], [("1.weight", LORA)], "prelu", "PReLU"),
        (
            lambda: [nn.LayerNorm(in_channels=4), sequential(dense())],
            [("1.0.weight", LORA)],
            "layernorm",
            "'1.0'",
        ),
    ],
)
def test_what_peft_cannot_express_is_refused_and_nothing_is_written(layers, mapped, added, cause, tmp_path):
    net = ready(sequential(*layers()))
    adapter = maps.Adapter(net)
    for name, weight_map in mapped:
        adapter.update(gc.parametrize(net, name, weight_map))
    adapter.update(net.collect_params(added))
    with pytest.raises(ValueError, match=cause):
        adapter.save_peft(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_statistics_that_moved_are_still_saved_after_a_reload_onto_the_same_network(is_frozen, tmp_path):
    net, other, x = network(), network(), normal(8, 6) + 1
    adapter = gc.parametrize(net, "0.weight", maps.LowRank(2))
    adapt(net, adapter, x)
    adapter.save(tmp_path / "task")
    gc.unparametrize(net, "0.weight", merge=False)
    gc.load_adapter(freeze_all(net) if is_frozen else net, tmp_path / "task").save_peft(tmp_path / "folder")
    gc.load_adapter(other, tmp_path / "folder")
    assert_close(other(x), net(x))
