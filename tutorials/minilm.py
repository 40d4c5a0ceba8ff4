"""A BERT encoder in Gluon, for the weights of a model such as `sentence-transformers/all-MiniLM-L6-v2`.

Notebook 9 and `make fine-tuning` use it. It has no dropout, and it reads single sentences, not pairs.
"""

import json
from pathlib import Path

import gluon_cdopt  # noqa: F401  # From Python 3.12 on, MXNet imports only after it.

import mxnet as mx
import numpy as np
from huggingface_hub import hf_hub_download
from mxnet.gluon import nn
from safetensors.numpy import load_file
from tokenizers import Tokenizer

PADDING = 0  # The token that fills a short sentence.

# What the `transformers` library calls each layer of `Encoder`, and each layer of a `Block`.
TORCH_NAMES = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "segments": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "attention.query": "attention.self.query",
    "attention.key": "attention.self.key",
    "attention.value": "attention.self.value",
    "attention.output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "expand": "intermediate.dense",
    "contract": "output.dense",
    "output_norm": "output.LayerNorm",
}


def dense(inputs, outputs):
    """A dense layer that acts on each token."""
    return nn.Dense(outputs, in_units=inputs, flatten=False)


def layer_norm(config):
    return nn.LayerNorm(in_channels=config["hidden_size"], epsilon=config["layer_norm_eps"])


class Attention(nn.HybridBlock):
    """Self-attention with several heads, from `(batch, length, width)` to the same shape."""

    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.head_width = width // heads
        self.query = dense(width, width)
        self.key = dense(width, width)
        self.value = dense(width, width)
        self.output = dense(width, width)

    def split_heads(self, x):
        """To `(batch, heads, length, head_width)`. In a new shape, 0 keeps the axis as it is."""
        return x.reshape((0, 0, self.heads, self.head_width)).transpose((0, 2, 1, 3))

    def hybrid_forward(self, F, x, padding_scores):
        queries = self.split_heads(self.query(x))
        keys = self.split_heads(self.key(x))
        values = self.split_heads(self.value(x))
        scores = F.batch_dot(queries, keys, transpose_b=True) * self.head_width**-0.5
        shares = F.softmax(F.broadcast_add(scores, padding_scores))
        mixed = F.batch_dot(shares, values)
        return self.output(mixed.transpose((0, 2, 1, 3)).reshape((0, 0, -1)))


class Block(nn.HybridBlock):
    """Attention, and then two dense layers. Each part is added to its input and normalized."""

    def __init__(self, config):
        super().__init__()
        width = config["hidden_size"]
        self.attention = Attention(width, config["num_attention_heads"])
        self.attention_norm = layer_norm(config)
        self.expand = dense(width, config["intermediate_size"])
        self.activation = nn.GELU()
        self.contract = dense(config["intermediate_size"], width)
        self.output_norm = layer_norm(config)

    def hybrid_forward(self, F, x, padding_scores):
        x = self.attention_norm(x + self.attention(x, padding_scores))
        return self.output_norm(x + self.contract(self.activation(self.expand(x))))


class Encoder(nn.HybridBlock):
    """From tokens, `(batch, length)`, to the mean of their last states, `(batch, width)`."""

    def __init__(self, config):
        super().__init__()
        self.width = config["hidden_size"]
        self.words = nn.Embedding(config["vocab_size"], self.width)
        self.positions = nn.Embedding(config["max_position_embeddings"], self.width)
        self.segments = nn.Embedding(config["type_vocab_size"], self.width)
        self.norm = layer_norm(config)
        self.blocks = nn.HybridSequential()
        for _ in range(config["num_hidden_layers"]):
            self.blocks.add(Block(config))

    def hybrid_forward(self, F, tokens):
        tokens = tokens.astype("float32")
        positions = self.positions(F.contrib.arange_like(tokens, axis=1))
        x = self.words(tokens) + self.segments(F.zeros_like(tokens))
        x = self.norm(F.broadcast_add(x, positions.expand_dims(0)))

        # A score of -1e9 keeps attention off the padding.
        is_word = tokens != PADDING
        padding_scores = 1e9 * (is_word - 1).reshape((0, 1, 1, -1))
        for block in self.blocks:
            x = block(x, padding_scores)

        shares = F.broadcast_div(is_word, is_word.sum(axis=1, keepdims=True))
        return F.batch_dot(shares.expand_dims(1), x).flatten()


class Classifier(nn.HybridBlock):
    """An encoder, and a new `head` that gives a score for each class."""

    def __init__(self, encoder, classes):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Dense(classes, in_units=encoder.width)
        self.head.initialize(mx.init.Zero())

    def hybrid_forward(self, F, tokens):
        return self.head(self.encoder(tokens))


def torch_name(path):
    """The name in `transformers.BertModel` of the layer that has this dotted path in an `Encoder`."""
    if path.startswith("blocks."):
        _, index, layer = path.split(".", 2)
        return f"encoder.layer.{index}.{TORCH_NAMES[layer]}"
    return TORCH_NAMES[path]


def from_checkpoint(config, arrays):
    """An `Encoder` from a BERT model's settings, and its arrays by their names in PyTorch."""
    encoder = Encoder(config)
    encoder.initialize(mx.init.Zero())
    # Gluon has no public way to list parameters by their dotted paths.
    for path, param in encoder._collect_params_with_prefix().items():
        layer, _, name = path.rpartition(".")
        name = {"gamma": "weight", "beta": "bias"}.get(name, name)
        param.set_data(mx.nd.array(arrays[f"{torch_name(layer)}.{name}"]))
    return encoder


def pretrained(model):
    """An `Encoder` with the weights of the model that has this name on Hugging Face."""
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    return from_checkpoint(config, load_file(hf_hub_download(model, "model.safetensors")))


def tokenize(model, texts, length):
    """The model's tokens for each text, cut or padded to `length`: int32, of shape `(texts, length)`."""
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=PADDING)
    return np.array([encoding.ids for encoding in tokenizer.encode_batch(texts)], dtype=np.int32)
