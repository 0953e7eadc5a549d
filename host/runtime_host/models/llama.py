"""Llama 1 to 3, and the many models in its shape, such as SmolLM2 and TinyLlama."""

from .checkpoint import Checkpoint
from .config import DecoderConfig
from .decoder import Decoder, Model


class Config(DecoderConfig):
    attention_bias: bool = False
    mlp_bias: bool = False


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    config = checkpoint.config(Config)
    bias = config.attention_bias
    return Decoder(checkpoint, config, context, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias).model()
