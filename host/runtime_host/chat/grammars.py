"""Gets handles on compiled grammars from a model's worker, and keeps the latest for reuse."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection

from tokenizers import Tokenizer

from runtime_host.serving import Unavailable, Worker
from runtime_host.spec import GrammarError

from .checked import RequestError

CACHED = 64
MOST_CHARACTERS = 1 << 20
DEADLINE_SECONDS = 10.0


class Grammars:
    def __init__(self, worker: Worker, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._worker, self._tokenizer, self._end_tokens = worker, tokenizer, end_tokens
        self._teaching: asyncio.Task[None] | None = None
        self._cache: OrderedDict[str, asyncio.Task[int | str]] = OrderedDict()
        """By source, with the least recently used first: a handle, or why there is none."""

    async def handle(self, lark_source: str, param: str) -> int:
        """For `Generation.grammar`. The grammar lives while this very object does, in the cache or anywhere else."""
        info = self._worker.wait().info
        if (reason := info.capability("grammars")) is not True and info.capability("schemas") is not True:
            raise RequestError(reason, param, "unsupported_parameter")
        if len(lark_source) > MOST_CHARACTERS:
            raise RequestError(f"The grammar for {param} is over {MOST_CHARACTERS} characters long.", param)
        task = self._cache.pop(lark_source, None) or asyncio.create_task(self._compile(lark_source))
        self._cache[lark_source] = task
        if len(self._cache) > CACHED:
            self._cache.popitem(last=False)
        if not task.done():  # Past the deadline it goes on, so asking again starts no second compilation.
            await asyncio.wait([task], timeout=DEADLINE_SECONDS)
        if not task.done():  # The machine may be to blame.
            message = f"Compiling the grammar for {param} took over {DEADLINE_SECONDS:g} seconds. Try again."
            raise Unavailable(message, "grammar_timeout", retry_after=1)
        if isinstance(outcome := task.result(), str):
            raise RequestError(f"Cannot compile the grammar for {param}. {outcome}", param)
        return outcome

    async def _compile(self, source: str) -> int | str:
        self._teaching = self._teaching or asyncio.create_task(self._teach())
        await self._teaching
        try:
            return await self._worker.compile(source)
        except GrammarError as error:
            return str(error)

    async def _teach(self) -> None:
        self._worker.teach(await asyncio.to_thread(self._tokenizer.to_str), self._end_tokens)
