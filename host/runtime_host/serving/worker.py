"""The host's handle on one worker process."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from runtime_host.routing import resolve
from runtime_host.scheduler import Job
from runtime_host.spec import Finish, HostError, LoadError, Options, Strategy, available_threads

from .wire import READ_BYTES, Cancel, Load, Loaded, Progress, Submit, Unpacker, pack

EXIT_SECONDS = 2
log = logging.getLogger(__name__)

Listener = Callable[[Progress], None]


class Unavailable(HostError):
    """The model failed or was stopped, through no fault of the request."""


class Worker(asyncio.Protocol):
    """It starts loading at once, so the caller can work until `wait`. After `connect`, use it on that loop."""

    def __init__(self, model: str, options: Options, backend: str | None = None, draft: str = "auto") -> None:
        self.model = model
        self.failure: str | None = None
        """Why it can no longer answer."""
        self.job_ids = count()
        self._listeners: dict[int, Listener] = {}
        self._unpacker = Unpacker()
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
            self.artifact = resolve(model)
            with suppress(ConnectionError):  # `wait` reports a worker that has died.
                self._socket.sendall(pack(Load(self.artifact, options, backend, _strategy(draft))))
        except BaseException:
            self.close()
            raise

    def wait(self) -> Loaded:
        """Block until the model has loaded."""
        while self._loaded is None:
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
        self._listeners.update((job.id, listener) for job, listener in jobs)
        self._send(Submit([job for job, _ in jobs]))

    def cancel(self, job_ids: Sequence[int]) -> None:
        if running := [job_id for job_id in job_ids if self._listeners.pop(job_id, None)]:
            self._send(Cancel(running))

    def close(self) -> None:
        """End the process. It needs no event loop."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS if self._loaded else 0)
            self._process.kill()

    def data_received(self, data: bytes) -> None:
        for tick in self._unpacker.feed(data):
            for progress in tick:
                job_id, _, _, _, finish, _ = progress
                if listener := self._listeners.pop(job_id, None) if finish else self._listeners.get(job_id):
                    listener(progress)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.failure:
            self.failure = f"The worker process of {self.model} has died."
            log.error(self.failure)
        listeners, self._listeners = self._listeners, {}
        for job_id, listener in listeners.items():
            listener((job_id, [], [], 0, Finish.ERROR, self.failure))

    def _send(self, command: Submit | Cancel) -> None:
        if not self._transport.is_closing():
            self._transport.write(pack(command))


def _strategy(draft: str) -> Strategy | None:
    named = {"off": None, "auto": Strategy("auto"), "lookup": Strategy("prompt_lookup"), "self": Strategy("self_draft")}
    return named[draft] if draft in named else Strategy("draft_model", resolve(draft))


def _environment(threads: int) -> dict[str, str]:
    """The host's import path, and thread pools that neither outgrow the CPU quota nor spin against the kernels."""
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        **dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1"),
        **dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(threads)),
        "OMP_WAIT_POLICY": "PASSIVE",
    }
