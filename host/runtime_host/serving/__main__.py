"""The worker process: open one Engine, then run ticks for as long as there is work."""

import gc
import os
import socket
import sys
import threading
import time
from contextlib import closing, suppress
from typing import Any

from runtime_host.routing import certify, check_engine, choose_backend, discover, explain, open_backend
from runtime_host.scheduler import Scheduler
from runtime_host.spec import Certificate, Engine, LoadError, Strategy

from .compiler import Compiler
from .wire import READ_BYTES, Cancel, Compile, Free, Loaded, Submit, Teach, Unpacker, pack

TICK_SECONDS = 0.02
"""Quick steps are grouped into ticks about this long. Every tick wakes the API process and its clients, on cores that
the kernels were using, and every request waits for the tick that is running."""
MOST_STEPS = 16


class Host:
    """The other end of the socket."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)
        self._socket = socket.socket(fileno=descriptor)
        self._unpacker = Unpacker()
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """From any thread."""
        with self._sending:
            self._socket.sendall(pack(message))

    def receive(self, wait: bool) -> list[Any]:
        """Every command that has arrived. With `wait`, sleep until there is one."""
        commands: list[Any] = []
        try:
            while data := self._socket.recv(READ_BYTES, 0 if wait and not commands else socket.MSG_DONTWAIT):
                commands += self._unpacker.feed(data)
        except BlockingIOError:
            return commands
        raise ConnectionResetError


def run(engine: Engine, scheduler: Scheduler, host: Host) -> None:
    steps = 1
    while True:
        for command in host.receive(wait=not scheduler.busy):
            match command:
                case Submit(jobs):
                    for job in jobs:
                        scheduler.submit(job)
                case Cancel(ids):
                    for job_id in ids:
                        scheduler.cancel(job_id)
                case Teach():
                    compiler = Compiler(engine, host.send, command)
                case Compile():
                    compiler.start(command)
                case Free(handle):
                    engine.grammar_free(handle)
        if not scheduler.busy:
            continue
        began = time.perf_counter()
        updates = scheduler.step(steps)
        steps = min(steps + 1, max(1, int(steps * TICK_SECONDS / (time.perf_counter() - began))), MOST_STEPS)
        if updates:
            host.send(
                [
                    (
                        emit.lane,
                        [*map(tuple, emit.tokens)],
                        [*map(tuple, emit.scores)],
                        cached,
                        emit.finish and str(emit.finish),
                        emit.error,
                    )
                    for emit, cached in updates
                ]
            )


def drafting(engine: Engine, strategy: Strategy, spare: bool) -> Certificate | None:
    try:
        return certify(engine, strategy)
    except LoadError as error:
        if not spare:
            raise
        print(f"The bundle's drafter is not loaded. {explain(error)}", file=sys.stderr)
        return certify(engine, Strategy("auto"))


def main(host: Host) -> None:
    listings = discover()
    [(artifact, options, name, strategy, spare)] = host.receive(wait=True)
    try:
        backend = choose_backend(listings, artifact, name)
        engine = open_backend(backend, artifact, options)
        check_engine(engine, backend.name)
        certificate = drafting(engine, strategy, spare) if strategy else None
    except Exception as error:
        host.send(LoadError(explain(error)))
        return
    with closing(engine):
        gc.freeze()
        host.send(Loaded(backend.name, engine.describe(), certificate.name if certificate else None))
        run(engine, Scheduler(engine, certificate.slot if certificate else None), host)


def exit_with_host() -> None:
    """Standard input is a pipe that ends when the host does, however it dies and whatever the Engine is doing."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=exit_with_host, daemon=True).start()
    with suppress(ConnectionError):
        main(Host(int(sys.argv[1])))
