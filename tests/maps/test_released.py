"""Every file that release 0.3.0 saved of a mapped network opens whole."""

import pickle

import gluon_cdopt as gc
from gluon_cdopt import maps
from tests import adapted
from tests.maps.support import adapt
from tests.support import ROOT, array, assert_close, normal, numpy, run_python

import mxnet as mx
import numpy as np
import pytest

FOLDER = ROOT / "tests/released/0.3.0/adapted"


def assert_released_output(net):
    assert_close(net(array(adapted.IMAGES)), np.load(FOLDER / "output.npy"))


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


def loaded_base():
    net = adapted.base()
    net.load_parameters(str(FOLDER / "base.params"))
    return net


def test_each_file_has_a_test_here():
    pickles = {"mapped.pickle", "with-adapters.pickle", "deferred.pickle"}
    adapters = {f"{name}.adapter" for name in adapted.adapt(adapted.base())}
    assert {file.name for file in FOLDER.iterdir()} == {
        "base.params",
        "mapped.params",
        "output.npy",
    } | pickles | adapters


def test_the_adapters_files_give_the_same_outputs(mode, hybrid):
    with mx.util.np_array(False), mx.util.np_shape(False):
        arrays = mx.nd.load(str(FOLDER / "base.params"))
    net = adapted.base()
    for key, param in net._collect_params_with_prefix().items():
        param.set_data(array(numpy(arrays[key])))
    net.hybridize(hybrid)
    for name, adapter in adapted.adapt(net).items():
        adapter.load(FOLDER / f"{name}.adapter")
    assert_released_output(net)


def test_a_file_that_was_written_after_set_np_loads_without_it(tmp_path):
    arrays = mx.nd.load(str(FOLDER / "scale.adapter"))
    with mx.util.np_shape(True):
        mx.nd.save(str(tmp_path / "scale"), arrays)
    adapter = adapted.adapt(loaded_base())["scale"]
    adapter.load(tmp_path / "scale")
    assert_close(*adapter.values(), *arrays.values(), 0)


def test_load_adapter_says_how_to_read_such_a_file_and_a_cut_one_is_named(tmp_path):
    with pytest.raises(ValueError, match="0.3.0.*Call parametrize.*load"):
        gc.load_adapter(loaded_base(), FOLDER / "low-rank.adapter")
    adapter, content = adapted.adapt(loaded_base())["low-rank"], (FOLDER / "low-rank.adapter").read_bytes()
    for length in 20, 40, 100, len(content) - 1:
        (tmp_path / "cut").write_bytes(content[:length])
        with pytest.raises(ValueError, match="cut is cut short"):
            adapter.load(tmp_path / "cut")


def test_the_checkpoint_gives_the_same_outputs():
    net = adapted.base()
    adapted.adapt(net)
    net.load_parameters(str(FOLDER / "mapped.params"))
    assert_released_output(net)


@pytest.mark.parametrize("end", ["unfrozen", "removed", "freeze"])
def test_the_pickled_network_trains_on_with_its_statistics_held_until_the_hold_ends(end, hybrid):
    net, x = pickle.loads(pickle.dumps(unpickled("mapped.pickle"))), array(adapted.IMAGES)
    net.hybridize(hybrid)
    assert_released_output(net)
    assert_released_output(gc.freeze(net))
    means, loss = numpy(net[1].running_mean), np.linalg.norm(numpy(net(x)) - 1)
    adapt(net, net.collect_params(), x)
    assert np.linalg.norm(numpy(net(x)) - 1) < loss
    assert_close(net[1].running_mean, means, 0)
    if end == "unfrozen":
        net[1].gamma.grad_req = "write"
    elif end == "removed":
        gc.unparametrize(net, "*.weight")
    else:
        net = gc.freeze(net)
    net[0].bias.grad_req = "write"  # The statistics move in the backward pass, which must reach them.
    adapt(net, net.collect_params(), x)
    assert np.abs(numpy(net[1].running_mean) - means).max() > 1e-4


def test_the_pickle_opens_in_a_process_that_has_imported_nothing():
    program = f"import pickle; print(pickle.load(open('{FOLDER}/with-adapters.pickle', 'rb'))[0])"
    text = run_python("-c", program)
    assert "LowRank(2, alpha=6)" in text and "use_global_stats=True" in text


def test_the_pickled_adapters_train_load_and_save(tmp_path):
    (net, adapters), other = unpickled("with-adapters.pickle"), loaded_base()
    for adapter in adapters.values():
        adapt(net, adapter, array(adapted.IMAGES))
    for name, others_adapter in adapted.adapt(other).items():
        adapters[name].load(FOLDER / f"{name}.adapter")
        adapters[name].save(tmp_path / name)
        others_adapter.load(tmp_path / name)
    assert_released_output(net)
    assert_released_output(other)


def test_the_pickled_adapters_join_a_new_one_that_load_adapter_reads(tmp_path):
    (net, adapters), other = unpickled("with-adapters.pickle"), loaded_base()
    with pytest.raises(ValueError, match=r"maps.Adapter\(net\)"):
        adapters["scale"].disabled()
    whole = maps.Adapter(net)
    for adapter in adapters.values():
        whole.update(adapter)
    whole.save(tmp_path / "task")
    gc.load_adapter(other, tmp_path / "task")
    assert_released_output(other)


def test_the_pickle_of_a_map_that_waits_for_its_shape(hybrid):
    layer, x = unpickled("deferred.pickle"), normal(4, 5)
    layer.initialize()
    layer.hybridize(hybrid)
    assert_close(layer(x), numpy(x) @ numpy(layer.weight).T)
    adapt(layer, layer.collect_params(".*map"), x)
    assert np.abs(numpy(gc.effective_weight(layer.weight)) - numpy(layer.weight)).max() > 1e-2
