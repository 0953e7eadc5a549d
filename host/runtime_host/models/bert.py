"""BERT, and the encoders in its shape: RoBERTa, XLM-RoBERTa, CamemBERT, DistilBERT and MPNet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from runtime_host.spec import Activation, Embed, Input, KVSpace, LoadError, Map, Nonlinearity, Op, Pick, repeat

from .checkpoint import Checkpoint
from .decoder import derived
from .encoder import Blocks

TYPES = "types"
"""The Input that has a 1 for each token of the second type, and a 0 for the others."""
SKIPPED = ("*_ids", "cls.*", "lm_head.*", "vocab_*", "pooler.*", "qa_outputs.*", "classifier.*")
"""Buffers, and the heads of other tasks."""
ACTIVATIONS: Mapping[str, Nonlinearity] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


class Names(NamedTuple):
    """Of the tensors, without the family's prefix."""

    head: tuple[str, str] = ("pooler.dense", "classifier")
    layers: str = "encoder.layer"
    attention: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")
    mlp: tuple[str, str] = ("intermediate.dense", "output.dense")
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")


_ROBERTA = Names(("classifier.dense", "classifier.out_proj"))
FAMILIES = {
    "bert": Names(),
    "camembert": _ROBERTA,
    "distilbert": Names(
        ("pre_classifier", "classifier"),
        "transformer.layer",
        ("q_lin", "k_lin", "v_lin", "out_lin"),
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
    ),
    "mpnet": _ROBERTA._replace(
        attention=("attn.q", "attn.k", "attn.v", "attn.o"), norms=("attention.LayerNorm", "output.LayerNorm")
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}


class Config(BaseModel, allow_inf_nan=False):
    """The second spellings are DistilBERT's."""

    model_type: str
    vocab_size: PositiveInt = 30522
    hidden_size: PositiveInt = Field(768, validation_alias=AliasChoices("hidden_size", "dim"))
    intermediate_size: PositiveInt = Field(3072, validation_alias=AliasChoices("intermediate_size", "hidden_dim"))
    num_hidden_layers: PositiveInt = Field(12, validation_alias=AliasChoices("num_hidden_layers", "n_layers"))
    num_attention_heads: PositiveInt = Field(12, validation_alias=AliasChoices("num_attention_heads", "n_heads"))
    hidden_act: str = Field("gelu", validation_alias=AliasChoices("hidden_act", "activation"))
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: NonNegativeFloat = 1e-12
    pad_token_id: NonNegativeInt | None = 1
    position_embedding_type: Literal["absolute"] | None = "absolute"
    is_decoder: Literal[False] = False

    @property
    def first_position(self) -> int:
        """RoBERTa and its like count from past the padding token's id."""
        return 0 if self.model_type in ("bert", "distilbert") else (self.pad_token_id or 0) + 1

    @property
    def reach(self) -> int:
        return self.max_position_embeddings - self.first_position

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(f"num_attention_heads ({self.num_attention_heads}) does not divide hidden_size")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act should be one of {', '.join(ACTIVATIONS)}, not {self.hidden_act!r}")
        return self


def plain_name(name: str) -> str:
    """A tensor's, whichever class and whichever age of transformers saved it."""
    family, _, rest = name.partition(".")
    return (rest if family in FAMILIES else name).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


@dataclass
class Bert:
    checkpoint: Checkpoint
    context: int

    def __post_init__(self) -> None:
        self.config = config = self.checkpoint.config(Config)
        self._names = FAMILIES[config.model_type]
        self._blocks = Blocks(self.checkpoint, config.layer_norm_eps, ACTIVATIONS[config.hidden_act])
        self.checkpoint.skip(*SKIPPED)

    @cached_property
    def scratch(self) -> KVSpace:
        return self._blocks.scratch(self.config.num_attention_heads, self.config.hidden_size)

    @property
    def has_classifier(self) -> bool:
        return f"{self._names.head[1]}.weight" in self.checkpoint

    def attend(self, queries: Op, keys: Op, values: Op) -> Op:
        return self._blocks.attend_both_ways(queries, keys, values, self.scratch)

    def hidden(self, pairs: bool) -> Op:
        """The picked rows as they leave the last layer."""
        x, last = self._embedded(pairs), self.config.num_hidden_layers - 1
        for layer in range(last + 1):
            x = self._layer(x, f"{self._names.layers}.{layer}", Pick if layer == last else lambda rows: rows)
        return x

    def logit(self, first: Op) -> Op:
        """A classifier's, from the first token's row."""
        inner, outer = self._names.head
        if not self.has_classifier:
            raise LoadError("config.json names a classifier, but the checkpoint has no tensors for one")
        x = self._blocks.linear(first, inner, first.width)
        x = Map("max", (x, 0.0)) if self.config.model_type == "distilbert" else Activation("tanh", x)
        return self._blocks.linear(x, outer, 1)

    def _embedded(self, pairs: bool) -> Op:
        config, width = self.config, self.config.hidden_size
        words = self.checkpoint.weight("embeddings.word_embeddings.weight", config.vocab_size, width)
        places = self.checkpoint.weight("embeddings.position_embeddings.weight", config.max_position_embeddings, width)
        x: Op = Embed(words)
        if config.model_type not in ("distilbert", "mpnet"):
            types = self.checkpoint.weight("embeddings.token_type_embeddings.weight", config.type_vocab_size, width)
            x += derived(types, lambda rows: rows[0], width)
            if pairs and config.type_vocab_size > 1:
                x += repeat(Input(TYPES, 1), width) * derived(types, lambda rows: rows[1] - rows[0], width)
        table = derived(places, lambda rows: rows[config.first_position :], config.reach, width)
        return self._blocks.norm(x + Embed(table, "position"), "embeddings.LayerNorm")

    def _layer(self, x: Op, name: str, wanted: Callable[[Op], Op]) -> Op:
        blocks, names = self._blocks, self._names
        *inward, outward = (f"{name}.attention.{part}" for part in names.attention)
        queries, keys, values = (blocks.linear(x, part, x.width) for part in inward)
        attended = wanted(self.attend(queries, keys, values))
        x = blocks.norm(blocks.linear(attended, outward, x.width) + wanted(x), f"{name}.{names.norms[0]}")
        first, second = (f"{name}.{part}" for part in names.mlp)
        return blocks.norm(blocks.mlp(x, first, second, self.config.intermediate_size) + x, f"{name}.{names.norms[1]}")
