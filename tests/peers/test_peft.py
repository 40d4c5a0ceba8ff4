"""LoRA adapters give the same outputs in PEFT and here, whichever saved them. Run by `make peers`."""

import copy
import dataclasses

import gluon_cdopt as gc
from gluon_cdopt import maps
from gluon_cdopt.manifolds import Oblique, Stiefel
from gluon_cdopt.maps import peft_reading
from tests.maps.support import adapt, freeze_all
from tests.support import array, assert_close, numpy

import numpy as np
import peft
import pytest
import torch
from mxnet.gluon import nn
from transformers.pytorch_utils import Conv1D as TransposedLinear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.RandomState(0).randint(20, size=(6, 12))
NAMES = {
    "table": "embed",
    "line": "trunk.line",
    "image": "trunk.image",
    "norm": "trunk.norm",
    "volume": "trunk.volume",
    "first": "block.0.proj",
    "second": "block.1.proj",
    "layer_norm": "block.1.norm",
    "head": "classifier",
}
ALL = ["embed", "line", "image", "volume", "proj"]


class Theirs(torch.nn.Module):
    def __init__(self, linear=torch.nn.Linear, groups=1):
        super().__init__()
        torch.manual_seed(0)
        self.embed = torch.nn.Embedding(20, 8)
        self.trunk = torch.nn.Module()
        self.trunk.line = torch.nn.Conv1d(8, 6, 3, padding=2, dilation=2)
        self.trunk.image = torch.nn.Conv2d(6, 4, (3, 2), stride=(2, 1), padding=(1, 0), groups=groups)
        self.trunk.norm = torch.nn.BatchNorm2d(4)
        self.trunk.volume = torch.nn.Conv3d(4, 5, (1, 2, 2))
        self.block = torch.nn.ModuleList([torch.nn.Module(), torch.nn.Module()])
        self.block[0].proj, self.block[1].proj = linear(10, 7), linear(7, 7)
        self.block[1].norm = torch.nn.LayerNorm(7)
        self.classifier = linear(7, 3)
        self.eval()

    def forward(self, tokens):
        x = self.trunk.line(self.embed(tokens).transpose(1, 2)).tanh().reshape(-1, 6, 3, 4)
        x = self.trunk.volume(self.trunk.norm(self.trunk.image(x)).unsqueeze(2)).flatten(1)
        x = self.block[1].proj(self.block[0].proj(x).tanh())
        return self.classifier(self.block[1].norm(x))


class Ours(nn.HybridBlock):
    """The same network under other names, with the weights of `theirs`."""

    def __init__(self, theirs):
        super().__init__()
        self.table = nn.Embedding(20, 8)
        self.line = nn.Conv1D(6, 3, padding=2, dilation=2)
        self.image = nn.Conv2D(4, (3, 2), (2, 1), (1, 0), groups=theirs.trunk.image.groups)
        self.norm = nn.BatchNorm()
        self.volume = nn.Conv3D(5, (1, 2, 2))
        self.first, self.second, self.layer_norm, self.head = (
            nn.Dense(7),
            nn.Dense(7),
            nn.LayerNorm(),
            nn.Dense(3),
        )
        self.initialize()
        self(array(TOKENS))
        for key, param in self._collect_params_with_prefix().items():
            path, attribute = key.split(".")
            module = theirs.get_submodule(NAMES[path])
            values = (
                getattr(module, {"gamma": "weight", "beta": "bias"}.get(attribute, attribute))
                .detach()
                .numpy()
            )
            param.set_data(array(values.T if isinstance(module, TransposedLinear) else values))

    def hybrid_forward(self, F, tokens):
        x = self.line(self.table(tokens).swapaxes(1, 2)).tanh().reshape((-1, 6, 3, 4))
        x = self.volume(self.norm(self.image(x)).expand_dims(2))
        return self.head(self.layer_norm(self.second(self.first(x).tanh())))


def their_output(model):
    return model.eval()(torch.tensor(TOKENS)).detach().numpy()


def saved_by_peft(base, folder, dtype=torch.float32, **settings):
    """The output of an adapter in which every trainable value has moved."""
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 5, "target_modules": ALL, **settings})
    model = peft.get_peft_model(copy.deepcopy(base), config)
    if "norm" in settings.get("modules_to_save", ()):
        model.train()(torch.tensor(TOKENS))
    trained = [param for param in model.parameters() if param.requires_grad]
    for param in trained:
        param.data = (param.data + 0.2 * torch.randn_like(param)).to(dtype).float()
    output = their_output(model)
    model.to(dtype).save_pretrained(folder)
    assert np.abs(output - their_output(base)).max() > 0.01
    return output


def loaded_by_peft(base, folder):
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), folder)
    outcome = peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder))
    assert not outcome.unexpected_keys and not [key for key in outcome.missing_keys if "lora_" in key]
    return their_output(model)


HONOURED = {
    "plain": {},
    "use_rslora": {"use_rslora": True, "r": 3},
    "patterns": {
        "rank_pattern": {r"1\.proj": 1, "proj": 3, "^trunk.line": 5},
        "alpha_pattern": {"^trunk.image": 0.5, "embed": 9},
        "use_rslora": True,
    },
    "use_dora": {"use_dora": True, "target_modules": ALL[1:]},
    "bias all": {"bias": "all"},
    "bias lora_only": {"bias": "lora_only"},
    "modules_to_save": {"modules_to_save": ["classifier", "norm"]},
    "bias all, and modules_to_save": {"bias": "all", "modules_to_save": ["classifier", "norm"]},
    "a container to save": {"modules_to_save": ["trunk"], "target_modules": ["proj"]},
    "an embedding to save": {"modules_to_save": ["embed"], "target_modules": ["proj"]},
    "a regular expression": {"target_modules": r"trunk\.(line|image)", "exclude_modules": ["line"]},
    "lora_dropout": {"lora_dropout": 0.3},
    **{
        f"init {init}": {"init_lora_weights": init, "target_modules": ["proj"]}
        for init in (False, "gaussian", "eva", "orthogonal", "nora", "mica")
    },
}


@pytest.mark.parametrize("case", HONOURED)
def test_their_folder_gives_their_outputs_here_and_goes_back(case, hybrid, tmp_path):
    base = Theirs()
    net, expected = Ours(base), saved_by_peft(base, tmp_path / "theirs", **HONOURED[case])
    net.hybridize(hybrid)
    adapter = gc.load_adapter(net, tmp_path / "theirs", NAMES.get)
    assert_close(net(array(TOKENS)), expected)
    adapter.save_peft(tmp_path / "ours", NAMES.get)
    assert_close(loaded_by_peft(base, tmp_path / "ours"), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_folder_in_half_precision(dtype, tmp_path):
    base = Theirs()
    net, expected = Ours(base), saved_by_peft(base, tmp_path, dtype)
    gc.load_adapter(net, tmp_path, NAMES.get)
    assert_close(net(array(TOKENS)), expected)


def test_fan_in_fan_out(tmp_path):
    base = Theirs(linear=lambda inputs, outputs: TransposedLinear(outputs, inputs))
    settings = {"fan_in_fan_out": True, "target_modules": ["proj"], "modules_to_save": ["classifier"]}
    net, expected = Ours(base), saved_by_peft(base, tmp_path, **settings)
    gc.load_adapter(net, tmp_path, NAMES.get)
    assert_close(net(array(TOKENS)), expected)
    saved_by_peft(base, tmp_path, fan_in_fan_out=True, target_modules=["0.proj"], modules_to_save=["1.proj"])
    with pytest.raises(ValueError, match="fan_in_fan_out"):
        gc.load_adapter(Ours(base), tmp_path, NAMES.get)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lora_bias": True}, "lora_bias"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"init_lora_weights": "olora"}, "init_lora_weights='olora'"),
        ({"trainable_token_indices": {"embed": [1, 2]}}, "trainable_token_indices"),
        ({"target_parameters": ["classifier.weight"]}, "target_parameters"),
        ({"use_dora": True, "target_modules": ["embed"]}, "use_dora"),
        ({"target_modules": ["image"]}, "groups"),
    ],
)
def test_what_we_cannot_follow_is_refused_by_name(settings, cause, tmp_path):
    base = Theirs(groups=2)
    net = Ours(base)
    saved_by_peft(base, tmp_path, **{"target_modules": ["proj"], **settings})
    with pytest.raises(ValueError, match=cause):
        gc.load_adapter(net, tmp_path, NAMES.get)
    assert_close(net(array(TOKENS)), their_output(base))


def test_another_method_and_a_pickle_are_refused(tmp_path):
    base = Theirs()
    config = peft.IA3Config(target_modules=["proj"], feedforward_modules=[])
    peft.get_peft_model(Theirs(), config).save_pretrained(tmp_path / "ia3")
    model = peft.get_peft_model(Theirs(), peft.LoraConfig(target_modules=["proj"]))
    model.save_pretrained(tmp_path / "pickle", safe_serialization=False)
    for folder, cause in ("ia3", "peft_type='IA3'"), ("pickle", "is a pickle"):
        with pytest.raises(ValueError, match=cause):
            gc.load_adapter(Ours(base), tmp_path / folder, NAMES.get)


def test_each_setting_that_we_pass_is_one_of_pefts():
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} >= peft_reading.KNOWN_SETTINGS


def every_kind_of_layer(net):
    return gc.parametrize(
        net, ["table.weight", "line.weight", "image.weight", "volume.weight"], maps.LowRank(2, 5)
    )


def mixed_settings(net):
    adapter = gc.parametrize(net, "first.weight", maps.LowRank(3))
    adapter.update(gc.parametrize(net.second, "weight", maps.LowRank(2, 0.7, Stiefel)))
    return adapter


def dora(net):
    adapter = gc.parametrize(net, ["image.weight", "first.weight"], maps.LowRank(2))
    adapter.update(gc.parametrize(net, ["image.weight", "first.weight"], maps.WeightNorm()))
    return adapter


def with_added_parameters(net):
    gc.constrain(net.head, "weight", Oblique)
    adapter = every_kind_of_layer(net)
    adapter.update([net.head.weight, net.line.bias, net.table.weight, net.layer_norm.gamma])
    adapter.setattr("grad_req", "write")
    return adapter


def with_moving_statistics(net):
    net.norm.gamma.grad_req = "write"
    return every_kind_of_layer(net)


@pytest.mark.parametrize(
    ("add_maps", "modules_to_save"),
    [
        (every_kind_of_layer, None),
        (mixed_settings, None),
        (dora, None),
        (with_added_parameters, ["block.1.norm", "classifier"]),
        (with_moving_statistics, ["trunk.norm"]),
    ],
)
def test_our_folder_gives_our_outputs_there_and_comes_back(add_maps, modules_to_save, tmp_path):
    base, tokens = Theirs(), array(TOKENS)
    net, other = freeze_all(Ours(base)), Ours(base)
    adapter = add_maps(net)
    adapt(net, adapter, tokens)
    assert np.abs(numpy(net(tokens)) - their_output(base)).max() > 0.01
    adapter.save_peft(tmp_path, NAMES.get)
    assert peft.PeftConfig.from_pretrained(tmp_path).modules_to_save == modules_to_save
    assert_close(loaded_by_peft(base, tmp_path), net(tokens))
    gc.load_adapter(other, tmp_path, NAMES.get)
    assert_close(other(tokens), net(tokens))
