"""`runtime_host.load`: the server's own path, behind blocking calls."""

import weakref
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from operator import index
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

import numpy as np
from anyio.from_thread import start_blocking_portal

from runtime_host.serving import Unavailable, Worker
from runtime_host.spec import Floats, Options

from .checked import RequestError
from .defaults import interactive_sampling
from .embeddings import EmbeddingRequest, Rank, RerankRequest, embed, rerank
from .events import Choice, Reply, Usage
from .model import Model
from .probes import output_norms
from .request import Request
from .stream import Stream
from .transcripts import Audio, Segment, Transcript
from .variants import load_adapters, load_profiles

Messages = Sequence[Mapping[str, Any]]
Prompts = str | list[int] | list[str] | list[list[int]]


class LocalModel:
    """Any number of threads may call it at once, and their requests are batched. Settings are the fields of Request."""

    def __init__(
        self, worker: Worker, chat_template: Path | None, lora: Mapping[str, str], steering: Mapping[str, Path]
    ) -> None:
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(closing(worker))
            self._model = Model(worker, chat_template)
            self._portal.call(worker.connect)
            stack.callback(self._portal.call, worker.disconnect)
            self._portal.call(load_profiles, self._model, steering)
            self._adapters = self._portal.call(load_adapters, self._model, lora)
            self._close = weakref.finalize(self, stack.pop_all().close)
        self.artifact = worker.artifact
        self.backend, self.info, self.strategy = self._model.backend, self._model.info, self._model.strategy

    def chat(self, messages: Messages, **settings: Any) -> Reply:
        return self._whole({"messages": list(messages), **settings})

    def complete(self, prompt: Prompts, **settings: Any) -> Reply:
        return self._whole({"prompt": prompt, **settings})

    def stream_chat(self, messages: Messages, **settings: Any) -> Generator[Choice, None, Usage]:
        """The reply in pieces. Closing the generator cancels the rest, and at its end it returns the usage."""
        return self._pieces({"messages": list(messages), **settings})

    def stream_complete(self, prompt: Prompts, **settings: Any) -> Generator[Choice, None, Usage]:
        return self._pieces({"prompt": prompt, **settings})

    def interactive_sampling(self) -> dict[str, Any]:
        """The settings that `run` and the console add for a model that publishes no way to cut the tail."""
        return interactive_sampling(self._model.worker)

    def embed(self, texts: str | Iterable[str] | Iterable[list[int]], **settings: Any) -> Floats:
        """A vector for one text, or a row for each of several. Settings are the fields of EmbeddingRequest."""
        inputs = [texts] if isinstance(texts, str) else list(texts)
        if not inputs and self.info.vectors:
            return np.empty((0, settings.get("dimensions") or self.info.vectors.dimensions), np.float32)
        rows: Floats = self._result(embed, EmbeddingRequest.parse(settings | {"input": inputs}))
        return rows[0] if isinstance(texts, str) else rows

    def rerank(self, query: str, documents: Iterable[str], **settings: Any) -> list[Rank]:
        """Each document's index and score, the best first. Settings are the fields of RerankRequest."""
        asked = {"query": query, "documents": documents if isinstance(documents, str) else list(documents)}
        ranks: list[Rank] = self._result(rerank, RerankRequest.parse(settings | asked))
        return ranks

    def transcribe(
        self,
        audio: Audio,
        on_segment: Callable[[Segment], object] = lambda segment: None,
        on_progress: Callable[[float, float | None], object] = lambda done, seconds: None,
        **settings: Any,
    ) -> Transcript:
        """Settings are the fields of `chat.transcription.Speech`. An exception in a callback cancels the rest."""
        from .audio import seekable  # PyAV is slow to import.
        from .transcription import Speech, Transcription

        with self._while_open(), seekable(audio) as file:
            transcription = self._portal.call(Transcription.start, self._model, file, Speech.parse(settings))
            while (segments := self._portal.call(transcription.step)) is not None:
                for segment in segments:
                    on_segment(segment)
                on_progress(transcription.done, transcription.seconds)
            return transcription.transcript

    def stage(self, tokens: Sequence[int], start: int = 0, end: int | None = None, hidden: Floats | None = None) -> Any:
        """Run the layers from `start`, given the residual stream there. Other requests wait meanwhile.

        Returns the stream as it enters layer `end`, with a row for each token; or with None, the likeliest next token.
        """
        layers = index(start), None if end is None else index(end)
        hidden = None if hidden is None else np.asarray(hidden, np.float32)
        return self._portal.call(self._model.worker.call, "forward_stage", [*map(int, tokens)], *layers, hidden)

    def output_norms(self, prompt: str | Messages) -> Floats:
        """The length of each layer's output, with a row for each of the prompt's tokens after the first."""
        model = self._model
        fields = {"prompt": prompt} if isinstance(prompt, str) else {"messages": list(prompt)}
        tokens = model.prompt_tokens(Request.parse(fields))
        return self._portal.call(output_norms, model.worker, tokens, (), model.namespace(""))

    def close(self) -> None:
        """End the worker process, and return its memory."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _result(self, work: Callable[..., Awaitable[tuple[Any, int]]], request: object) -> Any:
        """An interrupt cancels the work."""
        with self._while_open():
            future = self._portal.start_task_soon(work, self._model, request)
            try:
                return future.result()[0]
            finally:
                future.cancel()

    def _whole(self, fields: Mapping[str, Any]) -> Reply:
        with self._started(fields) as stream:
            return self._portal.call(stream.whole)

    def _pieces(self, fields: Mapping[str, Any]) -> Generator[Choice, None, Usage]:
        async def following() -> list[Choice] | None:
            return await anext(stream, None)

        with self._started(fields) as stream:
            while (choices := self._portal.call(following)) is not None:
                yield from choices
            return stream.usage

    @contextmanager
    def _started(self, fields: Mapping[str, Any]) -> Iterator[Stream]:
        name = fields.get("model")
        if not (model := self._model if name is None else self._adapters.get(name)):
            raise RequestError(f"No adapter is named {name!r}.", "model")
        with self._while_open():
            stream = self._portal.call(model.start, Request.parse({k: v for k, v in fields.items() if k != "model"}))
            try:
                yield stream
            finally:
                with suppress(RuntimeError):
                    self._portal.call(stream.close)

    @contextmanager
    def _while_open(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:  # The portal refuses calls once it is closed.
            if self._close.alive:
                raise
            raise Unavailable(self._model.worker.failure) from None


def load(
    model: str | PathLike[str],
    *,
    backend: str | None = None,
    draft: str | PathLike[str] = "auto",
    chat_template: str | PathLike[str] | None = None,
    lora: Mapping[str, str | PathLike[str]] | None = None,
    steering: Mapping[str, str | PathLike[str]] | None = None,
    **options: Any,
) -> LocalModel:
    """Load a folder or a hub id into a worker process. `options` are the fields of `runtime_host.spec.Options`."""
    worker = Worker(fspath(model), Options(**options), backend, fspath(draft))
    adapters = {name: fspath(source) for name, source in (lora or {}).items()}
    profiles = {name: Path(file) for name, file in (steering or {}).items()}
    return LocalModel(worker, None if chat_template is None else Path(chat_template), adapters, profiles)
