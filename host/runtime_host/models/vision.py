"""What makes rows for a decoder out of a square tile of pixels."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from runtime_host.spec import Floats, KVSpace, Op, Size, Tiling


@dataclass(frozen=True)
class Vision:
    """A tower with a row for each patch, and a connector with a row for each square of neighbouring patches."""

    tower: tuple[Op, ...]
    """The Input of patches, and then the result of each layer."""
    connector: Op
    """It reads the Input "in"."""
    scratch: KVSpace
    side: int
    """Of a tile, in pixels."""
    patch: int
    merge: int
    """The side of a square, in patches."""
    token: int
    """What a stand-in counts as wherever a real token is needed: in penalties, scores and drafts."""
    tiling: Callable[[Size, bool], Tiling]

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2

    @property
    def rows(self) -> int:
        return self.patches // self.merge**2

    def patched(self, pixels: bytes) -> Floats:
        """The tower's Input: each patch's reds, then its greens, then its blues, from 0 to 255."""
        across = self.side // self.patch
        grid = np.frombuffer(pixels, np.uint8).reshape(across, self.patch, across, self.patch, 3)
        return grid.transpose(0, 2, 4, 1, 3).reshape(self.patches, -1).astype(np.float32)

    def merged(self, rows: Floats) -> Floats:
        """The connector's Input, from the tower's result."""
        across = self.side // self.patch // self.merge
        return rows.reshape(across, self.merge, across, -1).transpose(0, 2, 1, 3).reshape(self.rows, -1)
