"""The Engine of a model that embeds or reranks. A step packs the passages of many errands end to end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime_host.models.bert import TYPES
from runtime_host.models.decoder import products
from runtime_host.models.embedding import POOLED, Embedding
from runtime_host.models.recipe import Mode
from runtime_host.spec import (
    PAGE_TOKENS,
    Batch,
    Device,
    EngineInfo,
    Extent,
    Floats,
    HostError,
    KVSpace,
    LoadError,
    Options,
    Outcome,
    Passage,
    Segment,
    StateSpace,
    check_passages,
    habits_of,
    hookimpl,
    pages_for,
)

from .errands import ErrandEngine
from .identity import host_digest
from .lowering import compile_graph, lower, rewrite, run_precision, spread_outliers, substitute

POOLINGS: Mapping[Mode, Callable[[Floats, int], NDArray[Any]]] = {
    "cls": lambda rows, start: rows[0],
    "lasttoken": lambda rows, start: rows[-1],
    "max": lambda rows, start: rows.max(0),
    "mean": lambda rows, start: rows.sum(0) / len(rows),
    "mean_sqrt_len_tokens": lambda rows, start: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows, start: np.average(rows, 0, np.arange(len(rows)) + start + 1),
}
"""Of one passage's rows, from the position `start`. NumPy adds rows in order, so no sum depends on the batch."""


@dataclass(eq=False)
class _Work:
    passages: Sequence[Passage]
    results: Floats
    waiting: list[int]
    """The passages that have not ended."""


@dataclass
class _Long:
    """A decoder's passage that takes several steps. There are pages for one at a time."""

    work: _Work
    number: int
    position: int = 0
    rows: list[Floats] = field(default_factory=list)


class _Piece(NamedTuple):
    work: _Work
    number: int
    positions: range


class Embedder(ErrandEngine[_Work]):
    def __init__(self, device: Device, model: Embedding, options: Options) -> None:
        if options.kv_tokens:
            raise LoadError("--kv-tokens is not for a model that embeds or reranks, which keeps nothing.")
        habits, model = habits_of(device), _with_kv(model, options)
        rows, lanes = 2 * habits.tick_rows, options.max_lanes or (2 if model.causal else 4) * habits.lanes
        precision = run_precision(model.precision, options.quantize)
        body = lower(spread_outliers(model.body) if options.quantize else model.body, device, options.quantize)
        self._whole_rows = rows if model.causal else max(rows, model.context)
        """The most in a passage that runs in one step."""
        self._body = compile_graph(body, device, self._whole_rows, self._whole_rows)
        self._head = compile_graph(model.head, device, lanes, 1)
        self._model = model
        self._long: _Long | None = None
        self._whole_pages = pages_for(self._whole_rows) + lanes
        context = self._allocate(device, lanes, options)
        kv = {space.format for space in model.spaces if isinstance(space, KVSpace)}
        job, other = ("rerank", "embeddings") if model.scores else ("embeddings", "rerank")
        refusal = f"This model is only for /v1/{job}."
        info = EngineInfo(
            arithmetic_id=f"{device.arithmetic_id}/{host_digest()}/{precision}/kv-{'+'.join(sorted(kv))}",
            capabilities={"exact": device.exact, job: True, other: refusal, "replies": refusal},
            vocabulary=model.vocabulary,
            context=context,
            max_lanes=lanes,
            tick_rows=rows,
            page_tokens=PAGE_TOKENS,
            pages=0,
            step_bytes=round(sum(weight.size * share for _, weight, share in products(body))),
            precision=precision,
            vectors=model.vectors,
        )
        super().__init__(device, info)

    @hookimpl
    def embed(self, errand: int, passages: Sequence[Passage]) -> None:
        check_passages(passages, self.info.context, self.info.vocabulary)
        results = np.empty((len(passages), self._model.vectors.dimensions), np.float32)
        self.errands[errand] = _Work(passages, results, [*range(len(passages))])

    def release(self, errand: int) -> _Work:
        if self._long and self._long.work is self.errands[errand]:
            self._long = None
        return super().release(errand)

    def advance(self, errands: Mapping[int, _Work]) -> list[Outcome]:
        if pieces := [*self._pack(errands.values())]:
            pooled = {piece: self._pooled(piece, rows) for piece, rows in zip(pieces, self._run(pieces), strict=True)}
            if ended := {piece: vector for piece, vector in pooled.items() if vector is not None}:
                batch = Batch([Segment(0, len(ended), {})], inputs={POOLED: np.stack([*ended.values()])})
                for (work, number, _), result in zip(ended, self._head(batch).outputs["result"], strict=True):
                    work.results[number] = result
                    work.waiting.remove(number)
        return [Outcome(errand, _finite(work.results)) for errand, work in errands.items() if not work.waiting]

    def _pack(self, works: Iterable[_Work]) -> Iterator[_Piece]:
        """Those of the next passages that fit. The first may be longer than a step should be, if it cannot be cut."""
        room, lanes, count = self.info.tick_rows, self.info.max_lanes, 0
        for tried, (work, number) in enumerate((each, n) for each in works for n in each.waiting):
            positions = range(len(work.passages[number].tokens))
            if len(positions) > self._whole_rows:
                self._long = long = self._long or _Long(work, number)
                its_turn = (long.work, long.number) == (work, number)
                positions = positions[long.position :][: room * its_turn]
            if positions and (len(positions) <= room or not count):
                yield _Piece(work, number, positions)
                room, count = room - len(positions), count + 1
            if room <= 0 or (count and tried + 1 >= lanes):
                return

    def _run(self, pieces: Sequence[_Piece]) -> list[Floats]:
        """Each piece's rows that the pooling reads."""
        segments: list[Segment] = []
        tokens: list[int] = []
        picks: list[range] = []
        types, page = np.zeros((self._whole_rows, 1), np.float32), 0
        for lane, (work, number, positions) in enumerate(pieces):
            passage, start, stop, row = work.passages[number], positions.start, positions.stop, len(tokens)
            whole = len(positions) == len(passage.tokens)
            first, own = (page, lane) if whole else (self._whole_pages, self.info.max_lanes)
            pages, state = range(first, first + pages_for(stop)), [own] * (len(positions) + 1)
            extents = {s.name: Extent(pages if isinstance(s, KVSpace) else state, stop) for s in self._model.spaces}
            segments.append(Segment(start, len(positions), extents))
            tokens += passage.tokens[start:stop]
            types[len(tokens) - min(passage.second, len(positions)) : len(tokens)] = 1
            wanted = self._wanted(passage)
            picks.append(range(max(wanted.start, start) - start + row, min(wanted.stop, stop) - start + row))
            page += len(pages) * whole
        batch = Batch(segments, tokens, [*chain(*picks)], inputs={TYPES: types[: len(tokens)]})
        return np.split(self._body(batch).outputs["hidden"], [*accumulate(map(len, picks[:-1]))])

    def _wanted(self, passage: Passage) -> range:
        """The positions that the pooling reads. The last layer does little for the others."""
        pooling = self._model.pooling
        positions = range(0 if pooling.include_prompt else passage.prompt, len(passage.tokens))
        if pooling.pooling_mode == ["cls"]:
            return positions[:1]
        return positions[-1:] if pooling.pooling_mode == ["lasttoken"] else positions

    def _pooled(self, piece: _Piece, rows: Floats) -> Floats | None:
        """None until the passage has ended."""
        passage = piece.work.passages[piece.number]
        if self._long and len(piece.positions) < len(passage.tokens):
            self._long.position = piece.positions.stop
            self._long.rows.append(rows)
            if piece.positions.stop < len(passage.tokens):
                return None
            rows, self._long = np.concatenate(self._long.rows), None
        start = self._wanted(passage).start
        return np.concatenate(
            [POOLINGS[mode](rows, start) for mode in self._model.pooling.pooling_mode], dtype=np.float32
        )

    def _allocate(self, device: Device, lanes: int, options: Options) -> int:
        """Make the pages, and return the context. One that the user asked for is never shortened."""
        context, spaces = self._model.context, self._model.spaces
        page_bytes = sum(device.page_bytes(space) for space in spaces if isinstance(space, KVSpace))
        share = 1 if options.context else habits_of(device).pool_share
        fitting = int(device.free_bytes() * share // (page_bytes or 1) - self._whole_pages) * PAGE_TOKENS
        if context > (fitting := max(fitting, self._whole_rows)) and options.context:
            raise LoadError(f"Free memory holds a context of {fitting} tokens. Lower --context.")
        context = min(context, fitting)
        pages = self._whole_pages + pages_for(context) * (context > self._whole_rows)
        for space in spaces:
            device.allocate(space, pages if isinstance(space, KVSpace) else lanes + 1)
        return context


def _with_kv(model: Embedding, options: Options) -> Embedding:
    def change(space: StateSpace) -> StateSpace:
        return replace(space, format=options.kv_cache or space.format) if isinstance(space, KVSpace) else space

    body = rewrite(model.body, lambda op: substitute(op, KVSpace, change))
    return replace(model, body=body, spaces=tuple(map(change, model.spaces)))


def _finite(results: Floats) -> Floats | HostError:
    return results if np.isfinite(results).all() else HostError("The model gave numbers that are not finite.")
