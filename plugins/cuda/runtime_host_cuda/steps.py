"""A compiled Graph is a list of steps over buffers that stay where they are, so that it can be captured."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .gpu import Gpu, Grid

Shape = Mapping[str, int]
"""The length of each of the feed's tables, rounded up to a power of two. It decides every launch of a step."""
Settings = Mapping[str, object]


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def ceil_power(count: int) -> int:
    """Of two. Zero stays zero."""
    return count and 1 << (count - 1).bit_length()


class Place:
    """A kernel's argument whose memory comes later, and may move between steps."""

    tensor: Tensor


@dataclass(eq=False)
class Buffer(Place):
    """Scratch memory, which others use before its first step and after its last."""

    count: int
    dtype: torch.dtype = torch.float32


class Step(NamedTuple):
    uses: Iterable[object]
    run: Callable[[Shape], None]


class Steps:
    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._steps: list[Step] = []

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def launch(
        self, kernel: Any, grid: Callable[[Shape], Grid], *arguments: object,
        tuned: Callable[[Shape], Settings] = lambda shape: {}, **settings: object,
    ) -> None:  # fmt: skip
        """An empty grid launches nothing. `tuned` gives the settings that depend on the batch."""
        gpu = self.gpu

        def run(shape: Shape) -> None:
            if all(size := grid(shape)):
                placed = [each.tensor if isinstance(each, Place) else each for each in arguments]
                gpu.launch(kernel, size, placed, {**settings, **tuned(shape)})

        self.add(Step(arguments, run))

    def allocate(self, kept: Iterable[Buffer]) -> None:
        """Give the buffers memory. Those that are `kept` share theirs with no other."""
        own = set(kept)
        for buffer in own:
            buffer.tensor = self.gpu.empty(buffer.count, buffer.dtype)
        uses = [dict.fromkeys(x for x in step.uses if isinstance(x, Buffer) and x not in own) for step in self._steps]
        last = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
        spare: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for index, buffers in enumerate(uses):
            for buffer in buffers:
                if not hasattr(buffer, "tensor"):
                    alike = spare[buffer.count, buffer.dtype]
                    buffer.tensor = alike.pop() if alike else self.gpu.empty(buffer.count, buffer.dtype)
            for buffer in buffers:
                if last[buffer] == index:
                    spare[buffer.count, buffer.dtype].append(buffer.tensor)

    def run(self, shape: Shape) -> None:
        for step in self._steps:
            step.run(shape)
