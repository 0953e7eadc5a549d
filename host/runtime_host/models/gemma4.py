"""Gemma 4's text model. To Gemma 3 it adds, by size: larger heads in the full layers, keys that serve as values too,
late layers that read earlier layers' keys, an embedding for each layer, and experts beside the MLP.
"""

import math
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, NonNegativeInt, PositiveInt, model_validator

from runtime_host.spec import Embed, Gated, LoadError, Op, RMSNorm, Store, Weight, columns

from .checkpoint import Checkpoint
from .config import Heads
from .decoder import UNUSED_TOWERS, Model, derived
from .experts import experts, route
from .gemma3 import Gemma, GemmaConfig
from .rope import gather_rope_parameters, split_rope_parameters

FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class LayerConfig(BaseModel, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Config(GemmaConfig):
    vocab_size: PositiveInt = 262144
    num_hidden_layers: PositiveInt = 30
    sliding_window: PositiveInt | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: PositiveInt | None = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, LayerConfig] | None = None
    """If present, it stands in for the two fields above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: NonNegativeInt = 262144
    hidden_size_per_layer_input: NonNegativeInt | None = 256
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 > 0

    def slides(self, layer: int) -> bool:
        return layer != self.layers[-1] and super().slides(layer)

    def stores(self, layer: int) -> bool:
        return layer < self.num_hidden_layers - self.num_kv_shared_layers

    def heads(self, layer: int) -> Heads:
        own = LayerConfig()
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, own)
        elif not self.slides(layer):
            number = self.num_global_key_value_heads if self.attention_k_eq_v else None
            own = LayerConfig(head_dim=self.global_head_dim, num_key_value_heads=number)
        return Heads(own.num_key_value_heads or self.kv_heads, own.head_dim or self.head_size)

    def scale(self, layer: int) -> float:
        return 1.0

    @classmethod
    def ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        kinds = split_rope_parameters(fields, {"full_attention": FULL_ROPE})
        full, sliding = (gather_rope_parameters(kind, {}) for kind in kinds)
        return {"rope_parameters": full, "sliding_rope_parameters": sliding}

    @model_validator(mode="after")
    def _check_additions(self) -> Self:
        if self.enable_moe_block and not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise ValueError("vocab_size_per_layer_input is less than vocab_size")
        return self


class UnifiedConfig(Config):
    max_position_embeddings: PositiveInt = 262144
    sliding_window: PositiveInt | None = 1024
    hidden_size_per_layer_input: NonNegativeInt | None = None


class Gemma4(Gemma):
    config: Config

    def __init__(self, checkpoint: Checkpoint, config: Config, context: int | None) -> None:
        checkpoint.skip(*UNUSED_TOWERS, "model.vision_*", "model.audio_*")
        super().__init__(checkpoint, config, context, norm_offset=0)
        self._latest: dict[tuple[bool, Heads], Store] = {}

    @cached_property
    def layer_inputs(self) -> Op:
        """Every layer's embedding, side by side."""
        config, name, size = self.config, f"{self.root}.per_layer", self.config.hidden_size_per_layer_input or 0
        shape = config.vocab_size_per_layer_input, config.num_hidden_layers * size
        own = Embed(self.checkpoint.weight(f"{self.root}.embed_tokens_per_layer.weight", *shape)) * math.sqrt(size)
        projected = self.linear(self.embedded, f"{name}_model_projection", own.width) / math.sqrt(config.hidden_size)
        return (self.norm(projected, f"{name}_projection_norm", size) + own) * math.sqrt(0.5)

    def layer(self, x: Op, layer: int) -> Op:
        x, name = super().layer(x, layer), self.name(layer)
        if size := self.config.hidden_size_per_layer_input:
            own = self.wanted(columns(self.layer_inputs, layer * size, size), layer)
            gated = Gated(self.config.activation, self.linear(x, f"{name}.per_layer_input_gate", size), own)
            projected = self.linear(gated, f"{name}.per_layer_projection", x.width)
            x = x + self.norm(projected, f"{name}.post_per_layer_input_norm")
        width = x.width
        return x * derived(self.checkpoint.weight(f"{name}.layer_scalar", 1), lambda one: one.repeat(width), width)

    def store(self, x: Op, layer: int, name: str) -> Store:
        """A layer with no keys of its own reads those of the latest layer of its kind."""
        slides, heads = kind = self.config.slides(layer), self.config.heads(layer)
        if heads.size % 2 or self.config.num_attention_heads % heads.number:
            raise LoadError(f"layer {layer} cannot have {heads.number} key heads of size {heads.size}")
        if not self.config.stores(layer):
            if kind not in self._latest:
                raise LoadError(f"num_kv_shared_layers leaves layer {layer} with no layer of its kind to read")
            self.checkpoint.skip(f"{name}.[kv]_*")
            return self._latest[kind]
        keys = values = self.linear(x, f"{name}.k_proj", math.prod(heads), self.qkv_bias)
        if slides or not self.config.attention_k_eq_v:
            values = self.linear(x, f"{name}.v_proj", keys.width, self.qkv_bias)
        values = RMSNorm(values, Weight.of("ones", np.ones(heads.size)), self.config.rms_norm_eps)
        self._latest[kind] = Store(self.placed(keys, layer, f"{name}.k_norm"), values, *self.slots[layer])
        return self._latest[kind]

    def feed_forward(self, x: Op, layer: int) -> Op:
        config, name = self.config, self.name(layer)
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and not config.stores(layer) else 1)
        dense = self.mlp(self.norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp", inner)
        if not config.enable_moe_block:
            return dense
        dense = self.norm(dense, f"{name}.post_feedforward_layernorm_1")
        return dense + self.norm(self.mixture(x, name), f"{name}.post_feedforward_layernorm_2")

    def mixture(self, x: Op, name: str) -> Op:
        config, weight = self.config, self.checkpoint.weight
        assert config.num_experts and config.top_k_experts and config.moe_intermediate_size
        scale = derived(weight(f"{name}.router.scale", x.width), lambda values: values / math.sqrt(len(values)))
        logits = self.linear(RMSNorm(x, scale, config.rms_norm_eps), f"{name}.router.proj", config.num_experts)
        shares = route(logits, config.top_k_experts) * weight(f"{name}.router.per_expert_scale", config.num_experts)
        x = self.norm(x, f"{name}.pre_feedforward_layernorm_2")
        return experts(self, x, shares, config.top_k_experts, f"{name}.experts", config.moe_intermediate_size)


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    return Gemma4(checkpoint, checkpoint.config(Config), context).model()


def build_unified(checkpoint: Checkpoint, context: int | None) -> Model:
    return Gemma4(checkpoint, checkpoint.config(UnifiedConfig), context).model()
