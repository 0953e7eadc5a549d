"""Starts a worker in place of one that has died."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime_host.spec import LoadError, Options

from .process import Link, Receiver
from .standing import Standing
from .wire import Call, Compile, Load, Loaded, Report, Returned

STILLBORN = "It dies as soon as it starts."


def same_options(options: Options, old: Loaded) -> Options:
    """Those that give the pool against which the open requests were measured."""
    if old.info.capability("state") is not True:
        return options
    return replace(options, kv_tokens=old.info.pages * old.info.page_tokens, max_lanes=old.info.max_lanes)


async def revive(
    link: Link, load: Load, old: Loaded, began: float, standing: Standing, receiver: Receiver, seconds: float
) -> None:
    """Load a worker that gives the same bits as the last, and teach it what that one knew. Raises LoadError.

    No step may take more than `seconds`. `receiver` gets all that it says from then on.
    """
    link.load(load._replace(options=same_options(load.options, old), backend=old.backend))
    new = await asyncio.to_thread(link.wait, seconds)
    if (new.info.arithmetic_id, new.info.context) != (old.info.arithmetic_id, old.info.context):
        raise LoadError("Its replies would no longer be the same, since its kernels or its context have changed.")
    if await asyncio.to_thread(_changed, load.artifact.path, began):
        raise LoadError("Its replies would no longer be the same, since its files have changed.")
    answers: asyncio.Queue[Report | Returned | None] = asyncio.Queue()
    listener: Receiver = answers.put_nowait

    async def ask(work: Compile | Call) -> Any:
        link.send(work)
        if not isinstance(answer := await asyncio.wait_for(answers.get(), seconds), Returned):
            raise LoadError(STILLBORN)
        return answer.outcome

    await link.connect(lambda message: listener(message))
    await standing.restore(link.send, ask)
    if not answers.empty():
        raise LoadError(STILLBORN)
    listener = receiver


def _changed(model: Path, since: float) -> bool:
    from runtime_host.documents.files import changed_since, model_files

    return changed_since(model_files(model), since)
