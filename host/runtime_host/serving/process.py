"""One life of a worker process, as its host sees it."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from runtime_host.spec import LoadError, Options, available_threads

from .wire import READ_BYTES, Command, Load, Loaded, Report, Returned, Unpacker, pack

EXIT_SECONDS = 2
SAVING_SECONDS = 30
"""How long a worker that has a disk tier may take to exit."""

Receiver = Callable[[Report | Returned | None], None]
"""None is the last message, however the other end was lost."""


class Link(Protocol):
    """The way to one Engine and its scheduler, for as long as they live."""

    @property
    def pid(self) -> int | None: ...

    def load(self, load: Load) -> None:
        """Begin loading, and return at once."""

    def wait(self, seconds: float | None) -> Loaded:
        """Block until it has loaded. Raises LoadError, or TimeoutError."""

    async def connect(self, receiver: Receiver) -> None: ...

    def send(self, command: Command) -> None: ...

    def disconnect(self) -> None:
        """The receiver then gets None."""

    def close(self, kill: bool = False) -> None:
        """Block until it has ended. It needs no event loop."""


class Process(asyncio.Protocol):
    def __init__(self, options: Options) -> None:
        self._unpacker = Unpacker()
        self._exit_seconds = SAVING_SECONDS if options.cache_disk else EXIT_SECONDS
        self._loaded: Loaded | None = None
        self._transport: asyncio.Transport | None = None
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
        self.pid = self._process.pid

    def load(self, load: Load) -> None:
        self._path = load.artifact.path
        with suppress(ConnectionError):  # `wait` reports a worker that has died.
            self._socket.sendall(pack(load))

    def wait(self, seconds: float | None) -> Loaded:
        while self._loaded is None:
            self._socket.settimeout(seconds)  # Never once loaded: it would make the event loop's copy block too.
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(READ_BYTES)
            if not data:
                raise LoadError(f"The worker died while loading {self._path}, with status {self._process.wait()}.")
            for message in self._unpacker.feed(data):
                if isinstance(message, LoadError):
                    raise message
                self._loaded = message
        return self._loaded

    async def connect(self, receiver: Receiver) -> None:
        self._receiver, loop = receiver, asyncio.get_running_loop()
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket.dup())

    def send(self, command: Command) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(pack(command))

    def disconnect(self) -> None:
        if self._transport:
            self._transport.abort()

    def close(self, kill: bool = False) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        with self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(self._exit_seconds if self._loaded and not kill else 0)
            self._process.kill()

    def data_received(self, data: bytes) -> None:
        for message in self._unpacker.feed(data):
            self._receiver(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._receiver(None)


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
