"""The encoder of notebook 9 beside `transformers` and PEFT, with random weights. Run by `make peers`."""

import copy

import gluon_cdopt as gc
from tutorials import minilm

import mxnet as mx
import numpy as np
import peft
import pytest
import torch
import transformers

WIDTH = 32
MODES = {"eager": {"active": False}, "hybridized": {}, "static": {"static_alloc": True, "static_shape": True}}
LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["query", "value"]}

in_every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@pytest.fixture
def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=4, intermediate_size=64
    )
    model = transformers.BertModel(config, add_pooling_layer=False).eval()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return model


@pytest.fixture
def tokens():
    drawn = np.random.randint(1, 50, size=(4, 12))
    drawn[::2, 7:] = minilm.PADDING
    return drawn


def in_gluon(bert):
    arrays = {name: tensor.numpy() for name, tensor in bert.state_dict().items()}
    return minilm.from_checkpoint(bert.config.to_dict(), arrays)


def their_vectors(model, tokens):
    is_word = torch.tensor(tokens != minilm.PADDING)
    states = model(input_ids=torch.tensor(tokens), attention_mask=is_word).last_hidden_state
    return torch.stack([rows[chosen].mean(dim=0) for rows, chosen in zip(states, is_word)])


@in_every_mode
def test_the_encoder_computes_what_bert_does(bert, tokens, mode):
    encoder = in_gluon(bert)
    encoder.hybridize(**mode)
    expected = their_vectors(bert, tokens).detach().numpy()
    np.testing.assert_allclose(encoder(mx.nd.array(tokens)).asnumpy(), expected, atol=1e-5)


@in_every_mode
def test_an_adapter_from_peft_trains_here_as_there_and_goes_back(bert, tokens, mode, tmp_path):
    theirs = peft.get_peft_model(copy.deepcopy(bert), peft.LoraConfig(init_lora_weights=False, **LORA)).eval()
    theirs.save_pretrained(tmp_path / "before")
    before = their_vectors(theirs, tokens).detach().numpy()
    encoder = in_gluon(bert)
    encoder.collect_params().setattr("grad_req", "null")
    adapter = gc.load_adapter(encoder, tmp_path / "before", rename=minilm.torch_name)
    encoder.hybridize(**mode)

    trainer = mx.gluon.Trainer(adapter, "sgd", {"learning_rate": 0.5})
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.5)
    for _ in range(3):
        with mx.autograd.record():
            loss = encoder(mx.nd.array(tokens)).square().sum()
        loss.backward()
        trainer.step(1)
        optimizer.zero_grad()
        their_vectors(theirs, tokens).square().sum().backward()
        optimizer.step()

    adapter.save_peft(tmp_path / "after", rename=minilm.torch_name)
    returned = peft.PeftModel.from_pretrained(bert, tmp_path / "after")
    expected = their_vectors(theirs, tokens).detach().numpy()
    assert np.abs(expected - before).max() > 0.01
    np.testing.assert_allclose(their_vectors(returned, tokens).detach().numpy(), expected, atol=1e-5)
