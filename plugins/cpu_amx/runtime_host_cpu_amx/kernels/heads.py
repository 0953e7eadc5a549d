"""How keys and values are kept.

In a page, one layer's head is two small matrices in the layout of `forms`: the keys, with a token to each output, and
then the values, with a token to each input. Scores and their weighted sum so use the same tile as a weight product.
"""

import math
from dataclasses import dataclass

from runtime_host.spec import BLOCK, Format

from ..forms import Form, QuantisedForm, ScaledInputsForm, blocks_for, form_for
from ..jit.code import WORD, Code
from ..jit.isa import Isa
from ..jit.values import F32, I64, Value
from .rows import operands

_LARGEST: dict[Format, float] = {"f32": 3.4e38, "bf16": 3.38e38, "f16": 65504.0, "q8_0": 65504.0 * 127}


@dataclass(frozen=True)
class Heads:
    format: Format
    count: int
    size: int

    @property
    def blocks(self) -> int:
        return blocks_for(self.size)

    def forms(self, isa: Isa) -> tuple[Form, Form]:
        """Of the keys and of the values. They agree in `block_bytes` and `tile_rows`."""
        if self.format == "q8_0":
            keys = QuantisedForm(isa, self.format)
            return keys, ScaledInputsForm(isa, keys.tile_rows)
        return (form_for(isa, self.format),) * 2

    def head_bytes(self, isa: Isa) -> int:
        return 2 * self.blocks * self.forms(isa)[0].block_bytes


@dataclass(frozen=True)
class Keep:
    """A row kernel on (keys, values, the layer's offset in a page, place). A place is a page and a token in it."""

    heads: Heads

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        heads, (key_form, value_form) = self.heads, self.heads.forms(k.isa)
        keys, values, layer, place = operands(k, arguments, row, 4)
        page, token = k.load(I64, place) + layer, k.load(I64, place + WORD)
        for head in k.range(0, heads.count):
            for column, lanes in k.blocks(heads.size):
                at = (head * heads.size + column) * 4
                key, value = (k.load(F32, x + at, lanes).pad(BLOCK) for x in (keys, values))
                block = page + head * heads.head_bytes(k.isa) + column // BLOCK * key_form.block_bytes
                # A masked or stale value gets a weight of zero, so it must be finite. The key carries the fault.
                finite = k.overloaded("fabs", value) <= _LARGEST[heads.format]
                key_form.set_output(k, block, token, finite.where(key, math.nan))
                value_form.set_input(k, block + heads.head_bytes(k.isa) // 2, token, finite.where(value, 0.0))
