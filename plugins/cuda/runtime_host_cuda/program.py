"""Runs steps: one copy to the GPU, one CUDA graph, and one copy back."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from runtime_host.spec import Batch, Graph, Result, Scan

from .builder import Builder
from .draws import read_results
from .kernels.sampler import REPORT
from .matrices import FEWEST_ROWS
from .steps import Shape, cdiv, ceil_power
from .workshop import Workshop

_MOST_GRAPHS = 256


class CudaProgram:
    def __init__(self, graph: Graph, shop: Workshop, most_rows: int, most_picks: int, captures: bool) -> None:
        self._shop, self._built = shop, Builder(graph, shop, most_rows, max(most_picks, 1))
        self._captures = captures and not any(isinstance(op, Scan) for op in graph.ops)
        self._graphs: OrderedDict[tuple[int, ...], Callable[[], None] | None] = OrderedDict()
        self._moves = (0, 0)
        shop.gpu.prepare(self._warm_up)

    def __call__(self, batch: Batch, /) -> Result:
        return self.start(batch)()

    def start(self, batch: Batch, /) -> Callable[[], Result]:
        built, gpu, draws = self._built, self._shop.gpu, batch.draws
        rows = sum(segment.rows for segment in batch.segments)
        if rows > built.most["rows"] or len(batch.picks) > built.most["picks"]:
            raise ValueError(f"a batch of {rows} rows and {len(batch.picks)} picks is larger than was compiled for")
        for name, tensor in built.inputs(rows).items():
            gpu.send(batch.inputs[name], tensor)
        self._run(built.feed.write(batch))
        outputs = built.outputs(rows, len(batch.picks))
        wait = gpu.fetch([built.results.tensor.view(-1, REPORT.value)[: len(draws)], *outputs.values()])

        def finish() -> Result:
            results, *arrays = wait()
            return Result(dict(zip(outputs, (x.copy() for x in arrays), strict=True)), read_results(draws, results))

        return finish

    def _run(self, shape: Shape) -> None:
        """A Shape is launched the first time, which loads its kernels, and captured the second."""
        launches, key = partial(self._built.steps.run, shape), tuple(shape.values())
        if self._moves != (moves := (self._shop.moves, self._built.feed.moves)):
            self._graphs.clear()
            self._moves = moves
        if self._captures and key in self._graphs:
            self._graphs[key] = replay = self._graphs.pop(key) or self._shop.gpu.capture(launches)
            return replay()
        launches()
        self._graphs[key] = None
        if len(self._graphs) > _MOST_GRAPHS:
            self._graphs.popitem(last=False)

    def _warm_up(self) -> None:
        """Launch every tile that a batch could choose, so that no request waits for the compiler."""
        built = self._built
        tables, most = built.feed.write(Batch(())), {name: ceil_power(count) for name, count in built.most.items()}
        for rows in (FEWEST_ROWS << power for power in range(cdiv(max(most.values()), FEWEST_ROWS).bit_length())):
            built.steps.run({name: min(rows, most.get(name, 1)) for name in tables})
