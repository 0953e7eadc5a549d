"""The fields of config.json that decoders share. Names and defaults are those of transformers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, NonNegativeFloat, PositiveInt, model_validator

from runtime_host.spec import Nonlinearity

from .rope import Proportional, RopeParameters, Rotation, gather_rope_parameters


class Heads(NamedTuple):
    """Of a layer's keys and values."""

    number: int
    size: int


class DecoderConfig(BaseModel, allow_inf_nan=False):
    rope_defaults: ClassVar[Mapping[str, Any]] = {}
    """If these name `partial_rotary_factor`, the architecture honours it."""

    vocab_size: PositiveInt = 32000
    hidden_size: PositiveInt = 4096
    intermediate_size: PositiveInt = 11008
    num_hidden_layers: PositiveInt = 32
    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: NonNegativeFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_parameters: RopeParameters

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def layers(self) -> range:
        return range(self.num_hidden_layers)

    @property
    def activation(self) -> Nonlinearity:
        return self.hidden_act

    @property
    def reach(self) -> int:
        """The longest context that the model is meant for."""
        return self.rope_parameters.reach(self.max_position_embeddings)

    def stores(self, layer: int) -> bool:
        """Whether a layer has keys and values of its own."""
        return True

    def heads(self, layer: int) -> Heads:
        return Heads(self.kv_heads, self.head_size)

    def window(self, layer: int) -> int | None:
        """How many positions a layer attends to, if not all."""
        return None

    def rope(self, layer: int) -> Rotation | None:
        return self.rope_parameters

    def scale(self, layer: int) -> float:
        """Of the attention scores."""
        return float(self.head_size**-0.5)

    def require_each_layer(self, name: str) -> None:
        if (listed := getattr(self, name)) is not None and len(listed) != self.num_hidden_layers:
            raise ValueError(f"{name} has {len(listed)} entries for {self.num_hidden_layers} layers")

    @classmethod
    def ropes(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields that describe rope, from whichever spelling the config has."""
        return {"rope_parameters": gather_rope_parameters(fields, cls.rope_defaults)}

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if isinstance(text := fields.get("text_config"), dict):
            fields = text | ({"tie_word_embeddings": True} if fields.get("tie_word_embeddings") else {})
        defaults = {"max_position_embeddings": cls.model_fields["max_position_embeddings"].default}
        return fields | cls.ropes(defaults | fields)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads ({self.kv_heads}) does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"rope needs an even head_dim, not {self.head_size}")
        rope = self.rope_parameters
        honoured = isinstance(rope, Proportional) or "partial_rotary_factor" in self.rope_defaults
        if rope.partial_rotary_factor != 1 and not honoured:
            raise ValueError(
                f"this architecture has no partial_rotary_factor, so it cannot be {rope.partial_rotary_factor}"
            )
        return self


class WindowedConfig(DecoderConfig):
    """For architectures in which some layers attend only to the latest positions."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def slides(self, layer: int) -> bool:
        return (
            self.slides_by_default(layer) if self.layer_types is None else self.layer_types[layer] != "full_attention"
        )

    def slides_by_default(self, layer: int) -> bool:
        return True

    def window(self, layer: int) -> int | None:
        return self.sliding_window if self.slides(layer) else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        self.require_each_layer("layer_types")
        return self
