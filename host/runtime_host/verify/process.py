"""Starts the process that runs the checks, and says what became of it."""

import os
import pickle
import secrets
import signal
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from runtime_host.spec import Graph, Options, cache_load, cache_save

from .records import Check

if TYPE_CHECKING:
    from .miniature import Miniature

PATIENCE_SECONDS = 300
"""For one check, compiling included."""
RAISED = 70
"""The exit status after an exception that is no kernel's fault."""


class Site(NamedTuple):
    """All that another process needs to open the same Device."""

    plugin: str
    backend: str
    options: Options
    target: int = 0
    """Its place in the backend's list."""


class Job(NamedTuple):
    site: Site
    seed: int
    work: Sequence[tuple["Miniature", Sequence[str]]]


class Ended(Exception):
    """The process ended before it had answered."""

    def __init__(self, status: int, last_line: str) -> None:
        self.raised = status == RAISED
        self.lasting = status not in (RAISED, -signal.SIGKILL, -signal.SIGTERM, -signal.SIGINT, -signal.SIGALRM)
        """A process that was stopped from outside, or ran out of memory or time, may fare better another day."""
        if status == -signal.SIGALRM:
            super().__init__(f"it did not finish in {PATIENCE_SECONDS} seconds")
        elif self.raised:
            super().__init__(f"it raised {last_line}")
        elif status < 0:
            super().__init__(f"it crashed ({signal.strsignal(-status)})")
        else:
            super().__init__(f"it exited with status {status} ({last_line})")


class Mishap(NamedTuple):
    listed: bool
    """Whether it came after the targets had been listed."""
    report: str


def run_checks(site: Site, work: Sequence[tuple[Graph, Sequence[str]]]) -> Generator[Check, None, None]:
    """The named checks of each Graph, in order, on fresh inputs. Raises Ended."""
    from .miniature import miniature

    seed = secrets.randbits(64)
    with closing(_answers(Job(site, seed, [(miniature(graph, seed), names) for graph, names in work]))) as answers:
        yield from islice(answers, 2, None)


def rehearse(site: Site) -> Mishap | None:
    """List and open the target in another process, in case that would end this one.

    A success is remembered until the plugin's files or the installed packages change.
    """
    module = sys.modules[site.plugin.partition(":")[0]]
    files = [Path(sysconfig.get_path("purelib")), *Path(module.__file__ or "").parent.glob("*.py")]
    key = repr((site.plugin, site.backend, site.target, os.uname(), sorted(file.stat().st_mtime_ns for file in files)))
    if cache_load("openings", key) is not None:
        return None
    with closing(_answers(Job(site, 0, ()))) as answers:
        for listed in (False, True):
            try:
                next(answers)
            except Ended as ended:
                # An exception will be raised again here, where it can be reported as it is.
                return None if ended.raised else Mishap(listed, str(ended))
    cache_save("openings", key, b"")
    return None


def _answers(job: Job) -> Generator[Check, None, None]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment["OPENBLAS_NUM_THREADS"] = "1"  # The oracle's threads would spin against the Device's.
    with tempfile.TemporaryFile() as question, tempfile.TemporaryFile() as log:
        pickle.dump(job, question, pickle.HIGHEST_PROTOCOL)
        question.seek(0)
        command = [sys.executable, "-P", "-m", __package__]
        with subprocess.Popen(command, stdin=question, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            try:
                yield from map(Check.model_validate_json, process.stdout or ())
                status = process.wait()
            finally:
                process.kill()
        log.seek(0)
        raise Ended(status, log.read().decode(errors="replace").strip().rpartition("\n")[2])
