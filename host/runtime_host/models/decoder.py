"""The blocks of a pre-norm transformer decoder, which the architectures share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from runtime_host.spec import (
    Attend,
    Embed,
    Format,
    Gated,
    Graph,
    KVSpace,
    Linear,
    LoadError,
    Op,
    Pick,
    RMSNorm,
    Rope,
    Sample,
    StateSpace,
    Store,
    Weight,
)

from .checkpoint import Checkpoint
from .config import DecoderConfig

EMBEDDINGS = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Model:
    decoder: Graph
    """Its one output, "logits", has the picked rows."""
    spaces: tuple[StateSpace, ...]
    vocabulary: int
    context: int
    precision: Format
    """The format that the matrices were published in."""
    hidden: tuple[Op, ...]
    """The residual stream as it enters each layer."""

    @property
    def sampler(self) -> Graph:
        """The decoder, drawing tokens in place of giving logits."""
        return Graph({}, (Sample(self.decoder.outputs["logits"]),))


@dataclass(frozen=True)
class Decoder:
    """An architecture sets the switches, or overrides a block."""

    checkpoint: Checkpoint
    config: DecoderConfig
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    @cached_property
    def space(self) -> KVSpace:
        config = self.config
        return KVSpace("kv", config.num_hidden_layers, config.kv_heads, config.head_size, self.checkpoint.precision)

    def model(self, context: int | None) -> Model:
        config = self.config
        limit = config.rope_parameters.reach(config.max_position_embeddings)
        if context is None:
            context = limit
        if not 0 < context <= limit:
            raise LoadError(f"a context of {context} tokens is outside this model's range, 1 to {limit}")
        embeddings, head = self.token_tables()
        angles = Embed(config.rope_parameters.table(context, config.head_size), by="position")
        hidden: list[Op] = [Embed(embeddings)]
        for layer in range(config.num_hidden_layers):
            hidden.append(self.layer(hidden[-1], angles, layer))
        graph = Graph({"logits": Linear(self.norm(hidden.pop(), "model.norm"), head)})
        return Model(graph, (self.space,), config.vocab_size, context, self.checkpoint.precision, tuple(hidden))

    def token_tables(self) -> tuple[Weight, Weight]:
        """The embeddings and the head. A tied checkpoint may store either or both; if the two differ, they count."""
        names = [EMBEDDINGS, HEAD]
        if tied := self.config.tie_word_embeddings:
            names = [name for name in names if name in self.checkpoint] or names
        tables = [self.checkpoint.weight(name, self.config.vocab_size, self.config.hidden_size) for name in names]
        first, last = tables[0], tables[-1]
        if tied and first is not last and np.array_equal(first.read(), last.read()):
            return first, first
        return first, last

    def layer(self, x: Op, angles: Op, layer: int) -> Op:
        name = f"model.layers.{layer}"
        attended = self.attention(self.norm(x, f"{name}.input_layernorm"), angles, layer, f"{name}.self_attn")
        if layer == self.config.num_hidden_layers - 1:
            # Nothing after this point writes state, so only the rows whose logits are wanted go on.
            x, attended = Pick(x), Pick(attended)
        x = x + self.linear(attended, f"{name}.self_attn.o_proj", x.width, self.output_bias)
        return x + self.mlp(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")

    def attention(self, x: Op, angles: Op, layer: int, name: str) -> Op:
        size = self.config.head_size
        q = self.linear(x, f"{name}.q_proj", self.config.num_attention_heads * size, self.qkv_bias)
        k = self.linear(x, f"{name}.k_proj", self.config.kv_heads * size, self.qkv_bias)
        v = self.linear(x, f"{name}.v_proj", self.config.kv_heads * size, self.qkv_bias)
        if self.qk_norm:
            q, k = self.norm(q, f"{name}.q_norm", size), self.norm(k, f"{name}.k_norm", size)
        stored = Store(Rope(k, angles, size), v, self.space, layer)
        return Attend(Rope(q, angles, size), self.space, layer, size**-0.5, stored, window=self.config.window(layer))

    def mlp(self, x: Op, name: str) -> Op:
        gate = self.linear(x, f"{name}.gate_proj", self.config.intermediate_size, self.mlp_bias)
        up = self.linear(x, f"{name}.up_proj", self.config.intermediate_size, self.mlp_bias)
        return self.linear(Gated(self.config.hidden_act, gate, up), f"{name}.down_proj", x.width, self.mlp_bias)

    def linear(self, x: Op, name: str, width: int, bias: bool) -> Op:
        product = Linear(x, self.checkpoint.weight(f"{name}.weight", width, x.width))
        return product + self.checkpoint.weight(f"{name}.bias", width) if bias else product

    def norm(self, x: Op, name: str, size: int | None = None) -> Op:
        return RMSNorm(x, self.checkpoint.weight(f"{name}.weight", size or x.width), self.config.rms_norm_eps)
