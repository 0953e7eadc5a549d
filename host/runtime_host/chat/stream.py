"""The events of one request, from its submission to its end."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Self

from runtime_host.scheduler import Job
from runtime_host.serving import Progress, Unavailable, Worker

from .events import Choice, Reply, Usage
from .writer import Writer

CANCELLED = "The request was cancelled."


class Stream:
    """Iterate for all that is new, as Choices of the replies that have grown; or await `whole`. Always `close` it."""

    def __init__(self, worker: Worker, writers: Sequence[Writer], priority: int = 0) -> None:
        self.writers, self.choices = writers, len(writers)
        self.on_end: list[Callable[[Stream], None]] = []
        """Each is called once, when the last reply has ended in any way."""
        self.status = "completed"
        """How it ended, once it has: or else "cancelled" or "failed"."""
        self.first_token: float | None = None
        """When it came, by `time.monotonic`."""
        self._worker = worker
        self._writers = {next(worker.job_ids): writer for writer in writers}
        self._running = set(self._writers)
        self._cached: dict[int, int] = {}
        self._cuts: dict[int, int] = {}
        self._grown: dict[int, Writer] = {}
        self.failure: Unavailable | None = None
        """Only copies are raised, since a traceback would keep this stream and its grammar alive."""
        self._news, self._ended = asyncio.Event(), asyncio.Event()
        jobs = [
            Job(job_id, prompt.tokens, each.generation, each.scores_prompt, prompt.boundaries, priority, prompt.tiles)
            for job_id, each in self._writers.items()
            for prompt in [each.prompt]
        ]
        worker.submit([(job, self._receive) for job in jobs])

    @property
    def usage(self) -> Usage:
        usage = Usage()
        for job_id, writer in self._writers.items():
            usage.completion_tokens += writer.tokens
            usage.reasoning_tokens += writer.reasoning_tokens
            if writer.generation.choice == 0:
                usage.prompt_tokens += len(writer.prompt.tokens)
                usage.cached_tokens += self._cached.get(job_id, 0)
        return usage

    def cached(self, index: int) -> int:
        """How many tokens of a choice's prompt came from the cache."""
        return self._cached.get([*self._writers][index], 0)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Choice]:
        if self._running:
            await self._news.wait()
            self._news.clear()
        grown, self._grown = self._grown, {}
        if grown or self._running:
            return [choice for writer in grown.values() for choice in writer.take()]
        if self.failure:
            raise copy(self.failure)
        raise StopAsyncIteration

    async def whole(self) -> Reply:
        await self._ended.wait()
        if self.failure:
            raise copy(self.failure)
        return Reply([writer.take(merged=True)[0] for writer in self._writers.values()], self.usage)

    def wake(self) -> None:
        """Make the iteration yield now, if only an empty list."""
        self._news.set()

    def cut(self, lengths: Mapping[int, int]) -> None:
        """Cancel these choices at exactly so many tokens, and end none by the clock. Call it before any has come."""
        for writer in self.writers:
            writer.time_limit = 0
        self._cuts = {job_id: lengths[index] for index, job_id in enumerate(self._writers) if index in lengths}
        if self._cuts:
            self.failure, self.status = Unavailable(CANCELLED), "cancelled"

    def close(self) -> None:
        """Free the lanes of the replies that have not ended."""
        self.fail(Unavailable(CANCELLED), "cancelled")

    def fail(self, failure: Unavailable, status: str = "failed") -> None:
        if self._running:
            self.failure, self.status = failure, status
            self._end(list(self._running))

    def _receive(self, progress: Progress) -> None:
        job_id, tokens, scores, cached, finish, error = progress
        if error:
            self.fail(error)
            return
        writer = self._writers[job_id]
        self._cached[job_id] = cached
        if tokens and self.first_token is None:
            self.first_token = time.monotonic()
        if scores:
            writer.score(scores)
        left = self._cuts[job_id] - writer.tokens if job_id in self._cuts else len(tokens) + 1
        writer.write(tokens[:left], finish if len(tokens) < left else None)
        if writer.has_news:
            self._grown[job_id] = writer
            self._news.set()
        if writer.finish_reason or len(tokens) >= left:
            self._end([job_id])

    def _end(self, job_ids: list[int]) -> None:
        self._worker.cancel(job_ids)
        self._running.difference_update(job_ids)
        if not self._running:
            self._ended.set()
            self._news.set()
            while self.on_end:
                self.on_end.pop()(self)
