"""Llama, Mistral and SmolLM3."""

from typing import Any

import numpy as np

from ..checkpoint import Tensor
from .base import Conversion, transposed
from .tensors import Stored


class Llama(Conversion):
    """The converter interleaves the two halves of each query and key head, since its rope turns neighbours."""

    model_type = "llama"

    def restore(self, name: str, stored: Stored) -> Tensor:
        rows, size = stored.shape[0], self.head_size(0)
        if (".q_proj." in name or ".k_proj." in name) and 0 < size <= rows:
            stored = stored.reordered(np.add.outer(np.arange(0, rows, size), transposed(size // 2, 2)).ravel())
        return stored.tensor()


class SmolLM3(Llama):
    model_type = "smollm3"

    def config(self) -> dict[str, Any]:
        return super().config() | {"no_rope_layers": self.optional("attention.rope_pattern")}
