"""Mistral: Llama's shape, with a sliding window in every layer or in those that `layer_types` names."""

from pydantic import PositiveInt

from .checkpoint import Checkpoint
from .config import WindowedConfig
from .decoder import Decoder, Model


class Config(WindowedConfig):
    intermediate_size: PositiveInt = 14336
    num_key_value_heads: PositiveInt | None = 8
    max_position_embeddings: PositiveInt = 131072


def build(checkpoint: Checkpoint, context: int | None) -> Model:
    return Decoder(checkpoint, checkpoint.config(Config), context).model()
