"""A replica's side: an ordinary Worker, which takes its host's commands and keeps its news for the host."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from runtime_host.documents.files import model_files, sha256_of
from runtime_host.documents.locks import runtime_manifest
from runtime_host.scheduler import Errand, Job
from runtime_host.spec import Artifact, Options

from ..tickets import Ticket
from ..wire import Call, Cancel, Command, Compile, Free, Loaded, Progress, Report, Returned, Submit, Teach
from ..worker import Limits, Worker


class Order(NamedTuple):
    """What a replica is to load. It finds the model's files on its own machine."""

    model: str
    options: Options
    backend: str | None
    draft: str
    hang_seconds: float


class Arrival(NamedTuple):
    loaded: Loaded
    identity: Mapping[str, str]


class Bulletin(NamedTuple):
    """All that has happened since the last. The Reports' progress is in `progress`."""

    progress: list[Progress]
    reports: list[Report]
    returned: list[Returned]
    restarts: int


def identify(artifact: Artifact, loaded: Loaded) -> dict[str, str]:
    """All that decides a reply or stands in its receipt, as this machine has it, by the names that an error gives."""
    runtime, files = runtime_manifest(loaded.backend, loaded.info), model_files(artifact.path)
    return {
        "version of runtime-host": f"{runtime.version} ({runtime.source_digest[:19]})",
        **{f"version of {name}": version for name, version in runtime.packages.items()},
        "arithmetic id": loaded.info.arithmetic_id,
        **{file.name: f"sha256:{digest}" for file, digest in zip(files, sha256_of(files), strict=True)},
    }


class Relay(Worker):
    """It mends its own crashes and hangs, so a request that kills workers troubles no other replica."""

    def __init__(self, order: Order) -> None:
        self._progress: list[Progress] = []
        self._reports: list[Report] = []
        self._returned: list[Returned] = []
        self._grammars: dict[int, int] = {}
        self._news, self._told = asyncio.Event(), 0
        super().__init__(*order[:4], Limits(hang_seconds=order.hang_seconds))

    def arrive(self) -> Arrival:
        """Block until the model has loaded."""
        return Arrival(loaded := self.wait(), identify(self.artifact, loaded))

    def obey(self, command: Command) -> None:
        match command:
            case _ if self.failure:
                pass
            case Submit(work):
                jobs = [each for each in work if isinstance(each, Job)]
                self._add([Ticket(job, self._hear, reply=[*job.reply], scored=job.scored) for job in jobs])
                for errand in (each for each in work if not isinstance(each, Job)):
                    self._ask(errand).add_done_callback(partial(self._answer, errand))
            case Cancel(ids):
                self.cancel(ids)
            case Teach():
                self.teach(*command)
            case Free(handle):
                del self._grammars[handle]
            case _:
                self._ask(command).add_done_callback(partial(self._answer, command))

    async def bulletin(self) -> Bulletin | None:
        """None once it has given up. The errors of its work are then kept back, since other replicas can do it."""
        await self._news.wait()
        self._news.clear()
        bulletin = Bulletin(self._progress, self._reports, self._returned, self.restarts - self._told)
        self._progress, self._reports, self._returned, self._told = [], [], [], self.restarts
        return None if self.failure else bulletin

    def _hear(self, progress: Progress) -> None:
        self._progress.append(progress)
        self._news.set()

    def _answer(self, work: Errand | Compile | Call, answer: asyncio.Future[Any]) -> None:
        outcome = answer.exception() or answer.result()
        if isinstance(work, Compile) and isinstance(outcome, int):  # A grammar lasts as long as this object does.
            self._grammars[int(outcome)], outcome = outcome, int(outcome)
        self._returned.append(Returned(work.id, outcome))
        self._news.set()

    def _record(self, report: Report) -> None:
        super()._record(report)
        self._reports.append(report._replace(progress=[]))
        self._news.set()

    def _patrol(self) -> None:
        """While it has work it is never silent for long, even if its worker is."""
        super()._patrol()
        self._news.set()

    def _give_up(self, failure: str) -> None:
        super()._give_up(failure)
        self._news.set()
