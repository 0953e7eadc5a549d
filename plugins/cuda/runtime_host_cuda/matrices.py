"""Lays weights out on the GPU, and chooses the tiles that multiply by them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from runtime_host.spec import BLOCK, BLOCKS, FLOAT_TYPES, Format, Weight

from .gpu import Gpu
from .kernels.linear import PANEL, STEP, TURN
from .steps import Settings, cdiv, ceil_power

TYPES: Mapping[str, torch.dtype] = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PACKED: tuple[Format, ...] = ("q8_0", "q4_0")
FEWEST_ROWS = 16
"""In a tile."""
_LEAST_SPLIT = 512
_TALLEST = 128
"""The most outputs in a tile. Each matrix is padded to a multiple."""


def held_as(*weights: Weight) -> Format:
    """Unlike formats meet in float32, which holds them all."""
    formats = {weight.format for weight in weights}
    return formats.pop() if len(formats) == 1 else "f32"


def operand_type(*weights: Weight) -> torch.dtype:
    """What rows are rounded to for a product."""
    return TYPES.get(held_as(*weights), torch.bfloat16)


def split_of(weight: Weight) -> int:
    """How many inputs are summed apart from the rest, so that one row keeps every processor reading.

    It follows from the weight's own shape, since Graphs that stack it with different others must get the same bits.
    """
    (outputs, inputs), turns = weight.shape, cdiv(weight.shape[1], TURN.value)
    splits = 1 if outputs > min(2 * inputs, 8192) else min(inputs // _LEAST_SPLIT, 4 if inputs < 8192 else 8)
    return cdiv(turns, max(splits, 1)) * int(TURN.value)


class Matrix:
    """Weights with the same inputs, one below another; or if `paired`, two whose outputs alternate."""

    def __init__(self, gpu: Gpu, weights: Sequence[Weight], paired: bool, experts: int) -> None:
        self.format, self.inputs, self._shared_bytes = held_as(*weights), weights[0].shape[1], gpu.shared_bytes
        self.outputs = sum(weight.shape[0] for weight in weights) // experts
        self.padded = cdiv(self.inputs, TURN.value) * TURN.value
        self.height = cdiv(self.outputs, _TALLEST) * _TALLEST
        self.weights, self.paired, self.experts, self.split = tuple(weights), paired, experts, split_of(weights[0])
        parts = [torch.tensor(_bytes(weight.converted(self.format).read()), device=gpu.device) for weight in weights]
        rows = (torch.stack(parts, 1) if paired else torch.cat(parts)).view(experts, self.outputs, -1)
        del parts
        values, size = BLOCKS[self.format][:2]
        rows = pad(rows, (0, (self.padded - self.inputs) // values * size, 0, self.height - self.outputs))
        steps = self.padded // (STEP.value if self.format in FLOAT_TYPES else BLOCK)
        panels = rows.view(experts * self.height // PANEL.value, PANEL.value, steps, -1).transpose(1, 2)
        self.codes: Tensor
        self.scales: Tensor | None = None
        if self.format in FLOAT_TYPES:
            self.codes = panels.contiguous().view(TYPES[self.format])
        else:
            self.codes = panels[..., 2:].contiguous().view(torch.int8)
            self.scales = panels[..., :2].contiguous().view(torch.float16)

    @property
    def settings(self) -> Settings:
        return {"FORMAT": self.format, "INPUTS": self.inputs, "PADDED": self.padded}

    def tile(self, rows: int) -> dict[str, int]:
        """The tile for about this many rows. It changes which program makes a sum, and never the sum's order."""
        most = 32 if self.format == "f32" else 64 if self.format in PACKED else 128
        rows = min(max(ceil_power(rows), FEWEST_ROWS), most)
        outputs = _TALLEST if rows > 64 else PANEL.value
        stage_bytes = (outputs + rows) * (TURN.value if self.format in PACKED else STEP.value) * 2
        stages = min(6 if rows < 64 else 4, self._shared_bytes * 3 // 4 // stage_bytes)
        return {"ROWS": rows, "OUTPUTS": outputs, "num_warps": outputs // 16, "num_stages": max(stages, 2)}


def _bytes(stored: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(stored).view(np.uint8)
