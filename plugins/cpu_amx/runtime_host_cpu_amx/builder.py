"""Turns a Graph into phases of kernel calls.

There are three fusions. Products of the same rows become one phase, and so does each run of row kernels, which then
work on a row while it is in the cache. A perceptron's first product encodes the input of its second.
A Llama layer comes to ten phases.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatchmethod
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime_host import spec
from runtime_host.spec import BLOCK, Batch, Floats, Graph, Op, Weight

from .buffers import Buffer, Buffers
from .draws import Draws
from .feed import SPARE_SLOTS, Feed
from .forms import MOST_TILE_ROWS, blocks_for, form_for
from .jit.code import LINE, WORD
from .jit.compiler import Kernel
from .kernels import adapt, experts
from .kernels import rows as row_kernels
from .kernels.attention import Attention
from .kernels.driver import Call, Phase, Recurrence
from .kernels.heads import Keep
from .kernels.linear import Activate, Encode, Lookup, Product
from .kernels.partials import Merge, Partials
from .kernels.recurrent import Delta, Filter, Walk
from .kernels.rows import Elementwise, Rows
from .kernels.sampler import Sampler
from .kernels.squeezing import PLAIN_BYTES
from .memory import Arena, address
from .perceptrons import Perceptron, perceptrons
from .workshop import Workshop


@dataclass
class Stage:
    """A Phase in the making."""

    count: int
    times: int = 1
    calls: list[Call] = field(default_factory=list)
    by_row: bool = False


class Builder:
    def __init__(self, shop: Workshop, arena: Arena, feed: Feed, buffers: Buffers) -> None:
        self._shop, self._arena, self._feed, self._buffers = shop, arena, feed, buffers
        self._records = Arena()
        """Arguments and phases, together and in the order of use."""
        self._homes: dict[Op, tuple[Buffer, int]] = {}
        self._readers: Counter[Op] = Counter()
        self._siblings: dict[tuple[Op, str], list[spec.Linear]] = defaultdict(list)
        self._updates: dict[Op, list[spec.Adapt]] = defaultdict(list)
        self._product: tuple[Stage, spec.Format, Product.Arguments] | None = None
        """The last one's stage, which an Adapt may join."""
        self._perceptrons: Mapping[Op, Perceptron] = {}
        self._encoded: dict[Op, int] = {}
        """Where those results lie that are only ever encoded."""
        self._shared: dict[tuple[str, int], int] = {}
        self._inputs: Mapping[str, Rows] = {}
        self.stages: list[Stage] = []
        self.scratch_bytes = PLAIN_BYTES
        self.draws: Draws | None = None

    def build(self, graph: Graph, watch: Callable[[Sequence[Op]], Iterable[Op]] = iter) -> None:
        self._readers.update(chain(graph.outputs.values(), *(op.sources for op in graph.ops)))
        for op in graph.ops:
            if isinstance(op, spec.Linear):
                self._siblings[op.x, op.weight.format].append(op)
            elif isinstance(op, spec.Adapt):
                self._updates[op.x].append(op)
        self._perceptrons = perceptrons(graph, self._readers)
        fused = {op for each in self._perceptrons.values() for op in each.between}
        for op in watch([op for op in graph.ops if op not in fused]):
            self._add(op)
            if not isinstance(op, spec.Map):
                self._done_with(op.sources)

    def phases(self) -> int:
        records = [Phase(s.count, s.times, self._records.words(chain(*s.calls)), len(s.calls)) for s in self.stages]
        return self._records.words(chain(*records))

    def result(self, op: Op) -> Floats:
        buffer, column = self._homes[op]
        return buffer.array[:, column : column + op.width]

    def _at(self, op: Op) -> Rows:
        if isinstance(op, spec.Input) and op.name in self._inputs:
            return self._inputs[op.name]
        buffer, column = self._homes[op]
        return buffer.rows(column)

    def _new(self, op: Op, fresh: bool = False) -> Rows:
        self._homes[op] = self._buffers.take(op.width, op.picked, self._readers[op], fresh), 0
        return self._at(op)

    def _take_over(self, op: Op, product: Op) -> bool:
        """Give `op` the columns of a product that nothing else reads, if that is what it is."""
        if alone := isinstance(product, spec.Linear) and self._readers[product] == 1:
            self._homes[op] = self._homes[product]
            self._homes[op][0].readers += self._readers[op]
        return alone

    def _done_with(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op in self._homes:
                self._buffers.read(self._homes[op][0])

    def _between_phases(self, purpose: str, size: int) -> int:
        """Memory that is written in one phase and read in the next, so that all layers can share it."""
        if (purpose, size) not in self._shared:
            self._shared[purpose, size] = address(self._arena.array(size))
        return self._shared[purpose, size]

    def _call(self, kernel: Kernel, arguments: Iterable[int]) -> Call:
        return Call(self._shop.compiler.address(kernel), self._records.words(arguments))

    def _counts(self, op: Op) -> tuple[int, int]:
        """The addresses of the number of the op's rows, and of whether there are any."""
        counts = self._feed.counts
        return (counts.picks, counts.any_picks) if op.picked else (counts.rows, counts.any_rows)

    def _by_row(self, op: Op, kernel: Kernel, *operands: Rows | int) -> None:
        count, _ = self._counts(op)
        if not (self.stages and self.stages[-1].by_row and self.stages[-1].count == count):
            self.stages.append(Stage(count, by_row=True))
        records = (operand if isinstance(operand, Rows) else Rows(operand) for operand in operands)
        self.stages[-1].calls.append(self._call(kernel, chain(*records)))

    @singledispatchmethod
    def _add(self, op: Op) -> None:
        raise NotImplementedError(f"cpu_amx has no kernel for {type(op).__name__}")

    @_add.register
    def _(self, op: spec.Input) -> None:
        if op.name not in self._inputs:
            self._new(op, fresh=True)
            array = self.result(op)

            def write(batch: Batch) -> None:
                array[: len(batch.inputs[op.name])] = batch.inputs[op.name]

            self._feed.writers.append(write)

    @_add.register
    def _(self, op: spec.Embed) -> None:
        indexes = self._feed.tokens() if op.by == "token" else self._feed.positions()
        self._by_row(
            op, Lookup(op.table.format, op.width), self._new(op), self._shop.matrices.packed(op.table), indexes
        )

    @_add.register
    def _(self, op: spec.Linear) -> None:
        if op in self._homes:
            return
        format, blocks, (rows, any_rows) = op.weight.format, blocks_for(op.x.width), self._counts(op)
        if not (encoded := self._encoded.get(op.x)):
            encoded = self._room_to_encode("encoded", op)
            self._by_row(op, Encode(format, op.x.width), encoded, self._at(op.x), rows)
        siblings, scratch = self._siblings[op.x, format], blocks * form_for(self._shop.isa, format).block_bytes
        panels = np.cumsum([0, *(blocks_for(sibling.width) for sibling in siblings)]).tolist()
        operands = rows, encoded, self._shop.matrices.packed(*(sibling.weight for sibling in siblings)), blocks
        self.stages.append(stage := Stage(any_rows, panels[-1]))
        if perceptron := self._perceptrons.get(op):
            kernel, bias = Activate(perceptron.function, perceptron.second.weight.format), perceptron.bias
            self._encoded[perceptron.second.x] = inner = self._room_to_encode("activated", perceptron.second)
            product, vector = self._shop.compiler.address(Product(format)), self._shop.matrices.vector(bias, op.width)
            arguments = kernel.Arguments(product, vector, panels[-1], inner)
            call = self._call(kernel, chain(arguments, Product.Arguments(*operands, scratch, BLOCK * 4)))
            scratch += self._height() * BLOCK * 4
        else:
            out = self._buffers.take(panels[-1] * BLOCK, op.picked, sum(self._readers[each] for each in siblings))
            self._homes |= {sibling: (out, panel * BLOCK) for sibling, panel in zip(siblings, panels, strict=False)}
            plain = Product.Arguments(*operands, *out.rows())
            self._product = stage, format, plain
            call = self._call(Product(format), plain)
        self.scratch_bytes = max(self.scratch_bytes, scratch)
        stage.calls.append(call)

    def _height(self) -> int:
        return max(self._feed.most_rows, self._feed.most_picks) + MOST_TILE_ROWS

    def _room_to_encode(self, purpose: str, op: spec.Linear) -> int:
        row_bytes = blocks_for(op.x.width) * form_for(self._shop.isa, op.weight.format).row_bytes
        return self._between_phases(purpose, self._height() * row_bytes)

    @_add.register
    def _(self, op: spec.Adapt) -> None:
        """One phase, the products' own if it can be, makes all the updates of the same rows."""
        ready = [each for each in self._updates[op.x] if self._homes.keys() >= set(each.sources)]
        if not (packed := adapt.pack(self._arena, [each for each in ready if each not in self._homes])):
            return
        rows, any_rows = self._counts(op)
        read = {self._homes[source][0].rows().address for each in packed for source in (each.x, each.choice)}
        last = self._product
        if last and last[0] is self.stages[-1] and last[2].rows == rows and last[2].out not in read:
            stage, format, plain = last
            bundles = self._records.words(adapt.Forerunner.bundles(packed.values()))
            ahead = adapt.Forerunner.Arguments(stage.times, bundles, len(op.scales), *self._at(op.choice))
            stage.calls = [self._call(Product(format, adapted=True), chain(plain, ahead))]
        else:
            self.stages.append(stage := Stage(any_rows, self._shop.team.threads))
        for each, pairs in packed.items():
            self.scratch_bytes = max(self.scratch_bytes, *(adapt.scratch_bytes(pair.rank) for pair in pairs))
            arguments = adapt.Update.Arguments(rows, stage.times, self._records.words(chain(*pairs)), len(pairs))
            operands = self._new(each), self._at(each.x), self._at(each.choice)
            stage.calls.append(self._call(adapt.Update.of(each), chain(arguments, *operands)))
            self._by_row(each, Elementwise("add", 2), operands[0], each.width, self._at(each.product), operands[0])

    @_add.register
    def _(self, op: spec.Map) -> None:
        vector = self._shop.matrices.vector
        operands = [self._at(x) if isinstance(x, Op) else vector(x, op.width) for x in op.operands]
        in_place = self._take_over(op, op.sources[0])
        self._done_with(op.sources)  # First, so that the result can take an operand's place.
        out = self._at(op) if in_place else self._new(op)
        self._by_row(op, Elementwise(op.function, len(operands)), out, op.width, *operands)

    @_add.register
    def _(self, op: spec.Activation | spec.Gated) -> None:
        operands = [self._at(x) for x in op.sources]
        self._by_row(op, Elementwise(op.function, len(operands)), self._new(op), op.width, *operands)

    @_add.register
    def _(self, op: spec.Reduce) -> None:
        self._by_row(op, row_kernels.Fold(op.function, op.width, op.size), self._new(op), self._at(op.x))

    @_add.register
    def _(self, op: spec.Take) -> None:
        if len(op.parts) == 1 and op.parts[0] in self._homes and (np.diff(op.columns) == 1).all():
            buffer, column = self._homes[op.parts[0]]
            buffer.readers += self._readers[op]
            self._homes[op] = buffer, column + int(op.columns[0])
            return
        out, start = self._new(op), 0
        for part in op.parts:
            targets = np.flatnonzero((op.columns >= start) & (op.columns < start + part.width)).astype(np.int32)
            kernel = row_kernels.Gather.widest(targets, op.columns[targets])
            targets = targets[:: kernel.lanes]
            moves = self._arena.array(2 * len(targets), np.int32)
            moves[0::2], moves[1::2] = targets, op.columns[targets] - start
            self._by_row(op, kernel, out, self._at(part), len(targets), address(moves))
            start += part.width

    @_add.register
    def _(self, op: spec.Pick) -> None:
        self._by_row(op, row_kernels.Choose(), self._new(op), op.width, *self._at(op.x), self._feed.picks())

    @_add.register
    def _(self, op: spec.RMSNorm) -> None:
        size = op.weight.shape[0]
        kernel = row_kernels.Normalise(op.width // size, size, op.epsilon)
        self._by_row(op, kernel, self._new(op), self._at(op.x), self._shop.matrices.vector(op.weight, size))

    @_add.register
    def _(self, op: spec.LayerNorm) -> None:
        vectors = (self._shop.matrices.vector(vector or 0.0, op.width) for vector in (op.weight, op.bias))
        self._by_row(op, row_kernels.Standardise(op.width, op.epsilon), self._new(op), self._at(op.x), *vectors)

    @_add.register
    def _(self, op: spec.Hadamard) -> None:
        self._by_row(op, Elementwise("hadamard", 1), self._new(op), op.width, self._at(op.x))

    @_add.register
    def _(self, op: spec.Angles) -> None:
        kernel = row_kernels.Turns(op.width // 2, op.amplitude)
        frequencies = self._shop.matrices.vector(op.frequencies, kernel.half)
        self._by_row(op, kernel, self._new(op), frequencies, self._feed.positions())

    @_add.register
    def _(self, op: spec.Rope) -> None:
        kernel = row_kernels.Rotate(op.width // op.head_size, op.head_size, op.angles.width // 2)
        self._by_row(op, kernel, self._new(op), self._at(op.x), self._at(op.angles))

    @_add.register
    def _(self, op: spec.Store) -> None:
        pool = self._shop.pool(op.space)
        layer = op.layer * pool.layer_bytes
        self._by_row(op, Keep(pool.heads), self._at(op.keys), self._at(op.values), layer, self._feed.places(pool))

    @_add.register
    def _(self, op: spec.Attend) -> None:
        pool, plan, query_heads = self._shop.pool(op.space), self._feed.attention(op), op.width // op.space.head_size
        slots, group = max(self._feed.most_rows, self._feed.most_picks) + SPARE_SLOTS, query_heads // op.space.heads
        partials = self._between_phases("partials", slots * query_heads * Partials(op.space.head_size).bytes)
        kernel = Attention(pool.heads, group, op.scale, op.causal)
        stored = address(pool.base), pool.page_bytes, op.layer * pool.layer_bytes
        words = plan.item_count, plan.items, *self._at(op.queries), *stored, partials, op.window or 2**40
        arguments = Attention.Arguments._make(words)
        self.scratch_bytes = max(self.scratch_bytes, kernel.scratch_bytes())
        self.stages.append(Stage(plan.item_count, op.space.heads, [self._call(kernel, arguments)]))
        self._by_row(op, Merge(query_heads, pool.heads), self._new(op), partials, plan.slots)

    @_add.register
    def _(self, op: spec.Scan) -> None:
        pool, feed = self._shop.pool(op.space), self._feed
        state = address(self._arena.array(blocks_for(op.space.width) * BLOCK, np.float32))
        body = Builder(self._shop, self._arena, feed, Buffers(self._arena, 0, 0))
        body._records = self._records
        body._inputs = {"state": Rows(state), **{str(index): self._at(rows) for index, rows in enumerate(op.rows)}}
        body.build(op.body)
        for name, target in (("out", self._new(op)), ("state", Rows(state))):
            result = op.body.outputs[name]
            body._by_row(result, Elementwise("copy", 1), target, result.width, body._at(result))
        calls: Sequence[Call] = body.stages[0].calls
        stored = op.layer * pool.layer_bytes, state, pool.layer_bytes
        arguments = (
            feed.counts.rows,
            feed.trail(pool).address,
            *stored,
            self._records.words(chain(*calls)),
            len(calls),
        )
        self.stages.append(Stage(feed.counts.any_rows, 1, [self._call(Recurrence(), Recurrence.Arguments(*arguments))]))

    @_add.register
    def _(self, op: spec.CausalConv) -> None:
        kernel, by_tap = Filter(*op.weight.shape), Weight.of(op.weight.name, op.weight.floats().T.ravel())
        self._recur(op, kernel, kernel.parts, self._at(op.x), Rows(self._shop.matrices.vector(by_tap, *by_tap.shape)))

    @_add.register
    def _(self, op: spec.GatedDelta) -> None:
        heads = op.rate.width
        kernel = Delta(op.key_size, op.width // heads, heads * op.key_size // op.keys.width)
        self._recur(op, kernel, heads, *map(self._at, op.sources))

    def _recur(self, op: spec.CausalConv | spec.GatedDelta, kernel: Kernel, parts: int, *operands: Rows) -> None:
        pool, feed = self._shop.pool(op.space), self._feed
        walk = Walk(feed.counts.segments, feed.spans().address, feed.trail(pool).address, op.layer * pool.layer_bytes)
        call = self._call(kernel, chain(walk, self._new(op), *operands))
        self.stages.append(Stage(feed.counts.segments, parts, [call]))

    @_add.register
    def _(self, op: spec.Route) -> None:
        self._by_row(op, experts.Choice(op.width, op.count, op.normalise), self._new(op), self._at(op.logits))

    @_add.register
    def _(self, op: spec.Experts) -> None:
        shop, number, weights = self._shop, op.shares.width, (op.gate, op.up, op.down)
        forms, (rows, _) = [form_for(shop.isa, weight.format) for weight in weights], self._counts(op)
        most = self._feed.most_picks if op.picked else self._feed.most_rows
        assign = experts.Assign(number, op.count, max(form.tile_rows for form in forms))
        slots, stride = most * op.count + number * assign.spare, blocks_for(op.width) * BLOCK * 4 + LINE
        visits = Rows(
            self._between_phases("visits", most * experts.visit_bytes(op.count)), experts.visit_bytes(op.count)
        )
        groups = self._between_phases("groups", number * len(experts.Group._fields) * WORD)
        results = self._between_phases("results", slots * stride)
        busy = address(self._arena.array(1 + number, np.int64))  # Not shared: a late thread reads it in a later layer.
        matrices = []
        for weight, form, role in zip(weights, forms, ("outer", "outer", "inner"), strict=True):
            blocks = blocks_for(weight.shape[1])
            encoded = self._between_phases(f"{role} slots in {weight.format}", slots * blocks * form.row_bytes)
            table = shop.matrices.packed(_in_whole_panels(weight, number))
            matrices.append(experts.Matrix(shop.compiler.address(Product(weight.format)), table, encoded))
        products = blocks_for(max(op.width, op.inner)) * PLAIN_BYTES
        self.scratch_bytes = max(self.scratch_bytes, products + (most + assign.spare) * 2 * BLOCK * 4)

        arguments = assign.Arguments._make((rows, *self._at(op.shares), visits.address, groups, busy))
        self.stages.append(Stage(self._records.words([1]), 1, [self._call(assign, arguments)]))  # Even with no rows.
        for format, encoded in {op.gate.format: matrices[0].encoded, op.up.format: matrices[1].encoded}.items():
            self._by_row(op, experts.Spread(format, op.width, op.count), encoded, self._at(op.x), visits)
        widen = experts.Widen(op.function, tuple(weight.format for weight in weights), op.width, op.inner)
        call = self._call(widen, chain(widen.Arguments(busy, products), *matrices))
        self.stages.append(Stage(busy, blocks_for(op.inner), [call]))
        narrow = experts.Narrow(op.down.format, op.width, op.inner)
        call = self._call(narrow, chain(narrow.Arguments(busy, results, stride), matrices[2]))
        self.stages.append(Stage(busy, blocks_for(op.width), [call]))
        self._by_row(
            op, experts.Combine(op.width, op.count), self._new(op), self._at(op.shares), visits, results, stride
        )

    @_add.register
    def _(self, op: spec.Sample) -> None:
        kernel, self.draws = Sampler(op.logits.width), Draws(self._feed, self._arena, op.logits.width)
        self.scratch_bytes = max(self.scratch_bytes, kernel.scratch_bytes())
        self._by_row(op, kernel, self.draws.answers, self._at(op.logits), self.draws.questions)


def _in_whole_panels(weight: Weight, number: int) -> Weight:
    """`number` matrices, one below another, with rows of zeros after each so that the next begins a panel."""
    rows, columns = weight.shape[0] // number, weight.shape[1]

    def read() -> NDArray[Any]:
        each = np.pad(weight.read().reshape(number, rows, -1), ((0, 0), (0, -rows % BLOCK), (0, 0)))
        return each.reshape(-1, each.shape[2])

    shape = number * blocks_for(rows) * BLOCK, columns
    return replace(weight, shape=shape, read=read, identity=None) if rows % BLOCK else weight
