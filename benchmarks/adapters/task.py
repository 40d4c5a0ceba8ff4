"""The stacks of layers that are tuned, and the ways to tune them."""

from __future__ import annotations

from typing import NamedTuple

RANK = 8
BLOCK_SIZE = 16


class Stack(NamedTuple):
    """Equal layers of `width` units or channels, with ReLU between them, on inputs of `shape`."""

    kind: str
    layers: int
    width: int
    shape: tuple[int, ...]
    kernel: int = 1


STACKS = {
    "6 dense of 2048, batch 128": Stack("dense", 6, 2048, (128, 2048)),
    "6 dense of 384, 256 tokens": Stack("dense", 6, 384, (16, 16, 384)),
    "6 dense of 384, 4096 tokens": Stack("dense", 6, 384, (16, 256, 384)),
    "6 dense of 64, batch 32": Stack("dense", 6, 64, (32, 64)),
    "3 x 3 convolutions of 512 on 4 x 4": Stack("convolution", 3, 512, (16, 512, 4, 4), kernel=3),
    "3 x 3 convolutions of 256 on 7 x 7": Stack("convolution", 3, 256, (16, 256, 7, 7), kernel=3),
    "3 x 3 convolutions of 64 on 28 x 28": Stack("convolution", 3, 64, (16, 64, 28, 28), kernel=3),
    "1 x 1 convolutions of 1024 on 7 x 7": Stack("convolution", 3, 1024, (16, 1024, 7, 7)),
    "embedding of 30,000 by 384, 256 tokens": Stack("embedding", 1, 384, (16, 16)),
}
VOCABULARY = 30_000
METHODS = (
    "all weights",
    "side path by hand",
    "LowRank",
    "LowRank on the weight",
    "Rotation",
    "Rotation on the weight",
)
