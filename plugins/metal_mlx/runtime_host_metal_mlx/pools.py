"""The pages of a state space.

Each layer has arrays of its own, which a step replaces. MLX makes that an update in place as long as nothing else
refers to the old array, so nothing here may outlive the step that reads it.
"""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np

from runtime_host.spec import BLOCK, PAGE_TOKENS, KVSpace, LoadError, RecurrentSpace, StateSpace

from .matrices import TYPES


class Pool:
    """Arrays of shape (heads, slots, columns). MLX commits memory at once, so they grow as pages are first used."""

    def __init__(self, layers: int, parts: Sequence[tuple[int, int, mx.Dtype]], page_slots: int, pages: int) -> None:
        """`parts` has the heads, columns and type of each of a layer's arrays."""
        self.layers = [[mx.zeros((heads, 0, width), dtype) for heads, width, dtype in parts] for _ in range(layers)]
        self.page_bytes = layers * page_slots * sum(heads * width * dtype.size for heads, width, dtype in parts)
        self._page_slots, self._most, self._pages = page_slots, pages, 0

    def reach(self, page: int) -> None:
        """Grow until there is such a page."""
        if page < self._pages:
            return
        more = min(self._most, max(page + 1, self._pages * 3 // 2)) - self._pages
        for arrays in self.layers:
            arrays[:] = [mx.pad(array, [(0, 0), (0, more * self._page_slots), (0, 0)]) for array in arrays]
            mx.eval(arrays)
            mx.clear_cache()
        self._pages += more

    def read(self, page: int) -> bytes:
        slots = self._slots(page)
        parts = [array[:, slots].flatten().view(mx.uint8) for arrays in self.layers for array in arrays]
        return np.array(mx.concatenate(parts)).tobytes()

    def write(self, page: int, content: bytes) -> None:
        slots, start = self._slots(page), 0
        mx.synchronize()
        for arrays in self.layers:
            for array in arrays:
                shape = array.shape[0], self._page_slots, array.shape[2]
                data = np.frombuffer(content, np.uint8, math.prod(shape) * array.itemsize, start)
                array[:, slots] = mx.array(data).view(array.dtype).reshape(shape)
                start += len(data)
        mx.eval(self.layers)

    def _slots(self, page: int) -> slice:
        self.reach(page)
        return slice(page * self._page_slots, (page + 1) * self._page_slots)


def pool_for(space: StateSpace, pages: int) -> Pool:
    if isinstance(space, RecurrentSpace):
        return Pool(space.layers, [(1, space.width, mx.float32)], 1, pages)
    if space.format in TYPES:
        parts = [(space.heads, space.head_size, TYPES[space.format])]
    elif space.format == "q8_0":
        parts = [(space.heads, space.head_size, mx.int8), (space.heads, space.head_size // BLOCK, mx.float16)]
    else:
        raise LoadError(f"metal_mlx keeps keys and values in f32, f16, bf16 or q8_0, not in {space.format}.")
    return Pool(space.layers, parts * 2, PAGE_TOKENS, pages)


def to_parts(x: mx.array, space: KVSpace) -> list[mx.array]:
    """Keys or values, as the space stores them."""
    if space.format in TYPES:
        return [x.astype(TYPES[space.format])]
    blocks = mx.unflatten(x.astype(mx.float32), -1, (-1, BLOCK))
    scales = blocks.abs().max(axis=-1, keepdims=True) / 127
    sizes = mx.floor(blocks.abs() * mx.where(scales == 0, 0, 1 / scales) + 0.5)
    return [(sizes * mx.sign(blocks)).astype(mx.int8).flatten(-2), scales.astype(mx.float16).squeeze(-1)]


def from_parts(parts: Sequence[mx.array]) -> mx.array:
    if len(parts) == 1:
        return parts[0]
    codes, scales = parts
    return (mx.unflatten(codes, -1, (-1, BLOCK)) * scales[..., None].astype(mx.float32)).flatten(-2)
