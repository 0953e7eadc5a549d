"""Qwen3.5 with a mixture of experts, and one more expert that every token uses, in place of each MLP."""

from pydantic import PositiveInt

from runtime_host.spec import Activation, Op, repeat

from . import qwen3_5
from .checkpoint import Checkpoint
from .decoder import Model
from .experts import experts, route


class Config(qwen3_5.Config):
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 40
    num_key_value_heads: PositiveInt | None = 2
    num_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 512
    shared_expert_intermediate_size: PositiveInt = 512


class Qwen35Moe(qwen3_5.Qwen35):
    config: Config

    def feed_forward(self, x: Op, layer: int) -> Op:
        config, name, count = self.config, f"{self.name(layer)}.mlp", self.config.num_experts_per_tok
        shared = self.mlp(x, f"{name}.shared_expert", config.shared_expert_intermediate_size)
        share = Activation("sigmoid", self.linear(x, f"{name}.shared_expert_gate", 1))
        shares = route(self.linear(x, f"{name}.gate", config.num_experts), count)
        chosen = experts(self, x, shares, count, f"{name}.experts", config.moe_intermediate_size)
        return shared * repeat(share, x.width) + chosen


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    return Qwen35Moe(checkpoint, checkpoint.config(Config), context).model()
