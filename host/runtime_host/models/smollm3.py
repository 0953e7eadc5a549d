"""SmolLM3: Llama's shape, with no rope in every fourth layer."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from .checkpoint import Checkpoint
from .config import WindowedConfig
from .decoder import Decoder, Model
from .rope import Rotation


class Config(WindowedConfig):
    rope_defaults: ClassVar[Mapping[str, Any]] = {"rope_theta": 2e6}

    vocab_size: PositiveInt = 128256
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 36
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = None
    no_rope_layers: list[bool] | None = None
    """Despite the name, true where a layer has rope."""
    no_rope_layer_interval: PositiveInt = 4

    def rope(self, layer: int) -> Rotation | None:
        turns = self.no_rope_layers[layer] if self.no_rope_layers else (layer + 1) % self.no_rope_layer_interval
        return self.rope_parameters if turns else None

    def slides_by_default(self, layer: int) -> bool:
        return self.use_sliding_window and self.rope(layer) is None

    @model_validator(mode="after")
    def _check_rope_layers(self) -> Self:
        self.require_each_layer("no_rope_layers")
        return self


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    config = checkpoint.config(Config)
    bias = config.attention_bias
    return Decoder(checkpoint, config, context, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias).model()
