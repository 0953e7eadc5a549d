"""The errands that encode the tiles of running tasks. Their ids are negative, and the host never hears of them."""

from collections.abc import Collection, Sequence
from itertools import count

from runtime_host.spec import Emit, Engine, Finish, HostError, Outcome

from .tasks import Task


class Tiles:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ids = engine, count(-1, -1)
        self._open: dict[int, tuple[Task, int]] = {}
        """Each one's task, and where in its prompt the tile begins."""
        self._failures: dict[int, Emit] = {}

    def request(self, task: Task) -> None:
        """Open an errand for each tile of a newly admitted task that its seed does not cover."""
        tiles = dict(task.job.tiles)
        task.unbound = {start: next(self._ids) for start, tile in tiles.items() if start + tile.rows > task.position}
        for start, errand in task.unbound.items():
            try:
                self._engine.media_encode(errand, tiles[start], task.job.generation.namespace)
                self._open[errand] = task, start
            except HostError as error:
                self._fail(task, error)

    def errands(self, tasks: Sequence[Task]) -> list[int]:
        return [errand for task in tasks for errand in task.unbound.values() if errand in self._open]

    def finish(self, outcomes: Sequence[Outcome], ended: Collection[int]) -> list[Emit]:
        """Bind the new encodings. Returns the end of each lane whose tile has failed, unless it has `ended` already."""
        for errand, handle in outcomes:
            task, start = self._open.pop(errand)
            if isinstance(handle, int):
                self._engine.media_bind(task.job.id, handle)
                self._engine.media_release(handle)
                del task.unbound[start]
            else:
                self._fail(task, handle)
        failures, self._failures = self._failures, {}
        return [emit for lane, emit in failures.items() if lane not in ended]

    def drop(self, tasks: Sequence[Task]) -> list[int]:
        """Returns the errands to cancel."""
        for errand in (errands := self.errands(tasks)):
            del self._open[errand]
        return errands

    def _fail(self, task: Task, error: object) -> None:
        self._failures[task.job.id] = Emit(task.job.id, finish=Finish.ERROR, error=str(error))
