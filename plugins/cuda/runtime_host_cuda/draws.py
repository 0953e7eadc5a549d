"""Writes a batch's draws for the sampler, launches it, and reads its results."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runtime_host.spec import COLDEST, Batch, Draw, Drawn, Sample

from .context import Context
from .feed import Tables, ints
from .kernels.sampler import MOST_LISTED, TURNS, adjust, narrow, race, report
from .steps import Buffer, Shape, cdiv, ceil_power

_CHUNK = 4096


def add_sampler(context: Context, op: Sample, logits: Buffer) -> None:
    width, feed, launch = op.logits.width, context.feed, context.steps.launch
    chunk = min(max(ceil_power(width), 256), _CHUNK)
    chunks = cdiv(width, chunk)
    feed.sources["draws"] = partial(_tables, width)
    draws, scores = feed["draws"], context.buffer(op.logits)
    peaks, masses, tops = (context.buffer(op, width=chunks) for _ in range(3))
    listed, winners = (context.buffer(op, torch.int64, chunks * each) for each in (MOST_LISTED.value, 1))
    cuts = context.buffer(op, torch.int32, 2 * (TURNS.value + 1))
    tallies = context.buffer(op, width=TURNS.value * chunks * 16)
    sizes: dict[str, Any] = {"WIDTH": width, "CHUNK": chunk, "CHUNKS": chunks, "num_warps": 8}

    def grid(table: str, chunks: int, shape: Shape) -> tuple[int, int]:
        return shape[table] and shape["draws"], chunks

    every = partial(grid, "draws", chunks)
    launch(
        adjust,
        every,
        draws,
        feed.data("masks"),
        feed.data("edits"),
        logits,
        scores,
        peaks,
        masses,
        tops,
        listed,
        cuts,
        **sizes,
    )
    for table in ("top_k", "top_p"):
        for turn in range(TURNS.value + 1):
            some = partial(grid, table, chunks if turn < TURNS.value else 1)
            launch(
                narrow, some, feed[table], draws, scores, tops, tallies, cuts, turn, BY_MASS=table == "top_p", **sizes
            )
    launch(race, every, draws, scores, tops, cuts, winners, **sizes)
    launch(
        report,
        partial(grid, "draws", 1),
        draws,
        logits,
        peaks,
        masses,
        listed,
        winners,
        context.results,
        WIDTH=width,
        CHUNKS=chunks,
    )


def _tables(width: int, batch: Batch) -> Tables:
    records, masks, edits, edited = [], [ints(())], [np.empty((0, 4))], 0
    top_k, top_p, words = [], [], cdiv(width, 32)
    for pick, draw in enumerate(batch.draws):
        sampling, first_edit, mask = draw.sampling, edited, -1
        greedy = sampling.temperature < COLDEST or draw.token is not None
        if draw.mask is not None:
            mask = words * (len(masks) - 1)
            masks.append(draw.mask[:words])
        if draw.token is None and (sampling.logit_bias or sampling.penalised):
            edits.append(_edits(draw))
            edited += len(edits[-1])
        if not greedy and 0 < sampling.top_k < width:
            top_k.append(pick)
        if not greedy and sampling.top_p < 1:
            top_p.append(pick)
        records.append((
            draw.key & 0xFFFFFFFF, draw.key >> 32, -1 if greedy else 1 / sampling.temperature,
            min(sampling.top_k, width), sampling.top_p, sampling.min_p, draw.alternatives or 0,
            -1 if draw.token is None else draw.token, mask, first_edit, edited, sampling.repetition_penalty,
        ))  # fmt: skip
    return {
        "draws": np.array(records, np.float64),
        "masks": np.concatenate(masks),
        "edits": np.concatenate(edits),
        "top_k": ints(top_k),
        "top_p": ints(top_p),
    }


def _edits(draw: Draw) -> NDArray[np.float64]:
    """One record for each token that has a bias or is in the history."""
    sampling, biases = draw.sampling, np.array(draw.sampling.logit_bias, np.float64).reshape(-1, 2)
    tokens, index = np.unique(np.concatenate([biases[:, 0], draw.history]), return_inverse=True)
    biased, seen = np.split(index, [len(biases)])
    edits = np.zeros((len(tokens), 4))
    edits[:, 0], edits[biased, 1], edits[seen, 2] = tokens, biases[:, 1], 1
    counts = np.bincount(seen[draw.reply_start :], minlength=len(tokens))
    edits[:, 3] = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    return edits


def read_results(draws: Sequence[Draw], results: NDArray[np.int32]) -> list[Drawn]:
    def reported(row: NDArray[np.int32], count: int) -> Drawn:
        first, *others = zip(row[::2].tolist(), row.view(np.float32)[1::2].tolist(), strict=True)
        return Drawn(*first, tuple(pair for pair in others[:count] if pair[0] >= 0))

    return [
        Drawn(token) if draw.alternatives is None or token < 0 else reported(results[pick], draw.alternatives)
        for pick, (draw, token) in enumerate(zip(draws, results[:, 0].tolist(), strict=True))
    ]
