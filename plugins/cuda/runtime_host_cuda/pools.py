"""The pages of one state space."""

import numpy as np
import torch
from torch import Tensor

from runtime_host.spec import BLOCK, PAGE_TOKENS, KVSpace, LoadError, StateSpace

from .gpu import Gpu
from .matrices import TYPES
from .steps import Place


class Pool:
    """A KV page is [layer, keys or values, head, position, column], so that a head's keys are one straight run.

    In q8_0, the scales of its blocks follow in the same order. A recurrent page is [layer, column].
    """

    def __init__(self, gpu: Gpu, space: StateSpace) -> None:
        self._gpu, self._layers = gpu, space.layers
        if not isinstance(space, KVSpace):
            self._parts = [(space.width, torch.float32)]
        else:
            count = 2 * space.heads * PAGE_TOKENS * space.head_size
            if space.format in TYPES:
                self._parts = [(count, TYPES[space.format])]
            elif space.format == "q8_0":
                self._parts = [(count, torch.int8), (count // BLOCK, torch.float16)]
            else:
                raise LoadError(
                    f"The cuda backend keeps keys and values in f32, f16, bf16 or q8_0, not {space.format}."
                )
        self.page_bytes = sum(space.layers * count * dtype.itemsize for count, dtype in self._parts)
        self._places = [[Place() for _ in self._parts] for _ in range(space.layers)]
        self.allocate(1)

    def layer(self, layer: int) -> tuple[Place, Place | None]:
        """Where a layer's values begin in page 0, and its scales if it has any."""
        values, *scales = self._places[layer]
        return values, scales[0] if scales else None

    def allocate(self, pages: int) -> None:
        self._tensors = [
            self._gpu.empty(pages * self._layers * count, dtype).zero_().view(pages, self._layers, count)
            for count, dtype in self._parts
        ]
        for layer, places in enumerate(self._places):
            for place, tensor in zip(places, self._tensors, strict=True):
                place.tensor = tensor[:, layer]

    def read(self, page: int) -> bytes:
        return b"".join(part.data for part in self._gpu.fetch(self._bytes(page))())

    def write(self, page: int, content: bytes) -> None:
        parts = self._bytes(page)
        for values, part in zip(np.split(np.frombuffer(content, np.uint8), [len(parts[0])]), parts, strict=False):
            self._gpu.send(values, part)

    def _bytes(self, page: int) -> list[Tensor]:
        return [tensor[page].view(-1).view(torch.uint8) for tensor in self._tensors]
