"""Gemma 3's text model: norms on both sides of each block, and five sliding layers to each full one."""

from functools import cached_property
from typing import Any, Literal

from pydantic import PositiveFloat, PositiveInt

from runtime_host.spec import Activation, Embed, Nonlinearity, Op

from .checkpoint import Checkpoint
from .config import WindowedConfig
from .decoder import UNUSED_TOWERS, Decoder, Model
from .rope import RopeParameters, Rotation, gather_rope_parameters, split_rope_parameters


class GemmaConfig(WindowedConfig):
    """What Gemma 3 and 4 share. `rope_parameters` are those of the full layers."""

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None
    """Some configs have it, and it counts for nothing."""
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    final_logit_softcapping: PositiveFloat | None = None
    sliding_rope_parameters: RopeParameters

    @property
    def activation(self) -> Nonlinearity:
        return "gelu_tanh"

    def rope(self, layer: int) -> Rotation:
        return self.sliding_rope_parameters if self.slides(layer) else self.rope_parameters


class Config(GemmaConfig):
    vocab_size: PositiveInt = 262208
    num_hidden_layers: PositiveInt = 26
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern > 0

    def scale(self, layer: int) -> float:
        return float(self.query_pre_attn_scalar**-0.5)

    @classmethod
    def ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        full, sliding = split_rope_parameters(fields, {})
        if isinstance(own := full["rope_parameters"], dict) and isinstance(scaling := full.get("rope_scaling"), dict):
            full["rope_scaling"] = own | scaling
        sliding |= {"rope_theta": fields.get("rope_local_base_freq"), "rope_scaling": None}
        return {
            "rope_parameters": gather_rope_parameters(full, {"rope_theta": 1e6}),
            "sliding_rope_parameters": gather_rope_parameters(sliding, {}),
        }


class Gemma(Decoder):
    config: GemmaConfig

    def __init__(self, checkpoint: Checkpoint, config: GemmaConfig, context: int | None, norm_offset: float) -> None:
        bias = config.attention_bias
        super().__init__(checkpoint, config, context, bias, bias, qk_norm=True, norm_offset=norm_offset)

    @cached_property
    def embedded(self) -> Op:
        return Embed(self.token_tables[0]) * float(self.config.hidden_size**0.5)

    def logits(self, x: Op) -> Op:
        logits, cap = super().logits(x), self.config.final_logit_softcapping
        return Activation("tanh", logits / cap) * cap if cap else logits

    def layer(self, x: Op, layer: int) -> Op:
        name = self.name(layer)
        mixed = self.mixer(self.norm(x, f"{name}.input_layernorm"), layer)
        x = self.wanted(x, layer) + self.norm(mixed, f"{name}.post_attention_layernorm")
        return x + self.norm(self.feed_forward(x, layer), f"{name}.post_feedforward_layernorm")

    def feed_forward(self, x: Op, layer: int) -> Op:
        return super().feed_forward(self.norm(x, f"{self.name(layer)}.pre_feedforward_layernorm"), layer)


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    checkpoint.skip(*UNUSED_TOWERS)
    return Gemma(checkpoint, checkpoint.config(Config), context, norm_offset=1).model()
