"""Writes Triton source for the ops that stay within a row."""

import hashlib
import linecache
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from runtime_host import spec
from runtime_host.spec import Op, Operand, Weight

from .context import Context, Value, domain
from .kernels.linear import SPLIT_ROWS, element
from .kernels.rows import keep, sum_by_pairs, table
from .kernels.sampler import REPORT

FUNCTIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "max": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "less": "tl.where({} < {}, 1.0, 0.0)",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
    "sqrt": "tl.sqrt_rn({})",
}
LOOKUPS = (spec.Embed, spec.Take, spec.Pick)
"""They only move values, so each reader does it again."""


class At(NamedTuple):
    """The names of the variables that say which elements are wanted."""

    row: str = "row"
    column: str = "column"
    live: str = "live"
    """Which rows exist."""
    mask: str = "mask"
    run: int = 0
    """If set, each row of the tile stays within its own run of this many columns."""


@cache
def jit(name: str, parameters: str, body: str) -> Any:
    """Layers that are alike get the same source, and so share one kernel."""
    source = f"def {name}({parameters}):\n{body}\n"
    file = f"<runtime_host_cuda {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # Triton reads it from here.
    scope = {"__name__": __name__, "tl": tl} | {each.__name__: each for each in (element, keep, sum_by_pairs, table)}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


class Expressions:
    """The lines that compute one tile. `settle` gives an op a Value, by an earlier kernel."""

    def __init__(self, context: Context, arguments: list[object], settle: Callable[[Op], object], home: At) -> None:
        self.lines: list[str] = []
        self.names: dict[tuple[Op, At], str] = {}
        self._context, self._arguments, self._settle, self._home = context, arguments, settle, home
        self._lets: dict[str, str] = {}

    def let(self, expression: str) -> str:
        if expression not in self._lets:
            self._lets[expression] = f"v{len(self._lets)}"
            self.lines.append(f"{self._lets[expression]} = {expression}")
        return self._lets[expression]

    def argument(self, value: object) -> str:
        if value is None:
            return "None"
        if not any(value is known for known in self._arguments):
            self._arguments.append(value)
        return f"p{next(index for index, known in enumerate(self._arguments) if value is known)}"

    def look_up(self, name: str, at: At) -> str:
        """Each row's record in one of the feed's tables."""
        records = self.let(f"table({self.argument(self._context.feed.data(name))})[1]")
        return self.let(f"tl.load({records} + {at.row}, {at.live}, 0)")

    def value(self, op: Op, at: At) -> str:
        """A variable that holds these elements of the op, in float32."""
        if (op, at) not in self.names:
            if isinstance(op, spec.RMSNorm) and op not in self._context.values and at.run != op.weight.shape[0]:
                self._settle(op)
            stored = self._context.values.get(op)
            self.names[op, at] = self._load(op, stored, at) if stored else self._compute(op, at)
        return self.names[op, at]

    def _load(self, op: Op, stored: Value, at: At) -> str:
        column = f"{stored.start} + {at.column} * {stored.step}"
        where = self.let(f"{self.argument(stored.buffer)} + {at.row} * {stored.stride} + {column}")
        total = self.let(f"tl.load({where}, {at.mask}, 0.0).to(tl.float32)")
        for part in range(1, stored.splits):
            apart = self.let(f"tl.load({self.argument(self._context.feed[domain(op)])}) <= {SPLIT_ROWS.value}")
            offset = part * SPLIT_ROWS.value * stored.stride
            total = self.let(f"{total} + tl.load({where} + {offset}, {at.mask} & {apart}, 0.0)")
        return total

    def _compute(self, op: Op, at: At) -> str:
        match op:
            case spec.Map():
                return self.let(FUNCTIONS[op.function].format(*(self._operand(x, at) for x in op.operands)))
            case spec.RMSNorm():
                whole = self.let(f"tl.where({self._home.mask}, {self.value(op.x, self._home)}, 0.0)")
                mean = f"tl.div_rn(sum_by_pairs({whole} * {whole}, {(at.run - 1).bit_length()}), {at.run}.0)"
                scale = self.let(f"tl.div_rn(1.0, tl.sqrt_rn({mean} + {op.epsilon!r}))")
                weight = self._operand(op.weight, at._replace(column=self.let(f"{at.column} % {at.run}")))
                return self.let(f"{self.value(op.x, at)} * {scale} * {weight}")
            case spec.Rope():
                return self._rope(op, at)
            case spec.Embed():
                return self._embed(op, at)
            case spec.Take():
                return self._take(op, at)
            case spec.Pick():
                return self._elsewhere(op.x, at._replace(row=self.let(f"{self.look_up('picks', at)}.to(tl.int64)")))
        return self.value(op.lower(), at)

    def _operand(self, x: Operand, at: At) -> str:
        if isinstance(x, Op):
            return self.value(x, at)
        if isinstance(x, Weight):
            vector = self.argument(self._context.shop.constant(x.floats()))
            return self.let(f"tl.load({vector} + {at.column}, {at.mask}, 0.0)")
        return self.let(f"tl.full((1, 1), float('{float(np.float32(x))!r}'), tl.float32)")

    def _elsewhere(self, op: Op, at: At) -> str:
        """Elements that another program may own."""
        if not isinstance(op, LOOKUPS):
            self._settle(op)
        return self.value(op, at._replace(run=0))

    def _rope(self, op: spec.Rope, at: At) -> str:
        half, within = op.angles.width // 2, self.let(f"{at.column} % {op.head_size}")
        first, turned = self.let(f"{within} < {half}"), self.let(f"{within} < {2 * half}")
        other = self.let(f"{at.column} + tl.where({first}, {half}, tl.where({turned}, {-half}, 0))")
        partner = self.value(op.x, at._replace(column=other, run=0 if at.run % op.head_size else at.run))
        cos, sin = (
            self._elsewhere(op.angles, at._replace(column=self.let(f"{within} % {half} + {start}")))
            for start in (0, half)
        )
        x = self.value(op.x, at)
        return self.let(f"tl.where({turned}, {x} * {cos} + {partner} * tl.where({first}, -{sin}, {sin}), {x})")

    def _embed(self, op: spec.Embed, at: At) -> str:
        matrix, index = self._context.matrix([op.table]), self.look_up("tokens" if op.by == "token" else "rows", at)
        if op.by == "token":  # One that is negative names a draw of the last step, which is -1 if it failed.
            drawn = f"tl.load({self.argument(self._context.results)} + ~{index} * {REPORT.value}, {index} < 0, 0)"
            index = self.let(f"tl.maximum({index}, {drawn})")
        index = self.let(f"tl.minimum({index}, {op.table.shape[0] - 1})")  # A stray read would end the process.
        codes, scales = self.argument(matrix.codes), self.argument(matrix.scales)
        return self.let(
            f"element({codes}, {scales}, {index}, {at.column}, {at.mask}, {matrix.format!r}, {matrix.padded})"
        )

    def _take(self, op: spec.Take, at: At) -> str:
        if (np.diff(op.columns) == 1).all():
            column = self.let(f"{at.column} + {op.columns[0]}")
        else:
            columns = self.argument(self._context.shop.constant(op.columns.astype(np.int32)))
            column = self.let(f"tl.load({columns} + {at.column}, {at.mask}, 0)")
        if len(op.parts) == 1:
            return self._elsewhere(op.parts[0], at._replace(column=column))
        taken, start = "0.0", 0
        for part in op.parts:
            inside = self.let(f"{at.mask} & ({column} >= {start}) & ({column} < {start + part.width})")
            x = self._elsewhere(part, at._replace(column=self.let(f"{column} - {start}"), mask=inside))
            taken, start = self.let(f"tl.where({inside}, {x}, {taken})"), start + part.width
        return taken
