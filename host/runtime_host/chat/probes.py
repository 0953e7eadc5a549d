"""Jobs that measure a model, and make no text."""

import asyncio
from collections.abc import Sequence

import numpy as np

from runtime_host.scheduler import Job
from runtime_host.serving import Progress, Token, Worker
from runtime_host.spec import Floats, Generation, Media, Probe


async def output_norms(
    worker: Worker,
    tokens: Sequence[int],
    layers: Sequence[int],
    namespace: str,
    tiles: Sequence[tuple[int, Media]] = (),
) -> Floats:
    """The lengths of these layers' outputs, or all layers', with a row for each position after the first."""
    rows: list[Token] = []
    ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def receive(progress: Progress) -> None:
        _, drawn, scores, _, finish, error = progress
        rows.extend(scores + drawn)
        if finish and not ended.done():
            ended.set_exception(error) if error else ended.set_result(None)

    generation = Generation(1, namespace=namespace, probe=Probe("norms", tuple(layers)))
    job = Job(next(worker.job_ids), tokens, generation, score_prompt=True, tiles=tiles)
    worker.submit([(job, receive)])
    try:
        await ended
    finally:
        worker.cancel([job.id])
    return np.array([[norm for _, norm in norms] for _, _, norms in rows], np.float32)[1:]
