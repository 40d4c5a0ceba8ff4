"""An adapter's file, and what can be done with an adapter."""

import copy
import json
import os
import pickle
import warnings

import gluon_cdopt as gc
from gluon_cdopt import maps
from gluon_cdopt.manifolds import Oblique, Stiefel
from tests.maps.support import MAPS, adapt, freeze_all, over_maps
from tests.support import (
    assert_close,
    assert_same_weights,
    normal,
    numpy,
    ready,
    run_python,
    sequential,
    snapshot,
)
from tests.training.support import TWO_CONTEXTS

import mxnet as mx
import numpy as np
import pytest
import safetensors.numpy
from mxnet.gluon import nn


class Classifier(nn.HybridBlock):
    """Its body is the same in every instance, and its head is not. Its automatic names all differ."""

    def __init__(self, classes=3):
        super().__init__()
        self.body = sequential(nn.Dense(8, in_units=6), nn.BatchNorm(in_channels=8), nn.Dense(4, in_units=8))
        self.head = nn.Dense(classes)
        self.body.initialize()
        for seed, layer in enumerate([self.body[0], self.body[2]]):
            layer.weight.data()[:] = np.random.RandomState(seed).standard_normal(layer.weight.shape).tolist()

    def hybrid_forward(self, F, x):
        return self.head(self.body(x))


def trained(weight_map=None, hybrid=False):
    net = Classifier()
    ready(net.head)(normal(1, 4))
    net.hybridize(hybrid)
    adapter = gc.parametrize(net, "body.[02].weight", weight_map or maps.LowRank(2, alpha=16))
    adapter.update(net.head.collect_params())
    adapt(net, adapter, normal(8, 6) + 1)
    return net, adapter


@pytest.fixture
def path(tmp_path):
    return tmp_path / "task.safetensors"


def refused(net, call, cause):
    """Check that `call` raises, and leaves `net` as it was."""

    def state():
        params = net._collect_params_with_prefix()
        return str(net), {key: param._data and numpy(param).tolist() for key, param in params.items()}

    before = state()
    with pytest.raises(ValueError, match=cause):
        call()
    assert state() == before


@over_maps
@pytest.mark.parametrize("head", ["not initialized", "deferred"])
def test_load_adapter_gives_the_same_predictions_and_trains_on(kind, head, mode, hybrid, path):
    (net, adapter), other, x = trained(MAPS[kind][0](), hybrid), Classifier(), normal(5, 6)
    adapter.save(path)
    if head == "deferred":
        other.head.initialize()
    other.hybridize(hybrid)
    loaded = gc.load_adapter(other, path)
    assert_close(other(x), net(x), 1e-6)
    assert str(other.body) == str(net.body)
    adapt(net, adapter, x), adapt(other, loaded, x)
    assert_same_weights(snapshot(other), snapshot(net), 1e-5)


def test_the_file_is_safetensors_by_dotted_path_and_serves_another_process(tmp_path):
    net, adapter = trained()
    adapter.save(tmp_path / "task.params")
    maps_keys = {f"body.{layer}.weight_map.{factor}" for layer in "02" for factor in "uv"}
    others = {"head.weight", "head.bias", "body.1.running_mean", "body.1.running_var"}
    saved = safetensors.numpy.load_file(tmp_path / "task.params")
    assert_same_weights(saved, {key: snapshot(net)[key] for key in maps_keys | others})
    program = (
        "import gluon_cdopt as gc, mxnet as mx; from tests.maps.test_adapter import Classifier\n"
        f"net = Classifier(); gc.load_adapter(net, '{tmp_path}/task.params')\n"
        "print(net(mx.nd.ones((1, 6))).asnumpy().tolist())"
    )
    assert_close(json.loads(run_python("-c", program)), net(mx.nd.ones((1, 6))), 1e-6)


@pytest.mark.parametrize("reader", ["load", "load_adapter"])
def test_several_adapters_and_a_mapped_constrained_head_share_one_file(reader, path):
    def build():
        net = Classifier()
        net.head = nn.Dense(3)
        gc.constrain(net.head, "weight", Oblique)
        net.head.initialize()
        return net

    def add_maps(net):
        adapter = gc.parametrize(net, "body.0.weight", maps.LowRank(2))
        adapter.update(gc.parametrize(net.body, "0.weight", maps.WeightNorm()))
        gc.parametrize(net.head, "weight", maps.Scale(5))
        adapter.update(net.head.collect_params())
        return adapter

    net, other, x = build(), build(), normal(5, 6)
    adapter = add_maps(net)
    adapt(net, adapter, x)
    adapter.save(path)
    if reader == "load":
        add_maps(other).load(path)
    else:
        gc.load_adapter(other, path)
    assert_close(other(x), net(x), 1e-6)


def test_a_parameter_that_is_no_attribute_travels_without_its_automatic_name(path):
    class Gain(nn.Block):
        def __init__(self):
            super().__init__()
            self.gains = [self.params.get("gain", shape=(2, 2), init=mx.init.Normal(1))]

    net, other = (ready(Gain()) for _ in range(2))
    adapter = gc.parametrize(net, net.gains[0].name, maps.Scale(3))
    adapter.update(net.gains)
    adapter.save(path)
    gc.load_adapter(other, path)
    assert_close(gc.effective_weight(other.gains[0]), 3 * numpy(net.gains[0]))


def test_a_tied_weight_may_be_named_by_either_path(path):
    def build():
        first = nn.Dense(4, in_units=4, weight_initializer="ones")
        return ready(sequential(first, nn.Dense(4, in_units=4, params=first.params)))

    net, other, x = build(), build(), normal(2, 4)
    adapter = gc.parametrize(net, "1.weight", maps.LowRank(2))
    adapt(net, adapter, x)
    adapter.save(path)
    gc.parametrize(other, "0.weight", maps.LowRank(2)).load(path)
    assert_close(other(x), net(x))


def test_a_file_follows_the_dtype_and_the_contexts_of_the_base(path):
    (net, adapter), other, x = trained(), Classifier(), normal(5, 6)
    adapter.save(path)
    other.body.collect_params().reset_ctx(TWO_CONTEXTS)
    other.cast("float64")
    gc.load_adapter(other, path)
    for ctx in TWO_CONTEXTS:
        assert_close(other(x.astype("float64").as_in_context(ctx)), net(x))


@pytest.mark.parametrize(
    ("name", "weight_map", "cause"),
    [
        ("body.[02].weight", maps.LowRank(2), r"LowRank\(rank=2, alpha=16.*LowRank\(rank=2, alpha=2"),
        ("body.[02].weight", maps.LowRank(1, 16), "rank=2.*rank=1"),
        ("body.[02].weight", maps.LowRank(2, 16, Stiefel), "Euclidean.*Stiefel"),
        ("body.[02].weight", maps.Rotation(2), "LowRank.*Rotation"),
        ("body.0.weight", maps.LowRank(2, 16), "only the file has the map body.2.weight_map"),
        (
            ["body.[02].weight", "body.0.bias"],
            maps.LowRank(2, 16),
            "only this adapter has the map body.0.bias",
        ),
    ],
)
def test_other_maps_or_settings_than_the_files_are_refused(name, weight_map, cause, path):
    trained()[1].save(path)
    net = Classifier()
    adapter = gc.parametrize(net, name, weight_map)
    adapter.update(net.head.collect_params())
    refused(net, lambda: adapter.load(path), f"task.safetensors does not fit.*{cause}")


@pytest.mark.parametrize(
    ("classes", "added", "ctx", "cause"),
    [
        (3, "nothing", None, "only the file has head.*update"),
        (3, "(head|body.0.bias)", None, "only this adapter has body.0.bias"),
        (5, "head", None, r"head.bias has shape \(3,\)"),
        (3, "head", mx.cpu(1), r"onto cpu\(1\)"),
    ],
)
def test_other_added_parameters_than_the_files_are_refused(classes, added, ctx, cause, path):
    trained()[1].save(path)
    net = Classifier(classes)
    adapter = gc.parametrize(net, "body.[02].weight", maps.LowRank(2, alpha=16))
    adapter.update(net.head.collect_params() if "head" in added else [])
    adapter.update(net.body[0].bias if "bias" in added else [])
    refused(net, lambda: adapter.load(path, ctx), cause)


def replace_layer(index, layer):
    def change(net):
        net.body._children[str(index)] = ready(layer)

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda net: gc.parametrize(net, "body.2.weight", maps.Scale()), "already has a map"),
        (lambda net: net._children.pop("head"), "head must be in place"),
        (lambda net: setattr(net, "head", nn.Dense(5)), "head.bias has shape"),
        (lambda net: setattr(net, "norm", nn.BatchNorm()), "only the network has norm.running_mean"),
        (replace_layer(2, nn.Dense(5, in_units=8)), r"body.2.weight_map.u has shape \(4, 2\)"),
        (replace_layer(2, nn.Dense(4)), "load the base before"),
        (replace_layer(2, nn.Flatten()), "a map on body.2.weight"),
        (replace_layer(2, nn.Dense(4, in_units=8, dtype="float16")), "float32"),
    ],
)
def test_load_adapter_refuses_another_network_and_leaves_it(change, cause, path):
    trained()[1].save(path)
    net = freeze_all(Classifier())
    change(net)
    refused(net, lambda: gc.load_adapter(net, path), cause)


def test_an_adapter_that_lay_on_another_is_not_loaded_alone(path):
    (net, _), other = trained(), Classifier()
    gc.parametrize(net, "body.0.weight", maps.Scale(2)).save(path)
    refused(other, lambda: gc.load_adapter(other, path), "on top of another")


class LowRank(maps.LowRank):
    """A user's class that has the name of ours."""


class Ball(Oblique):
    pass


@pytest.mark.parametrize("weight_map", [LowRank(2), nn.Dropout(0.1), maps.LowRank(2, manifold_class=Ball)])
def test_a_users_class_is_never_built_from_a_file_but_loads(weight_map, path):
    (net, adapter), other, x = trained(weight_map), Classifier(), normal(5, 6)
    adapter.save(path)
    refused(other, lambda: gc.load_adapter(other, path), "Call parametrize.*load")
    own = gc.parametrize(other, "body.[02].weight", weight_map)
    own.update(other.head.collect_params())
    own.load(path)
    assert_close(other(x), net(x))


def rewritten(change):
    def damage(path):
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            ((key, text),) = file.metadata().items()
        description = json.loads(text)
        change(arrays, description)
        safetensors.numpy.save_file(arrays, path, {key: json.dumps(description)})

    return damage


DAMAGE = {
    "empty": lambda path: path.write_bytes(b""),
    "cut in the header": lambda path: path.write_bytes(path.read_bytes()[:100]),
    "cut in the values": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "a pickle": lambda path: path.write_bytes(pickle.dumps({"a": 1})),
    "other tensors": lambda path: safetensors.numpy.save_file({"a": np.ones(2)}, path),
    "a checkpoint": lambda path: trained()[0].save_parameters(str(path)),
    "a list of arrays": lambda path: mx.nd.save(str(path), [mx.nd.ones(2)]),
    "NaN": rewritten(lambda arrays, _: arrays["head.bias"].fill(np.nan)),
    "too large": rewritten(lambda arrays, _: arrays.update({"head.bias": np.full(3, 1e300)})),
    "a factor missing": rewritten(lambda arrays, _: arrays.pop("body.2.weight_map.v")),
    "a later format": rewritten(lambda _, description: description.update(version=2)),
    "no list of maps": rewritten(lambda _, description: description.update(maps=3)),
    "a field missing": rewritten(lambda _, description: description["maps"][1].pop("place")),
    "a setting missing": rewritten(lambda _, description: description["maps"][1]["settings"].pop("alpha")),
    "a bad setting": rewritten(lambda _, description: description["maps"][1]["settings"].update(rank=-1)),
    "a module": rewritten(lambda _, description: description["maps"][1].update(class_name="this.s")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_foreign_file_is_refused_by_name(damage, path):
    (net, adapter), fresh = trained(), Classifier()
    adapter.save(path)
    DAMAGE[damage](path)
    adapt(net, adapter, normal(8, 6))
    refused(net, lambda: adapter.load(path), "task.safetensors")
    refused(fresh, lambda: gc.load_adapter(fresh, path), "task.safetensors")


@pytest.mark.parametrize("key", ["body.0.weight_map.u", "head.bias", "body.1.running_var"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_diverged_adapter_is_never_saved(key, value, path):
    net, adapter = trained()
    adapter.save(path)
    good = path.read_bytes()
    net._collect_params_with_prefix()[key].data()[0] = value
    for save in lambda: adapter.save(path), lambda: adapter.save_peft(path.parent / "peft"):
        with pytest.raises(gc.InfeasibleWeightError, match="NaN or infinity"):
            save()
    assert path.read_bytes() == good and os.listdir(path.parent) == [path.name]


def test_a_full_disk_leaves_the_last_file_and_a_save_keeps_its_mode(path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    net, adapter = trained()
    adapter.save(path)
    path.chmod(0o600)
    good = path.read_bytes()
    adapt(net, adapter, normal(8, 6))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", fail)
        adapter.save(path)
    assert path.read_bytes() == good
    adapter.save(path)
    assert path.read_bytes() != good and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("merge", [False, True])
def test_a_removed_adapter_still_saves_and_refuses_the_rest(merge, path):
    (net, adapter), other, x = trained(), Classifier(), normal(5, 6)
    expected = numpy(net(x))
    gc.unparametrize(net, "body.0.weight", merge)
    adapter.save(path)
    gc.load_adapter(other, path)
    assert_close(other(x), expected)
    for call in (
        lambda: adapter.load(path),
        lambda: adapter.save_peft(path.parent),
        adapter.disabled().__enter__,
    ):
        refused(net, call, "unparametrize has removed")


def test_an_added_bias_trains_beside_its_frozen_weight(hybrid):
    net = freeze_all(ready(sequential(nn.Dense(4, in_units=6), nn.Dense(2, in_units=4)), hybrid))
    net[1].bias.grad_req = "write"
    adapter = gc.parametrize(net, "0.weight", maps.LowRank(2))
    adapter.update(net[1].bias)
    adapt(net, adapter, normal(8, 6))
    assert numpy(net[1].bias).min() > 0.1


def test_update_takes_only_parameters_of_the_network():
    (net, adapter), (_, foreign) = trained(), trained()
    keys = list(adapter)
    for other in foreign, [net.body[0].bias, nn.Dense(2).weight]:
        with pytest.raises(ValueError, match="not in the Classifier.*whole network"):
            adapter.update(other)
    for other in net.head, "head", {"a": 1}:
        with pytest.raises(TypeError, match="collect_params"):
            adapter.update(other)
    assert list(adapter) == keys


@over_maps
def test_disabled_reads_the_base_and_keeps_the_head_and_the_statistics(kind, mode, hybrid):
    (net, adapter), plain, x = trained(MAPS[kind][0](), hybrid), Classifier(), normal(5, 6)
    for key, param in plain._collect_params_with_prefix().items():
        param._load_init(net._collect_params_with_prefix()[key].data(), None)
    adapted = numpy(net(x))
    assert np.abs(adapted - numpy(plain(x))).max() > 1e-2
    with warnings.catch_warnings(), pytest.raises(KeyError), adapter.disabled():
        warnings.simplefilter("error", UserWarning)
        with adapter.disabled():
            assert_close(net(x), plain(x))
        assert_close(net(x), plain(x))
        assert_close(gc.freeze(net)(x), plain(x))
        assert_close(gc.effective_weight(net.body[0].weight), plain.body[0].weight)
        raise KeyError
    assert_close(net(x), adapted, 0)


def test_disabled_leaves_other_adapters_and_does_not_reach_a_pickle():
    layer, x = ready(nn.Dense(3, in_units=4, use_bias=False)), normal(2, 4)
    base = numpy(layer(x))
    first = gc.parametrize(layer, "weight", maps.Scale(2))
    gc.parametrize(layer, "weight", maps.Scale(3))
    with first.disabled():
        assert_close(layer(x), 3 * base)
        copied, pickled = copy.deepcopy(layer), pickle.dumps(layer)
    assert_close(copied(x), 3 * base)
    assert_close(pickle.loads(pickled)(x), 6 * base)


def test_a_reference_pass_between_the_forward_and_the_backward_pass_changes_no_gradient(hybrid):
    (net, adapter), x, gradients = trained(hybrid=hybrid), normal(5, 6), []
    for has_reference in False, True:
        with mx.autograd.record():
            loss = net(x) ** 2
        if has_reference:
            with adapter.disabled():
                net(x)
        loss.backward()
        gradients.append({name: numpy(param.grad()) for name, param in adapter.items()})
    assert_same_weights(*gradients, 1e-6)


def test_a_pickled_network_and_its_adapter_stay_together(path):
    (net, adapter), x = trained(), normal(5, 6)
    adapter.save(path)
    for twin, twins_adapter in pickle.loads(pickle.dumps((net, adapter))), copy.deepcopy((net, adapter)):
        adapt(twin, twins_adapter, x)
        twins_adapter.load(path)
        assert_close(twin(x), net(x), 0)
