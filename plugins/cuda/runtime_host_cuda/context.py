"""What is known while one Graph is being turned into steps."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from runtime_host.spec import Attend, Experts, Graph, KVSpace, Linear, Op, Pick, Weight

from .feed import Feed, row_tables
from .kernels.sampler import REPORT
from .matrices import TYPES, Matrix, operand_type
from .steps import Buffer, Steps
from .workshop import Workshop


class Value(NamedTuple):
    """Where an op's result lies: some columns of a buffer's rows."""

    buffer: Buffer
    stride: int
    start: int = 0
    splits: int = 1
    """With few rows, it is the sum of this many parts, each SPLIT_ROWS rows after the last."""
    step: int = 1
    """From one column to the next."""


def domain(op: Op) -> str:
    """The feed's table that has a record for each row of the op."""
    return "picks" if op.picked else "rows"


def query_type(space: KVSpace) -> torch.dtype:
    return TYPES.get(space.format, torch.float16)


class Context:
    def __init__(self, graph: Graph, shop: Workshop, most_rows: int, most_picks: int) -> None:
        self.graph, self.shop, self.most = graph, shop, {"rows": most_rows, "picks": max(most_picks, 1)}
        self.steps, self.feed = Steps(shop.gpu), Feed(shop.gpu)
        self.feed.sources["rows"] = row_tables
        self.values: dict[Op, Value] = {}
        self.results = Buffer(self.most["picks"] * REPORT.value, torch.int32)
        """What the last step drew."""
        self.readers: dict[Op, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for source in op.sources:
                self.readers[source].append(op)
        self._matrices: list[Matrix] = []

    def matrix(self, weights: Sequence[Weight], paired: bool = False, experts: int = 1) -> Matrix:
        self._matrices.append(self.shop.matrix(weights, paired, experts))
        return self._matrices[-1]

    def buffer(self, op: Op, dtype: torch.dtype = torch.float32, width: int | None = None) -> Buffer:
        """With room for the op's rows."""
        return Buffer(self.most[domain(op)] * (width or op.width), dtype)

    def result(self, op: Op, dtype: torch.dtype = torch.float32) -> Buffer:
        """A new buffer, for the next step to write the op's result to."""
        self.values[op] = Value(self.buffer(op, dtype), op.width)
        return self.values[op].buffer

    def is_output(self, op: Op) -> bool:
        return op in self.graph.outputs.values()

    def narrowest(self, op: Op) -> torch.dtype:
        """The type that every reader would round the op's result to, or else float32."""

        def wanted(reader: Op) -> torch.dtype:
            match reader:
                case Linear():
                    return operand_type(reader.weight)
                case Experts() if op is not reader.shares:
                    return operand_type(reader.gate, reader.up)
                case Attend():
                    return query_type(reader.space)
                case Pick():
                    return self.narrowest(reader)
            return torch.float32

        types = set(map(wanted, self.readers[op]))
        return types.pop() if len(types) == 1 and not self.is_output(op) else torch.float32
