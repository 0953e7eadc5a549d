"""The fields of config.json that decoders share. Names and defaults are those of transformers."""

from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeFloat, PositiveInt, model_validator

from .rope import RopeParameters, gather_rope_parameters


class DecoderConfig(BaseModel, allow_inf_nan=False):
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

    def window(self, layer: int) -> int | None:
        """How many positions a layer attends to, if not all."""
        return None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, fields: dict[str, Any]) -> dict[str, Any]:
        defaults = {"max_position_embeddings": cls.model_fields["max_position_embeddings"].default}
        return fields | {"rope_parameters": gather_rope_parameters(defaults | fields)}

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError(f"num_key_value_heads ({self.kv_heads}) does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"rope needs an even head_dim, not {self.head_size}")
        return self


class WindowedConfig(DecoderConfig):
    """For architectures in which some layers attend only to the latest positions."""

    sliding_window: PositiveInt | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, layer: int) -> int | None:
        slides = self.layer_types is None or self.layer_types[layer] == "sliding_attention"
        return self.sliding_window if slides else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers")
        return self
