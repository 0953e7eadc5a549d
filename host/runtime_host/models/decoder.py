"""The blocks of a pre-norm transformer decoder, which the architectures share."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from runtime_host.spec import (
    Attend,
    CausalConv,
    Embed,
    Experts,
    Floats,
    Format,
    Gated,
    GatedDelta,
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
from .vision import Vision

HEADS = {
    "model": "lm_head.weight",
    "model.language_model": "lm_head.weight",
    "model.text_model": "lm_head.weight",
    "language_model.model": "language_model.lm_head.weight",
}
"""The prefixes that a decoder's tensors may have, alone or beside a vision model's, and the head's name with each."""
_TOWERS = "visual vision_tower vision_embedder audio_tower embed_vision embed_audio multi_modal_projector mtp"
UNUSED_TOWERS = tuple(f"{prefix}{tower}.*" for tower in _TOWERS.split() for prefix in ("", "*."))
"""The parts of Gemma and Qwen3.5 that text never passes through, as transformers and mlx-vlm name them."""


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
    """The residual stream as it enters each layer, and then its picked rows as it leaves the last."""
    vision: Vision | None = None

    @property
    def sampler(self) -> Graph:
        """The decoder, drawing tokens in place of giving logits."""
        return Graph({}, (Sample(self.decoder.outputs["logits"]),))


def products(graph: Graph) -> Iterator[tuple[Op, Weight, float]]:
    """Each matrix that an op multiplies by, and the share of it that one row needs."""
    for op in graph.ops:
        if isinstance(op, Linear):
            yield op, op.weight, 1.0
        elif isinstance(op, Experts):
            yield from ((op, weight, op.count / op.shares.width) for weight in (op.gate, op.up, op.down))


@dataclass
class Decoder:
    """An architecture sets the switches, or overrides a block."""

    checkpoint: Checkpoint
    config: DecoderConfig
    context: int | None
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0
    """What is added to the stored weights of a norm."""
    _angles: dict[tuple[str, int], Op] = field(default_factory=dict, init=False)

    def model(self) -> Model:
        config, limit = self.config, self.config.reach
        if not 0 < self.positions <= limit:
            raise LoadError(f"a context of {self.context} tokens is outside this model's range, 1 to {limit}")
        for layer in config.layers:  # Before anything is sized by their number.
            self.checkpoint.weight(f"{self.name(layer)}.input_layernorm.weight", config.hidden_size)
        hidden = [self.embedded]
        for layer in config.layers:
            hidden.append(self.layer(hidden[-1], layer))
        graph = Graph({"logits": self.logits(self.norm(hidden[-1], f"{self.root}.norm"))})
        spaces = dict.fromkeys(op.space for op in graph.ops if isinstance(op, Store | CausalConv | GatedDelta))
        ordered = tuple(sorted(spaces, key=lambda space: (space.name != "kv", space.name)))
        return Model(graph, ordered, config.vocab_size, self.positions, self.checkpoint.precision, tuple(hidden))

    @property
    def positions(self) -> int:
        return self.config.reach if self.context is None else self.context

    @cached_property
    def root(self) -> str:
        return next((root for root in HEADS if f"{root}.norm.weight" in self.checkpoint), "model")

    def name(self, layer: int) -> str:
        return f"{self.root}.layers.{layer}"

    @cached_property
    def slots(self) -> dict[int, tuple[KVSpace, int]]:
        """Where each layer that has keys and values keeps them. Layers of one shape and window share a space."""
        groups: dict[tuple[int, int, int | None], list[int]] = defaultdict(list)
        for layer in filter(self.config.stores, self.config.layers):
            window = self.config.window(layer)
            groups[*self.config.heads(layer), window if window and window < self.positions else None].append(layer)
        slots: dict[int, tuple[KVSpace, int]] = {}
        taken: Counter[str] = Counter()
        for (heads, size, window), layers in groups.items():
            taken[kind := "ring" if window else "kv"] += 1
            name = kind if taken[kind] == 1 else f"{kind}{taken[kind]}"
            space = KVSpace(name, len(layers), heads, size, self.checkpoint.precision, window)
            slots |= {layer: (space, index) for index, layer in enumerate(layers)}
        return slots

    @cached_property
    def token_tables(self) -> tuple[Weight, Weight]:
        """The embeddings and the head. A tied checkpoint may store either or both; if the two differ, they count."""
        names = [f"{self.root}.embed_tokens.weight", HEADS[self.root]]
        if tied := self.config.tie_word_embeddings:
            names = [name for name in names if name in self.checkpoint] or names
        for name in names:
            shape = self.checkpoint.shape(name)
            if shape[1:] == (self.config.hidden_size,) and shape[0] != self.config.vocab_size:
                raise LoadError(
                    f"tensor {name!r} has {shape[0]} rows, but vocab_size is {self.config.vocab_size}. "
                    "If training resized the vocabulary, correct vocab_size in config.json"
                )
        tables = [self.checkpoint.weight(name, self.config.vocab_size, self.config.hidden_size) for name in names]
        first, last = tables[0], tables[-1]
        if tied and first is not last and np.array_equal(first.read(), last.read()):
            return first, first
        return first, last

    @cached_property
    def embedded(self) -> Op:
        return Embed(self.token_tables[0])

    def logits(self, x: Op) -> Op:
        return Linear(x, self.token_tables[1])

    def layer(self, x: Op, layer: int) -> Op:
        name = self.name(layer)
        x = self.wanted(x, layer) + self.mixer(self.norm(x, f"{name}.input_layernorm"), layer)
        return x + self.feed_forward(self.norm(x, f"{name}.post_attention_layernorm"), layer)

    def wanted(self, x: Op, layer: int) -> Op:
        """Nothing after the last layer's mixer writes state, so only the rows whose logits are wanted go on."""
        return Pick(x) if layer == self.config.layers[-1] else x

    def mixer(self, x: Op, layer: int) -> Op:
        """The block in which rows meet. It gives the `wanted` rows."""
        name = f"{self.name(layer)}.self_attn"
        attended = self.wanted(self.attention(x, layer, name), layer)
        return self.linear(attended, f"{name}.o_proj", x.width, self.output_bias)

    def attention(self, x: Op, layer: int, name: str) -> Op:
        width = self.config.num_attention_heads * self.config.heads(layer).size
        return self.attend(self.linear(x, f"{name}.q_proj", width, self.qkv_bias), x, layer, name)

    def attend(self, queries: Op, x: Op, layer: int, name: str) -> Op:
        stored, queries = self.store(x, layer, name), self.placed(queries, layer, f"{name}.q_norm")
        return Attend(queries, stored.space, stored.layer, self.config.scale(layer), stored, window=stored.space.window)

    def store(self, x: Op, layer: int, name: str) -> Store:
        width = math.prod(self.config.heads(layer))
        keys, values = (self.linear(x, f"{name}.{part}", width, self.qkv_bias) for part in ("k_proj", "v_proj"))
        return Store(self.placed(keys, layer, f"{name}.k_norm"), values, *self.slots[layer])

    def placed(self, x: Op, layer: int, norm: str) -> Op:
        """Query or key heads, normed and turned by their position."""
        rope, size = self.config.rope(layer), self.config.heads(layer).size
        if self.qk_norm:
            x = self.norm(x, norm, size)
        if rope is None:
            return x
        if (kind := (repr(rope), size)) not in self._angles:
            self._angles[kind] = rope.angles(self.positions, size)
        return Rope(x, self._angles[kind], size)

    def feed_forward(self, x: Op, layer: int) -> Op:
        return self.mlp(x, f"{self.name(layer)}.mlp", self.config.intermediate_size)

    def mlp(self, x: Op, name: str, inner: int) -> Op:
        gate, up = (self.linear(x, f"{name}.{part}", inner, self.mlp_bias) for part in ("gate_proj", "up_proj"))
        return self.linear(Gated(self.config.activation, gate, up), f"{name}.down_proj", x.width, self.mlp_bias)

    def linear(self, x: Op, name: str, width: int, bias: bool = False) -> Op:
        product = self.checkpoint.product(x, f"{name}.weight", width)
        return product + self.checkpoint.weight(f"{name}.bias", width) if bias else product

    def norm(self, x: Op, name: str, size: int | None = None) -> Op:
        weight = self.checkpoint.weight(f"{name}.weight", size or x.width)
        if offset := self.norm_offset:
            weight = derived(weight, lambda values: values + offset)
        return RMSNorm(x, weight, self.config.rms_norm_eps)


def derived(weight: Weight, change: Callable[[Floats], ArrayLike], *shape: int) -> Weight:
    """A float32 function of a small weight, in its shape unless another is given."""
    shape = shape or weight.shape
    return Weight(weight.name, shape, "f32", lambda: np.asarray(change(weight.floats()), np.float32).reshape(shape))
