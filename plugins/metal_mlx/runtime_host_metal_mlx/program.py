"""Runs a Graph. Each op becomes a function of its sources' arrays, and a step calls them in order."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from runtime_host import spec
from runtime_host.spec import Batch, Graph, Op, Result, StateSpace, Weight

from . import attention, functions, recurrent
from .matrices import Matrices, Pairs
from .pools import Pool
from .sampler import Drawing

T = TypeVar("T")

OPS: frozenset[type[Op]] = frozenset(
    {spec.RMSNorm, spec.LayerNorm, spec.Rope, spec.Activation, spec.Gated, spec.Route, spec.Experts}
    | {spec.Adapt, spec.CausalConv, spec.GatedDelta, spec.Sample}
)
ANY_TYPE = spec.Linear, spec.Store, spec.Attend, spec.Gated, spec.Rope, spec.Pick, spec.Take
"""These take 16-bit products as they come. All other ops get float32."""
LAUNCH_OPS = 64
"""MLX is told to start after every so many ops, so that it runs the early layers while the later ones are described."""
_launch: Callable[..., None] = mx.async_eval


class Step:
    """A batch, and what several of its ops need."""

    def __init__(self, batch: Batch, inputs: Mapping[str, Any], last: Drawing | None = None) -> None:
        self.batch, self.inputs, self.last = batch, inputs, last
        self.drawing: Drawing | None = None
        self._shared: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[..., T], *arguments: Any) -> T:
        if key not in self._shared:
            self._shared[key] = make(*arguments)
        shared: T = self._shared[key]
        return shared


Kernel = Callable[..., mx.array | None]
"""Takes the Step, then an array for each of the op's sources."""


class MlxProgram:
    def __init__(self, graph: Graph, pools: Mapping[StateSpace, Pool], matrices: Matrices, fused: bool) -> None:
        self._graph, self._pools, self._matrix, self._fused = graph, pools, matrices, fused
        self._last: Drawing | None = None
        self._unfinished = 0
        self._fuse: Callable[[Any], Any] = cache(partial(mx.compile, shapeless=True) if fused else lambda plain: plain)
        self._gate = cache(functions.gate)
        last_reader = {source: op for op in graph.ops for source in op.sources}
        self._plan = [
            (op, self._kernel(op), {x for x in op.sources if last_reader[x] is op}.difference(graph.outputs.values()))
            for op in graph.ops
        ]
        writers = spec.Store, spec.Scan, spec.CausalConv, spec.GatedDelta
        self._written = [(op.space, op.layer) for op in graph.ops if isinstance(op, writers)]

    def __call__(self, batch: Batch, /) -> Result:
        return self.start(batch)()

    def start(self, batch: Batch, /) -> Callable[[], Result]:
        """The step is described while the last one runs, but launched only after it.

        A running step holds on to the pools' arrays, so MLX would copy them whole to let another write.
        """
        step, behind = Step(batch, batch.inputs, self._last), self._unfinished > 0
        if not behind:
            mx.synchronize()
        outputs = self._describe(step, None if behind else LAUNCH_OPS)
        if behind:
            mx.synchronize()
        self._last = drawing = step.drawing
        state = [self._pools[space].layers[layer] for space, layer in self._written]
        _launch(outputs, state, drawing.arrays if drawing else [])
        self._unfinished += 1

        def finish() -> Result:
            self._unfinished -= 1
            return Result({name: np.array(x) for name, x in outputs.items()}, drawing.fetch() if drawing else ())

        return finish

    def _describe(self, step: Step, launch_every: int | None = None) -> dict[str, mx.array]:
        values: dict[Op, Any] = {}
        for index, (op, kernel, spent) in enumerate(self._plan, 1):
            if op.picked and not len(step.batch.picks):
                values[op] = mx.zeros((0, op.width))
            elif isinstance(op, ANY_TYPE):
                values[op] = kernel(step, *[values[source] for source in op.sources])
            else:
                values[op] = kernel(step, *[values[source].astype(mx.float32) for source in op.sources])
            for source in spent:
                del values[source]
            if launch_every and index % launch_every == 0:
                _launch(values[op])
        return {name: values[op].astype(mx.float32) for name, op in self._graph.outputs.items()}

    def _kernel(self, op: Op) -> Kernel:
        match op:
            case spec.Input(name):
                return lambda step: mx.array(step.inputs[name])
            case spec.Embed(table, by):
                rows = self._matrix(table).rows
                return lambda step: rows(step.once(by, _tokens if by == "token" else _positions, step))
            case spec.Linear(_, weight):
                matrix = self._matrix(weight)
                return lambda step, x: matrix.product(x.astype(matrix.dtype))
            case spec.Map():
                return _map(op)
            case spec.Reduce(function, _, size):
                reduce = mx.sum if function == "add" else mx.max
                return lambda step, x: reduce(mx.unflatten(x, 1, (-1, size)), axis=2)
            case spec.Take(_, columns):
                run = slice(int(columns[0]), int(columns[0]) + len(columns))
                index = run if (np.diff(columns) == 1).all() else mx.array(columns)
                return lambda step, *parts: mx.concatenate(list(parts), axis=1)[:, index]
            case spec.Pick():
                return lambda step, x: x[step.once("picks", _picks, step.batch)]
            case spec.Store():
                return partial(self._store, op)
            case spec.Attend():
                return partial(self._attend, op)
            case spec.Scan():
                return partial(self._recur, op, MlxProgram(op.body, self._pools, self._matrix, self._fused)._scan)
            case spec.CausalConv():
                return partial(self._recur, op, partial(recurrent.convolve, _floats(op.weight)))
            case spec.GatedDelta():
                return partial(self._recur, op, partial(recurrent.gated_delta, op))
            case spec.RMSNorm(_, weight, epsilon):
                scale = _floats(weight)
                return lambda step, x: mx.fast.rms_norm(x.reshape(-1, len(scale)), scale, epsilon).reshape(x.shape)
            case spec.LayerNorm(_, weight, bias, epsilon):
                scale, shift = _floats(weight), _floats(bias) if bias else None
                return lambda step, x: mx.fast.layer_norm(x, scale, shift, epsilon)
            case spec.Rope():
                return partial(self._rope, op)
            case spec.Activation(activation):
                activate = self._fuse(functions.ACTIVATIONS[activation])
                return lambda step, x: activate(x)
            case spec.Gated(activation):
                gated = self._fuse(self._gate(activation))
                return lambda step, x, up: gated(x, up)
            case spec.Route():
                return lambda step, logits: functions.route(op, logits)
            case spec.Experts(activation):
                gated, matrices = self._fuse(self._gate(activation)), [*map(self._matrix, (op.gate, op.up, op.down))]
                return lambda step, x, shares: functions.mix_experts(op.count, gated, matrices, x, shares)
            case spec.Adapt():
                pairs = Pairs(op)
                return lambda step, product, x, choice: pairs.adapt(product, x, choice)
            case spec.Sample():
                return _sample
        raise spec.Unsupported(f"metal_mlx has no kernel for {type(op).__name__}")

    def _store(self, op: spec.Store, step: Step, keys: mx.array, values: mx.array) -> None:
        pool = self._pools[op.space]
        slots = step.once(op.space, attention.written_slots, step.batch.segments, op.space, pool)
        attention.store(op, pool, slots, keys, values)

    def _attend(self, op: spec.Attend, step: Step, queries: mx.array, stored: None = None) -> mx.array:
        pool = self._pools[op.space]
        sight = step.once((op.space, op.causal, op.window), attention.look, step.batch.segments, op, pool)
        return attention.attend(op, pool, sight, queries, self._fused)

    def _recur(
        self, op: spec.Scan | spec.CausalConv | spec.GatedDelta, advance: recurrent.Advance, step: Step, *rows: mx.array
    ) -> mx.array:
        pool = self._pools[op.space]
        course = step.once(op.space, recurrent.plan_runs, step.batch.segments, op.space, pool)
        return recurrent.recur(advance, pool.layers[op.layer][0], course, rows)

    def _scan(self, state: mx.array, inputs: Sequence[mx.array]) -> tuple[mx.array, mx.array]:
        """Run this program as the body of a Scan."""
        results = []
        for row in range(inputs[0].shape[1]):
            named = {"state": state} | {str(index): x[:, row] for index, x in enumerate(inputs)}
            outputs = self._describe(Step(Batch(()), named))
            state = outputs["state"]
            results.append(outputs["out"])
        return mx.stack(results, axis=1), state

    def _rope(self, op: spec.Rope, step: Step, x: mx.array, angles: mx.array) -> mx.array:
        heads, turning = mx.unflatten(x, 1, (-1, op.head_size)), op.angles.width
        pairs = mx.unflatten(heads[..., :turning], 2, (2, -1))
        spread = step.once(op.angles, functions.spread_angles, angles)
        turned: mx.array = self._fuse(functions.turn)(pairs, pairs[:, :, ::-1], *spread)
        if turning < op.head_size:
            turned = mx.concatenate([turned.flatten(2), heads[..., turning:]], axis=2)
        return turned.flatten(1)


def _floats(weight: Weight) -> mx.array:
    return mx.array(weight.floats())


def _tokens(step: Step) -> mx.array:
    """Those that the last step has yet to draw are taken from its array, so nothing waits for it."""
    tokens = np.array(step.batch.tokens, np.int32)
    if step.last is None or tokens.min() >= 0:
        return mx.array(tokens)
    drawn = step.last.tokens[mx.array(np.maximum(~tokens, 0))]
    return mx.maximum(mx.where(mx.array(tokens) < 0, drawn, mx.array(tokens)), 0)


def _picks(batch: Batch) -> mx.array:
    return mx.array(np.array(batch.picks, np.int32))


def _positions(step: Step) -> mx.array:
    return mx.array([each.position + row for each in step.batch.segments for row in range(each.rows)])


def _map(op: spec.Map) -> Kernel:
    function = functions.MAPS[op.function]
    fixed = [None if isinstance(x, Op) else _floats(x) if isinstance(x, Weight) else float(x) for x in op.operands]

    def run(step: Step, *sources: mx.array) -> mx.array:
        given = iter(sources)
        return function(*[next(given) if x is None else x for x in fixed]).astype(mx.float32)

    return run


def _sample(step: Step, logits: mx.array) -> None:
    step.drawing = Drawing(logits, step.batch.draws)
