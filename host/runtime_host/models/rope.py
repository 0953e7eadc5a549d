"""Rotary positions. Each kind of scaling is a class, chosen by `rope_type`."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from runtime_host.spec import Angles, Floats, LoadError, Weight


class Rotation(BaseModel, allow_inf_nan=False):
    rope_theta: float = Field(10_000.0, gt=1)
    partial_rotary_factor: float = Field(1, gt=0, le=1)
    amplitude_scale: PositiveFloat = 1
    """A GGUF file's `rope.scaling.attn_factor`. It multiplies the amplitude of any kind of rope."""

    def frequencies(self, head_size: int) -> Floats:
        """Radians a position, for each pair of the columns that turn."""
        return self.spaced(max(int(head_size * self.partial_rotary_factor), 1))

    def spaced(self, columns: int) -> Floats:
        exponents = np.arange(0, columns, 2, dtype=np.float32) / columns
        return np.reciprocal(np.power(self.rope_theta, exponents, dtype=np.float64).astype(np.float32))

    def amplitude(self) -> float:
        return 1.0

    def reach(self, max_position_embeddings: int) -> int:
        """The longest context that the model is meant for."""
        return max_position_embeddings

    def angles(self, context: int, head_size: int) -> Angles:
        return Angles(Weight.of("rope", self.frequencies(head_size)), self.amplitude() * self.amplitude_scale, context)


class Default(Rotation):
    rope_type: Literal["default"]


class Proportional(Rotation):
    """Pairs and frequencies are those of the whole head, but only the first pairs turn."""

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1

    def frequencies(self, head_size: int) -> Floats:
        frequencies = self.spaced(head_size) / np.float32(self.factor)
        frequencies[int(self.partial_rotary_factor * head_size // 2) :] = 0
        return frequencies


class Divided(Rotation):
    """How a GGUF file gives Llama 3's scaling, and proportional rope: a divisor for each frequency."""

    rope_type: Literal["divided"]
    divisors: tuple[PositiveFloat, ...]

    def frequencies(self, head_size: int) -> Floats:
        if len(plain := super().frequencies(head_size)) != len(self.divisors):
            raise LoadError(f"rope has {len(plain)} frequencies, and divisors for {len(self.divisors)}")
        return np.asarray(plain / np.array(self.divisors, np.float32), np.float32)


class Interpolated(Rotation):
    """Slows each frequency by up to `factor`."""

    factor: PositiveFloat

    def slowed(self, plain: Floats) -> Floats:
        """How far each frequency moves: from 0 (kept as it is) to 1 (divided by `factor`)."""
        return np.ones_like(plain)

    def frequencies(self, head_size: int) -> Floats:
        plain = super().frequencies(head_size)
        share = self.slowed(plain).clip(0, 1)
        return np.asarray(plain / self.factor * share + plain * (1 - share), np.float32)


class Linear(Interpolated):
    rope_type: Literal["linear"]


class Llama3(Interpolated):
    rope_type: Literal["llama3"]
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat

    def slowed(self, plain: Floats) -> Floats:
        turns = plain * (self.original_max_position_embeddings / math.tau)
        return np.asarray(np.interp(turns, (self.low_freq_factor, self.high_freq_factor), (1, 0)), np.float32)

    @model_validator(mode="after")
    def _check_band(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must exceed low_freq_factor")
        return self


class Yarn(Interpolated):
    rope_type: Literal["yarn"]
    original_max_position_embeddings: PositiveInt
    attention_factor: PositiveFloat | None = None
    mscale: float = Field(0, ge=0)
    mscale_all_dim: float = Field(0, ge=0)
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True

    def slowed(self, plain: Floats) -> Floats:
        pairs = len(plain)
        # The pairs that turn beta_fast and beta_slow times over the original context bound the ramp.
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return (np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)

    def amplitude(self) -> float:
        growth = 0.1 * math.log(max(self.factor, 1))
        above, below = (self.mscale, self.mscale_all_dim) if self.mscale and self.mscale_all_dim else (1, 0)
        return self.attention_factor or (1 + growth * above) / (1 + growth * below)

    def reach(self, max_position_embeddings: int) -> int:
        """Qwen's instructions for long contexts add the scaling, and leave max_position_embeddings as it was."""
        return max(max_position_embeddings, int(self.original_max_position_embeddings * self.factor))


RopeParameters = Annotated[Default | Proportional | Divided | Linear | Llama3 | Yarn, Field(discriminator="rope_type")]


def gather_rope_parameters(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `rope_parameters` with the older `rope_scaling` and top-level fields, in transformers' precedence."""
    nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(nested, dict) or any(isinstance(value, dict) for value in nested.values()):
        raise ValueError("rope_parameters or rope_scaling must be one flat object, for all layers")
    layers = (
        defaults,
        {"rope_type": nested.get("type", "default")},
        {"original_max_position_embeddings": config["max_position_embeddings"]},
        {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")},
        nested,
        {"original_max_position_embeddings": config.get("original_max_position_embeddings")},
    )
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def split_rope_parameters(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Of a config that has `rope_parameters` for each kind of layer: the full layers' config, and the sliding ones'."""
    kinds, nested = ("full_attention", "sliding_attention"), config.get("rope_parameters") or defaults
    if not isinstance(nested, dict) or set(nested).difference(kinds):
        raise ValueError(f"rope_parameters must have one object for each of {' and '.join(kinds)}")
    return [{**config, "rope_parameters": nested.get(kind)} for kind in kinds]
