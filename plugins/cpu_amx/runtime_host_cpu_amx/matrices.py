"""Packs weights for the kernels, once for each Device."""

import numpy as np

from runtime_host.spec import BLOCK, Weight

from .forms import blocks_for, form_for
from .jit.isa import Isa
from .memory import Arena, address


class Matrices:
    def __init__(self, isa: Isa) -> None:
        self._isa, self._arena = isa, Arena()
        self._packed: dict[tuple[Weight, ...], int] = {}

    def packed(self, *weights: Weight) -> int:
        """The address of the panels of some matrices of one format and width, end to end."""
        if weights not in self._packed:
            form, blocks = form_for(self._isa, weights[0].format), blocks_for(weights[0].shape[1])
            panels = [blocks_for(weight.shape[0]) for weight in weights]
            whole = self._arena.array(sum(panels) * blocks * form.block_bytes).reshape(-1, blocks, form.block_bytes)
            for weight, part in zip(weights, np.split(whole, np.cumsum(panels)[:-1]), strict=True):
                form.pack(weight.read(), part)
            self._packed[weights] = address(whole)
        return self._packed[weights]

    def vector(self, values: Weight | float, width: int) -> int:
        array = self._arena.array(blocks_for(width) * BLOCK, np.float32)
        array[:width] = values.floats() if isinstance(values, Weight) else values
        return address(array)
