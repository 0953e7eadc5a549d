"""Encodes tiles, a piece in each tick, and remembers the latest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from operator import attrgetter
from typing import NamedTuple

from cachetools import LRUCache

from runtime_host.models import Model
from runtime_host.models.decoder import products
from runtime_host.models.vision import Vision
from runtime_host.spec import (
    Batch,
    Device,
    Extent,
    Floats,
    Format,
    Graph,
    HostError,
    Input,
    Media,
    Outcome,
    Segment,
    habits_of,
    pages_for,
)

from .lowering import compile_graph, rewrite

CACHE_BYTES = 64 << 20


class Encoded(NamedTuple):
    stand_ins: range
    rows: Floats


@dataclass
class _Work:
    media: Media
    namespace: str
    pieces: int = 0
    hidden: Floats | None = None

    @property
    def key(self) -> tuple[str, int]:
        return self.namespace, self.media.stand_ins.start


class Sight:
    """A piece is a run of the tower's layers that is about as much work as a tick full of prefill."""

    def __init__(self, device: Device, model: Model, vision: Vision, quantize: Format | None) -> None:
        self.vision, quantize = vision, quantize and "q8_0"  # No tower is read often enough for four bits to save time.
        self.errands: dict[int, _Work] = {}
        self.held: dict[int, Encoded] = {}
        self._handles = count(1)
        self._cache: LRUCache[tuple[str, int], Floats] = LRUCache(CACHE_BYTES, attrgetter("nbytes"))
        tower, layers = vision.tower, len(vision.tower) - 1
        self.graph = Graph({"tower": tower[-1], "connector": vision.connector})
        tick = _row_work(Graph({"out": model.hidden[-1]})) * habits_of(device).tick_rows
        pieces = min(layers, math.ceil(_row_work(Graph({"out": tower[-1]})) * vision.patches / tick))
        graphs = [
            rewrite(Graph({"out": tower[end]}), lambda op: op, {tower[start]: Input("in", tower[start].width)})
            for start, end in pairwise(layers * piece // pieces for piece in range(pieces + 1))
        ]
        self._pieces = [compile_graph(graph, device, vision.patches, 1, quantize) for graph in graphs]
        self._connector = compile_graph(Graph({"out": vision.connector}), device, vision.rows, 1, quantize)
        device.allocate(vision.scratch, pages := pages_for(vision.patches))
        self._extents = {vision.scratch.name: Extent(range(pages), vision.patches)}

    def open(self, errand: int, media: Media, namespace: str) -> None:
        side, rows = self.vision.side, self.vision.rows
        if (media.size, len(media.pixels), media.rows) != ((side, side), 3 * side * side, rows):
            raise HostError(f"A tile must have {side} by {side} pixels, and {rows} rows.")
        self.errands[errand] = _Work(media, namespace)

    def advance(self, cancels: Sequence[int], errands: Sequence[int]) -> list[Outcome]:
        """Run a piece of the first tile that is not cached, and end every errand whose tile then is."""
        for errand in cancels:
            del self.errands[errand]
        works = (self.errands[errand] for errand in errands)
        if work := next((each for each in works if each.key not in self._cache), None):
            self._run_piece(work)
        outcomes = []
        for errand in errands:
            if (rows := self._cache.get(self.errands[errand].key)) is not None:
                self.held[handle := next(self._handles)] = Encoded(self.errands.pop(errand).media.stand_ins, rows)
                outcomes.append(Outcome(errand, handle))
        return outcomes

    def _run_piece(self, work: _Work) -> None:
        vision = self.vision
        hidden = vision.patched(work.media.pixels) if work.hidden is None else work.hidden
        batch = Batch([Segment(0, vision.patches, self._extents)], inputs={"in": hidden})
        work.hidden, work.pieces = self._pieces[work.pieces](batch).outputs["out"], work.pieces + 1
        if work.pieces == len(self._pieces):
            batch = Batch([Segment(0, vision.rows, {})], inputs={"in": vision.merged(work.hidden)})
            self._cache[work.key] = self._connector(batch).outputs["out"]


def _row_work(graph: Graph) -> float:
    return sum(math.prod(weight.shape) * share for _, weight, share in products(graph))
