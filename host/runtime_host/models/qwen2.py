"""Qwen2 and Qwen2.5: biases on queries, keys and values, and an optional sliding window in the later layers."""

from pydantic import PositiveInt

from .checkpoint import Checkpoint
from .config import WindowedConfig
from .decoder import Decoder, Model


class Config(WindowedConfig):
    vocab_size: PositiveInt = 151936
    intermediate_size: PositiveInt = 22016
    num_key_value_heads: PositiveInt | None = 32
    max_position_embeddings: PositiveInt = 32768
    use_sliding_window: bool = False
    max_window_layers: int = 28

    def slides_by_default(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def window(self, layer: int) -> int | None:
        return super().window(layer) if self.use_sliding_window else None


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    return Decoder(checkpoint, checkpoint.config(Config), context, qkv_bias=True).model()
