"""Compiles grammars in the worker process, on threads beside the one that ticks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from runtime_host.routing import explain
from runtime_host.spec import Engine, GrammarError

from .wire import Compile, Returned, Teach

THREADS = 4
"""A compilation cannot be interrupted, so one that overruns must leave threads for others."""
STACK_BYTES = 64 << 20
"""Compilers recurse, and some systems give a thread only half a megabyte."""


class Compiler:
    def __init__(self, engine: Engine, send: Callable[[Returned], None], teach: Teach) -> None:
        threading.stack_size(STACK_BYTES)
        self._engine, self._send = engine, send
        self._threads = ThreadPoolExecutor(THREADS, "grammars")
        self._taught: Future[None] = self._threads.submit(engine.grammar_tokenizer, *teach)

    def start(self, command: Compile) -> None:
        self._threads.submit(self._compile, command)

    def _compile(self, command: Compile) -> None:
        try:
            self._taught.result()
            outcome: int | GrammarError = self._engine.grammar_create(command.source)
        except Exception as error:
            outcome = GrammarError(explain(error))
        self._send(Returned(command.id, outcome))
