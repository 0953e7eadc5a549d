"""A Worker whose Link is a fleet, so that the work of a lost replica goes on at once on the others."""

import math
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from runtime_host.routing.bundles import DRAFT_WORDS
from runtime_host.spec import Options

from ..worker import Limits, Worker
from .deployment import Cluster
from .fleet import Fleet
from .relay import Order


class Replicas(Worker):
    _link: Fleet

    def __init__(
        self, cluster: Cluster, model: str, options: Options, backend: str | None, draft: str, limits: Limits
    ) -> None:
        """Each replica watches its own worker for a hang, and the fleet watches each replica."""
        theirs = replace(options, threads=cluster.cpus)
        order = Order(_absolute(model), theirs, backend, _absolute(draft), limits.hang_seconds)
        patient = limits._replace(hang_seconds=math.inf)
        super().__init__(model, options, backend, draft, patient, lambda _: Fleet(cluster, order, self._resume))

    @property
    def replicas(self) -> int:
        return len(self._link.ready)

    def _patrol(self) -> None:
        self._link.patrol()
        super()._patrol()

    def _resume(self, ticket_ids: Collection[int]) -> None:
        self.restarts += 1
        self._take_back([self._tickets[ticket_id] for ticket_id in sorted(ticket_ids) if ticket_id in self._tickets])
        self._suspect = self._suspect if self._suspect and self._suspect.sent else None
        self._dispatch()


def _absolute(model: str) -> str:
    """A replica has another working folder. Anything but a path means the same there."""
    path = Path(model).expanduser()
    return str(path.absolute()) if model not in DRAFT_WORDS and path.exists() else model
