"""Qwen3-MoE: Qwen3's attention, with a mixture of experts in place of some or all of the MLPs."""

from pydantic import AliasChoices, Field, PositiveInt

from runtime_host.spec import Op

from .checkpoint import Checkpoint
from .config import DecoderConfig
from .decoder import Decoder, Model
from .experts import experts, route


class Config(DecoderConfig):
    vocab_size: PositiveInt = 151936
    hidden_size: PositiveInt = 2048
    intermediate_size: PositiveInt = 6144
    num_hidden_layers: PositiveInt = 24
    num_key_value_heads: PositiveInt | None = 4
    max_position_embeddings: PositiveInt = 32768
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    num_experts: PositiveInt = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.use_sliding_window else None


class Qwen3Moe(Decoder):
    config: Config

    def feed_forward(self, x: Op, layer: int) -> Op:
        config, name, count = self.config, f"{self.name(layer)}.mlp", self.config.num_experts_per_tok
        if layer in (config.mlp_only_layers or ()) or (layer + 1) % config.decoder_sparse_step:
            return super().feed_forward(x, layer)
        shares = route(self.linear(x, f"{name}.gate", config.num_experts), count, config.norm_topk_prob)
        return experts(self, x, shares, count, f"{name}.experts", config.moe_intermediate_size)


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    config = checkpoint.config(Config)
    bias = config.attention_bias
    return Qwen3Moe(checkpoint, config, context, qkv_bias=bias, output_bias=bias, qk_norm=True).model()
