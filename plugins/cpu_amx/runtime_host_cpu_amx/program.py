"""A compiled Graph: write the batch, make one native call, read the results."""

from runtime_host.spec import Batch, Graph, Result, progress

from .buffers import Buffers
from .builder import Builder
from .feed import Feed
from .memory import SYSTEM_PAGE, Arena, address
from .picking import pick_early
from .workshop import Workshop


class CpuProgram:
    def __init__(self, graph: Graph, shop: Workshop, most_rows: int, most_picks: int) -> None:
        arena, team, self._shop = Arena(), shop.team, shop
        graph = pick_early(graph)
        self._feed = Feed(arena, most_rows, most_picks)
        self._builder = builder = Builder(shop, arena, self._feed, Buffers(arena, most_rows, most_picks))
        builder.build(graph, lambda ops: progress(ops, "Compiling kernels"))
        shop.matrices.fill()
        self._outputs = [(name, builder.result(op), op.picked) for name, op in graph.outputs.items()]
        share = -(-builder.scratch_bytes // SYSTEM_PAGE) * SYSTEM_PAGE
        scratch = arena.array(share * team.threads, align=SYSTEM_PAGE)
        self._crew = team.crew(builder.phases(), len(builder.stages), address(scratch), share)

    def __call__(self, batch: Batch, /) -> Result:
        counts, draws = self._feed.write(batch), self._builder.draws
        self._shop.committer.before_step()
        self._shop.team.run(self._crew)
        outputs = {name: rows[: counts.picks if picked else counts.rows].copy() for name, rows, picked in self._outputs}
        return Result(outputs, draws.read(batch) if draws else ())
