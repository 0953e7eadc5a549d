"""Qwen3.5's text model: three gated delta nets to each layer of gated attention."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveInt, model_validator

from runtime_host.spec import (
    Activation,
    CausalConv,
    Gated,
    GatedDelta,
    Op,
    RecurrentSpace,
    RMSNorm,
    Take,
    Weight,
    columns,
)

from .checkpoint import Checkpoint
from .config import DecoderConfig
from .decoder import UNUSED_TOWERS, Decoder, Model, derived

LENGTH_EPSILON = 1e-6


class Config(DecoderConfig):
    """Its rope has three axes, which for text all hold the position, so `mrope_section` changes nothing."""

    rope_defaults: ClassVar[Mapping[str, Any]] = {"partial_rotary_factor": 0.25}

    vocab_size: PositiveInt = 248320
    intermediate_size: PositiveInt = 12288
    num_attention_heads: PositiveInt = 16
    num_key_value_heads: PositiveInt | None = 4
    head_dim: PositiveInt | None = 256
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_conv_kernel_dim: int = Field(4, gt=1)
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32

    def stores(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"

    @model_validator(mode="after")
    def _check_delta_nets(self) -> Self:
        self.require_each_layer("layer_types")
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        return self


class Qwen35(Decoder):
    config: Config

    def __init__(self, checkpoint: Checkpoint, config: Config, context: int | None) -> None:
        checkpoint.skip(*UNUSED_TOWERS)
        bias = config.attention_bias
        super().__init__(checkpoint, config, context, qkv_bias=bias, output_bias=bias, qk_norm=True, norm_offset=1)

    def mixer(self, x: Op, layer: int) -> Op:
        if self.config.stores(layer):
            return super().mixer(x, layer)
        name = f"{self.name(layer)}.linear_attn"
        return self.linear(self.wanted(self.delta_net(x, layer, name), layer), f"{name}.out_proj", x.width)

    def attention(self, x: Op, layer: int, name: str) -> Op:
        """Each head of `q_proj` is a query, then the gate of that head's result."""
        size, heads = self.config.head_size, self.config.num_attention_heads
        both = self.linear(x, f"{name}.q_proj", heads * 2 * size, self.qkv_bias)
        places = np.arange(both.width, dtype=np.int32).reshape(heads, 2, size)
        queries, gate = (Take((both,), places[:, half].ravel()) for half in range(2))
        return Gated("sigmoid", gate, self.attend(queries, x, layer, name))

    def delta_net(self, x: Op, layer: int, name: str) -> Op:
        config, weight = self.config, self.checkpoint.weight
        heads, size, taps = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_conv_kernel_dim
        keys, values = config.linear_num_key_heads * size, heads * config.linear_value_head_dim
        nets, width = [other for other in config.layers if not config.stores(other)], 2 * keys + values
        recent = RecurrentSpace("conv", len(nets), width * (taps - 1))
        matrices = RecurrentSpace("delta", len(nets), values * size)

        filters = derived(weight(f"{name}.conv1d.weight", width, 1, taps), np.squeeze, width, taps)
        filtered = CausalConv(self.linear(x, f"{name}.in_proj_qkv", width), filters, recent, nets.index(layer))
        mixed = Activation("silu", filtered)
        q, k, v = (columns(mixed, *run) for run in ((0, keys), (keys, keys), (2 * keys, values)))
        step = Activation("softplus", self.linear(x, f"{name}.in_proj_a", heads) + weight(f"{name}.dt_bias", heads))
        log_decay = step * derived(weight(f"{name}.A_log", heads), lambda logs: -np.exp(logs))
        rate = Activation("sigmoid", self.linear(x, f"{name}.in_proj_b", heads))
        q, k = _of_length(size**-0.5, q, size), _of_length(1, k, size)
        recalled = GatedDelta(q, k, v, log_decay, rate, size, matrices, nets.index(layer))
        normed = RMSNorm(recalled, weight(f"{name}.norm.weight", config.linear_value_head_dim), config.rms_norm_eps)
        return Gated("silu", self.linear(x, f"{name}.in_proj_z", values), normed)


def _of_length(length: float, x: Op, size: int) -> Op:
    """Each head, scaled to this length."""
    return RMSNorm(x, Weight.of("length", np.full(size, length / size**0.5)), LENGTH_EPSILON / size)


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    return Qwen35(checkpoint, checkpoint.config(Config), context).model()
