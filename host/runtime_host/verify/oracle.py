"""What a Device's results are compared with: the reference, and the reference with every rounding that is allowed.

The distance between the two is what rounding alone does to these very inputs, so it sets the tolerance.
"""

from collections.abc import Mapping, Set
from functools import cache, partial
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from runtime_host import spec
from runtime_host.spec import FLOAT_TYPES, Batch, Floats, Format, Graph, Op, Weight

from .reference import Reader, ReferenceDevice

HALF_STEP: Mapping[str, float] = {"f32": 2**-20, "f16": 2**-11, "bf16": 2**-8}
"""How far rounding moves a value, for its size. That of f32 stands for a long sum in another order."""
BYTE_HALF_STEP = 2**-7
"""The same in blocks of 8 bits, to which a Device may round what meets a quantised format."""
CODED_HALF_STEP = 2**-6.25
"""The same for a coded KV format, where the table of the keys and that of the values may be rounded as well."""
NUDGE = 2**-17
"""More than two Devices' sums differ by, and far less than any quantiser's step."""


class Oracle(ReferenceDevice):
    """It uses BLAS in float64, so it is quicker and closer than the reference, and not exact."""

    formats: Set[Format] = frozenset(get_args(Format))

    def __init__(
        self, rounding: bool = False, nudge: int = 0, only_picks: bool = False, rounds_results: bool = False
    ) -> None:
        """A `nudge` of 1 and one of -1, between them, push each stored value that is on a code's edge over it."""
        super().__init__()
        self._rounding, self._nudge, self._only_picks = rounding, nudge, only_picks
        self._rounds_results = rounding and rounds_results
        self._rng = np.random.default_rng(0)

    def compile(self, graph: Graph, most_rows: int, most_picks: int) -> spec.Program:
        return partial(self._run, graph, cache(Weight.floats))

    def _evaluate(self, op: Op, values: Mapping[Op, Floats], floats: Reader, batch: Batch) -> Any:
        match op:
            case spec.Linear():
                x, format = values[op.x], op.weight.format
                if self._rounding:
                    x = _rounded(x, format if format in FLOAT_TYPES else "q8_0")
                rows, index = _distinct_rows(op.weight)
                return self._result(self._blurred((x @ rows.T)[:, index], HALF_STEP["f32"]), format)
            case spec.Store() if self._nudge:
                values = {x: values[x] + self._noise(values[x], NUDGE * self._nudge) for x in op.sources}
            case spec.Attend():
                step = CODED_HALF_STEP if op.space.codecs else HALF_STEP.get(op.space.format, BYTE_HALF_STEP)
                queries = self._blurred(values[op.queries], step)
                if self._only_picks:  # A row of NaN is skipped, and nobody reads its result.
                    queries = np.where(np.isin(np.arange(len(queries)), batch.picks)[:, None], queries, np.nan)
                mixed = np.stack(list(self._attend(op, queries, batch)))
                return self._result(self._blurred(mixed, step), op.space.format)
            case spec.Map("log") if self._rounding:  # Near 1, a logarithm is often good only to a fixed place.
                logs = super()._evaluate(op, values, floats, batch)
                return logs + self._noise(np.ones_like(logs), HALF_STEP["f32"])
        return super()._evaluate(op, values, floats, batch)

    def _mix(self, query: Floats, keys: Floats, values: Floats, scale: float) -> Floats:
        return query if np.isnan(query).all() else super()._mix(query, keys, values, scale)

    def _result(self, rows: NDArray[Any], format: Any) -> NDArray[Any]:
        return _rounded(rows, format) if self._rounds_results and format in FLOAT_TYPES else rows

    def _blurred(self, rows: NDArray[Any], step: float) -> NDArray[Any]:
        return rows + self._noise(rows, step) if self._rounding else rows

    def _noise(self, rows: NDArray[Any], step: float) -> Floats:
        sizes = np.sqrt(np.square(rows).mean(axis=1, keepdims=True))
        noise: Floats = (self._rng.uniform(-1, 1, rows.shape) * step * sizes).astype(np.float32)
        return noise


def _rounded(rows: Floats, format: Format) -> Floats:
    return spec.decode(spec.encode(rows, format), format)


def _distinct_rows(weight: Weight) -> tuple[NDArray[np.float64], list[int]]:
    """A matrix as its different rows, and which of them each row is."""
    stored, first = weight.read(), dict[bytes, int]()
    index = [first.setdefault(row.tobytes(), len(first)) for row in stored]
    return spec.decode(stored[np.unique(index, return_index=True)[1]], weight.format).astype(np.float64), index
