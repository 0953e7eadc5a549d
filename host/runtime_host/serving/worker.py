"""The host's handle on one worker process."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from runtime_host.routing.bundles import select
from runtime_host.scheduler import Job
from runtime_host.spec import Finish, GrammarError, HostError, LoadError, Options, available_threads

from .wire import (
    READ_BYTES,
    Call,
    Cancel,
    Compile,
    Compiled,
    Free,
    Load,
    Loaded,
    Progress,
    Returned,
    Submit,
    Teach,
    Unpacker,
    pack,
)

EXIT_SECONDS = 2
SAVING_SECONDS = 30
"""How long a worker that has a disk tier may take to exit."""
log = logging.getLogger(__name__)

Listener = Callable[[Progress], None]


class Unavailable(HostError):
    """The model failed or was stopped, through no fault of the request."""

    def __init__(self, message: str | None, code: str = "model_unavailable", status: int = 503) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class _Handle(int):
    """A grammar's handle, which frees the grammar once nothing refers to it. The worker gets a plain integer."""

    free: Callable[[int], object]

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __del__(self) -> None:
        with suppress(RuntimeError):  # The event loop has closed.
            self.free(int(self))


class Worker(asyncio.Protocol):
    """It starts loading at once, so the caller can work until `wait`. After `connect`, use it on that loop."""

    def __init__(self, model: str, options: Options, backend: str | None = None, draft: str = "auto") -> None:
        self.model, self.options = model, options
        self.failure: str | None = None
        """Why it can no longer answer."""
        self.job_ids = count()
        self._listeners: dict[int, tuple[Job, Listener]] = {}
        """Each with its job, which so keeps its grammar while it waits or is preempted."""
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._unpacker = Unpacker()
        self._exit_seconds = SAVING_SECONDS if options.cache_disk else EXIT_SECONDS
        self._loaded: Loaded | None = None
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=2,  # What a plugin prints must not mix with a reply.
                pass_fds=[theirs.fileno()],
                env=_environment(options.threads or available_threads()),
                start_new_session=True,  # Ctrl-C is for the host to handle.
            )
        try:
            selection = select(model, backend, with_drafter=draft == "auto")
            self.artifact, self.bundle = selection.artifact, selection.bundle
            self.began = time.time()
            """The worker reads no file of the model before this."""
            for notice in selection.notices:
                log.warning("%s: %s", model, notice)
            load = Load(self.artifact, options, backend, self.bundle, *selection.drafting(draft))
            with suppress(ConnectionError):  # `wait` reports a worker that has died.
                self._socket.sendall(pack(load))
        except BaseException:
            self.close()
            raise

    def wait(self, seconds: float | None = None) -> Loaded:
        """Block until the model has loaded. Raises TimeoutError if that takes more than `seconds` from now."""
        while self._loaded is None:
            self._socket.settimeout(seconds)  # Never once loaded: it would make the event loop's copy block too.
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(READ_BYTES)
            if not data:
                raise LoadError(f"The worker died while loading {self.model}, with status {self._process.wait()}.")
            for message in self._unpacker.feed(data):
                if isinstance(message, LoadError):
                    raise message
                self._loaded = message
        return self._loaded

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket.dup())

    def disconnect(self) -> None:
        """Fail the jobs that are running, and refuse new ones."""
        self.failure = self.failure or f"{self.model} has been shut down."
        self._transport.abort()

    def submit(self, jobs: Sequence[tuple[Job, Listener]]) -> None:
        """Each listener hears of its job's progress, up to a finish or a cancel. Take the ids from `job_ids`."""
        if self.failure:
            raise Unavailable(self.failure)
        self._listeners.update((job.id, (job, listener)) for job, listener in jobs)
        self._send(Submit([job for job, _ in jobs]))

    def cancel(self, job_ids: Sequence[int]) -> None:
        if running := [job_id for job_id in job_ids if self._listeners.pop(job_id, None)]:
            self._send(Cancel(running))

    def teach(self, tokenizer: str, end_tokens: Collection[int]) -> None:
        """Hand over the text of a tokenizer.json, once, before any `compile`."""
        self._send(Teach(tokenizer, frozenset(end_tokens)))

    async def compile(self, source: str) -> int:
        """A handle that lasts for as long as the object does. Raises GrammarError."""
        handle: int = await self._ask(Compile(next(self.job_ids), source))
        return handle

    async def call(self, hook: str, *arguments: object) -> Any:
        """Run one of the Engine's hooks, between two ticks."""
        return await self._ask(Call(next(self.job_ids), hook, arguments))

    @property
    def jobs(self) -> list[Job]:
        """Those that have not ended."""
        return [job for job, _ in self._listeners.values()]

    def close(self) -> None:
        """End the process. It needs no event loop."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._exit_seconds if self._loaded else 0)
            self._process.kill()

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            if isinstance(message, Compiled | Returned):
                self._settle(message)
                continue
            for progress in message:
                job_id, _, _, _, finish, _ = progress
                if entry := self._listeners.pop(job_id, None) if finish else self._listeners.get(job_id):
                    entry[1](progress)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure:
            self.failure = f"The worker process of {self.model} has died."
            log.error(self.failure)
        listeners, self._listeners = self._listeners, {}
        for job_id, (_, listener) in listeners.items():
            listener((job_id, [], [], 0, Finish.ERROR, self.failure))
        while self._asked:
            self._asked.popitem()[1].set_exception(Unavailable(self.failure))

    def _ask(self, command: Compile | Call) -> asyncio.Future[Any]:
        if self.failure:
            raise Unavailable(self.failure)
        self._asked[command.ticket] = asyncio.get_running_loop().create_future()
        self._send(command)
        return asyncio.shield(self._asked[command.ticket])

    def _settle(self, message: Compiled | Returned) -> None:
        answer = self._asked.pop(message.ticket)
        match message:
            case Compiled(_, str(reason)):
                answer.set_exception(GrammarError(reason))
            case Compiled(_, outcome):
                handle, loop = _Handle(outcome), answer.get_loop()
                handle.free = lambda number: loop.call_soon_threadsafe(self._send, Free(number))
                answer.set_result(handle)
            case Returned(_, HostError() as error):
                answer.set_exception(error)
            case _:
                answer.set_result(message.outcome)

    def _send(self, command: Submit | Cancel | Teach | Compile | Free | Call) -> None:
        if not self._transport.is_closing():
            self._transport.write(pack(command))


def _environment(threads: int) -> dict[str, str]:
    """The host's import path, and thread pools that neither outgrow the CPU quota nor spin against the kernels."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        **dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
        **dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads)),
        "OMP_WAIT_POLICY": "PASSIVE",
        # Left to itself, glibc keeps the memory of the tensors that loading has freed.
        "MALLOC_MMAP_THRESHOLD_": str(2 << 20),
        "MALLOC_TRIM_THRESHOLD_": str(4 << 20),
    }
