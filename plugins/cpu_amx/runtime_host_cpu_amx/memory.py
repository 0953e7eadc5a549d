"""Memory for kernels: zeroed, aligned, in huge pages where the system has them, and committed only when touched."""

import mmap
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .jit.code import LINE

SYSTEM_PAGE, HUGE_PAGE = 4 << 10, 2 << 20
_CHUNK = 256 << 20


def address(array: NDArray[Any]) -> int:
    return int(array.ctypes.data)


def reserve(size: int) -> NDArray[np.uint8]:
    """It starts a huge page, and the whole of its last one may be touched."""
    mapping = mmap.mmap(-1, size + 2 * HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has the advice, and a kernel may be built without it.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -address(whole) % HUGE_PAGE
    return whole[start : start + size]


class Arena:
    """Hands out arrays one after another, and keeps them all for as long as it lives."""

    def __init__(self) -> None:
        self._chunks: list[NDArray[np.uint8]] = []
        self._used = 0

    def array(self, count: int, dtype: DTypeLike = np.uint8, align: int = LINE) -> NDArray[Any]:
        size, start = count * np.dtype(dtype).itemsize, self._used + -self._used % align
        if not self._chunks or start + size > len(self._chunks[-1]):
            self._chunks.append(reserve(max(size, _CHUNK)))
            start = 0
        self._used = start + size
        return self._chunks[-1][start : self._used].view(dtype)

    def give_back(self, size: int) -> None:
        """The end of the last array, which has not been written to."""
        self._used -= size

    def words(self, values: Iterable[int]) -> int:
        """The address of a copy of some integers."""
        listed = list(values)
        copy = self.array(len(listed), np.int64, align=8)
        copy[:] = listed
        return address(copy)
