"""Qwen3: Qwen2's shape, with a norm on each query and key head in place of the biases."""

from pydantic import PositiveInt

from . import qwen2
from .checkpoint import Checkpoint
from .decoder import Decoder, Model


class Config(qwen2.Config):
    head_dim: PositiveInt | None = 128
    attention_bias: bool = False


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    config = checkpoint.config(Config)
    bias = config.attention_bias
    return Decoder(checkpoint, config, context, qkv_bias=bias, output_bias=bias, qk_norm=True).model()
