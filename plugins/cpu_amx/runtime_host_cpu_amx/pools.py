"""The pages of a state space."""

import numpy as np

from runtime_host.spec import KVSpace, LoadError, StateSpace

from .jit.isa import Isa
from .kernels.heads import CodedHeads, Heads, PlainHeads
from .memory import address, reserve


class Pool:
    """A page is contiguous, so memory is committed a page at a time."""

    def __init__(self, space: StateSpace, isa: Isa) -> None:
        self.space, self._isa = space, isa
        if isinstance(space, KVSpace):
            self.heads = _heads(space)
            head_bytes, count = self.heads.head_bytes(isa), space.layers * space.heads
            self.layer_bytes = space.heads * head_bytes
            # With a stride of a large power of two, one head's pages would all compete for the same cache sets.
            self.page_bytes = (count + (count % 4 == 0)) * head_bytes
        else:
            self.layer_bytes = space.width * 4
            self.page_bytes = space.layers * self.layer_bytes
        self.base = np.zeros(1, np.int64)
        """The address of page 0. Programs are built before there is one."""
        self.pages, self.address = np.zeros((0, 0), np.uint8), 0
        self.wanted = self.committed = 0
        """How many bytes from its start have been used, and how many are backed by memory."""

    def allocate(self, pages: int) -> None:
        self.pages = reserve(pages * self.page_bytes).reshape(pages, self.page_bytes)
        self.wanted = self.committed = 0
        self.base[0] = self.address = address(self.pages)

    def read(self, page: int) -> bytes:
        return bytes(self.pages[page].data)

    def write(self, page: int, content: bytes) -> None:
        self.pages[page] = np.frombuffer(content, np.uint8)
        if isinstance(self.space, KVSpace):  # Stale values get a weight of zero, so they must be finite.
            form = self.heads.forms(self._isa)[1]
            start, dtype = form.floats
            values = self.pages[page].reshape(-1, self.heads.head_bytes(self._isa))[
                :, self.heads.key_bytes(self._isa) :
            ]
            numbers = values.reshape(len(values), -1, form.block_bytes)[..., start:].view(f"u{dtype.itemsize}")
            exponent = np.array(np.inf, dtype).view(numbers.dtype)
            numbers[numbers & exponent == exponent] = 0


def _heads(space: KVSpace) -> Heads:
    if space.codecs:
        return CodedHeads(space.codecs, space.heads, space.head_size)
    if space.format not in ("f32", "f16", "bf16", "q8_0"):
        raise LoadError(f"cpu_amx cannot keep keys and values in {space.format}.")
    return PlainHeads(space.format, space.heads, space.head_size)
