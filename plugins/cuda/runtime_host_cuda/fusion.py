"""Fuses all the work between two heavy kernels into one: sums of splits, residuals, norms, rope, and stores.

An op that stays within a row is not computed until something needs it in memory. Then one kernel computes it from
what is there already, and also writes the values on the way that others will read.
"""

from collections.abc import Sequence
from functools import partial
from textwrap import indent
from typing import Any

import torch

from runtime_host import spec
from runtime_host.spec import PAGE_TOKENS, Batch, Op, Store

from .context import Context, Value, domain
from .expressions import LOOKUPS, At, Expressions, jit
from .feed import Tables, ints
from .steps import Buffer, Shape, cdiv, ceil_power

_TILE = 1024
"""About how many elements a program computes."""


class Fuser:
    def __init__(self, context: Context) -> None:
        self.stores: list[Store] = []
        """Those that wait to share a kernel with the queries."""
        self._context = context

    def plain(self, *ops: Op, dtype: torch.dtype = torch.float32) -> list[Buffer]:
        """Buffers that hold just the ops' rows. Every store has been made by then."""
        stores, self.stores, known = self.stores, [], self._context.values
        found = {op: known[op].buffer for op in ops if op in known and known[op][1:] == (op.width, 0, 1, 1)}
        found = {op: buffer for op, buffer in found.items() if buffer.dtype == dtype}
        missing = {op: self._context.buffer(op, dtype) for op in ops if op not in found}
        if missing or stores:
            self._launch(missing, stores)
        return [(found | missing)[op] for op in ops]

    def gate(self, function: spec.Nonlinearity) -> Any:
        """A Triton function of a tile of gates and a tile of what they scale."""
        gate, up = spec.Input("gate", 1), spec.Input("up", 1)
        code = Expressions(self._context, [], self._settle, At())
        code.names |= {(gate, At()): "gate", (up, At()): "up"}
        result = code.value(spec.Gated(function, gate, up), At())
        return jit(function, "gate, up", indent("\n".join([*code.lines, f"return {result}"]), "    "))

    def _settle(self, op: Op) -> None:
        if op not in self._context.values:
            self._launch({op: self._context.buffer(op, self._context.narrowest(op))}, [])

    def _launch(self, wanted: dict[Op, Buffer], stores: Sequence[Store]) -> None:
        """One kernel. Its grid is (tiles, jobs), and no job reads what another writes."""
        context, written = self._context, dict(wanted)
        jobs: list[tuple[Op, Store | None, int]] = [(op, None, 0) for op in wanted]
        jobs += [(op, store, half) for store in stores for half, op in enumerate((store.keys, store.values))]
        arguments: list[object] = []
        lines, tilings, widest = [], [], 0
        for index, (op, store, half) in enumerate(jobs):
            size = store.space.head_size if store else self._norm_size(op) or min(op.width, _TILE)
            runs, columns = cdiv(op.width, size), ceil_power(size)
            height, home = max(_TILE // columns, 1), At(run=0 if op.width % size else size)
            code = Expressions(context, arguments, self._settle, home)
            code.lines += [
                f"run = tl.program_id(0) * {height} + tl.arange(0, {height})[:, None]",
                f"row, within = (run // {runs}).to(tl.int64), tl.arange(0, {columns})[None, :]",
                f"live = row < tl.load({code.argument(context.feed[domain(op)])})",
                f"column = run % {runs} * {size} + within",
                "mask = live" + f" & (within < {size})" * (size < columns) + f" & (column < {op.width})",
            ]
            x = code.value(op, home)
            if store:
                self._keep(code, store, half, x)
            shared = self._shared(code, home, [op for op, at in code.names], store)
            extra = {op: context.buffer(op, context.narrowest(op)) for op in shared if op not in written}
            written |= extra
            for each, buffer in (extra if store else {op: wanted[op], **extra}).items():
                where = f"{code.argument(buffer)} + row * {op.width} + column"
                code.lines.append(f"tl.store({where}, {code.names[each, home]}, mask)")
            lines += [f"if tl.program_id(1) == {index}:", indent("\n".join(code.lines), "    ")]
            tilings.append((domain(op), runs, height))
            widest = max(widest, columns)

        def grid(shape: Shape) -> tuple[int, int]:
            return max(cdiv(shape[table] * runs, height) for table, runs, height in tilings), len(tilings)

        kernel = jit("rows", ", ".join(f"p{n}" for n in range(len(arguments))), indent("\n".join(lines), "    "))
        context.steps.launch(kernel, grid, *arguments, num_warps=min(max(widest // 256, 4), 16))
        for op, buffer in written.items():
            if buffer.dtype in (torch.float32, context.narrowest(op)):
                context.values.setdefault(op, Value(buffer, op.width))

    def _norm_size(self, op: Op) -> int:
        """The run of the last norm on the way to `op` that is still to be computed, or 0."""
        pending, seen = [op], {op}
        for each in pending:
            if each not in self._context.values and not isinstance(each, LOOKUPS):
                if isinstance(each, spec.RMSNorm):
                    return each.weight.shape[0]
                sources = [x for x in each.sources if x not in seen and x.width == op.width]
                seen.update(sources)
                pending += sources
        return 0

    def _shared(self, code: Expressions, home: At, inside: Sequence[Op], store: Store | None) -> list[Op]:
        """What a job computes in full, and something outside it will read."""
        context, readers = self._context, {*inside, store}
        computed = (op for op, at in code.names if at == home and op not in context.values)
        return [
            op
            for op in computed
            if not isinstance(op, LOOKUPS) and (context.is_output(op) or not readers.issuperset(context.readers[op]))
        ]

    def _keep(self, code: Expressions, store: Store, half: int, x: str) -> None:
        space, name = store.space, f"page of {store.space.name}"
        self._context.feed.sources[name] = partial(_pages, name, space.name)
        codes, scales = map(code.argument, self._context.shop.pool(space).layer(store.layer))
        page, position = code.look_up(name, At()), code.look_up("rows", At())
        slot = f"({half * space.heads} + run % {space.heads}) * {PAGE_TOKENS} + {position} % {PAGE_TOKENS}"
        slots = space.layers * 2 * space.heads * PAGE_TOKENS
        code.lines.append(
            f"keep(tl.where(mask, {x}, 0.0), {codes}, {scales}, {page}, {slot}, live, {slots}, {space.head_size})"
        )


def _pages(name: str, space: str, batch: Batch) -> Tables:
    """The page that each row is stored in."""
    pages = [
        extents[space].pages[at // PAGE_TOKENS]
        for position, rows, extents in batch.segments
        for at in range(position, position + rows)
    ]
    return {name: ints(pages)}
