"""How keys and values are kept.

In a page, one layer's head is two small matrices in the layout of `forms`: the keys, with a token to each output, and
then the values, with a token to each input. Scores and their weighted sum so use the same tile as a weight product.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from runtime_host.spec import BLOCK, Codecs, Format

from ..forms import Form, QuantisedForm, ScaledInputsForm, blocks_for, form_for
from ..forms.coded import ByteKeysForm, CodedKeysForm, CodedValuesForm
from ..jit.code import WORD, Code
from ..jit.isa import Isa
from ..jit.values import F32, I64, Value
from .codes import quantise, rotate, rotated, scale_bits
from .rows import operands

_LARGEST: dict[Format, float] = {"f32": 3.4e38, "bf16": 3.38e38, "f16": 65504.0, "q8_0": 65504.0 * 127}


class Heads:
    """All that attention needs to know of a format."""

    count: int
    size: int

    @property
    def blocks(self) -> int:
        """Of the values."""
        return blocks_for(self.size)

    @property
    def key_blocks(self) -> int:
        return self.blocks

    def key_bytes(self, isa: Isa) -> int:
        return self.key_blocks * self.forms(isa)[0].block_bytes

    def head_bytes(self, isa: Isa) -> int:
        return self.key_bytes(isa) + self.blocks * self.forms(isa)[1].block_bytes

    def forms(self, isa: Isa) -> tuple[Form, Form]:
        """Of the keys and of the values. They agree in `tile_rows`."""
        raise NotImplementedError

    def keep(self, k: Code, key: Value, value: Value, head: Value, token: Value) -> None:
        """Write a token. A masked or stale value gets a weight of zero, so it must be finite: the key has the fault."""
        raise NotImplementedError

    def query_blocks(self, k: Code, query: Value) -> Iterator[tuple[Value, Value]]:
        """The number of each block of the keys, and the floats that multiply it."""
        for column, lanes in k.blocks(self.size):
            yield column // BLOCK, k.load(F32, query + column * 4, lanes).pad(BLOCK)

    def results(self, k: Code, mixed: Value) -> Iterator[tuple[Value, Value]]:
        """(first column, floats) for each part of a weighted sum of the values."""
        for column, lanes in k.blocks(self.size):
            yield column, k.load(F32, mixed + column * 4, lanes)


@dataclass(frozen=True)
class PlainHeads(Heads):
    format: Format
    count: int
    size: int

    def forms(self, isa: Isa) -> tuple[Form, Form]:
        if self.format == "q8_0":
            keys = QuantisedForm(isa, self.format)
            return keys, ScaledInputsForm(isa, keys.tile_rows)
        return (form_for(isa, self.format),) * 2

    def keep(self, k: Code, key: Value, value: Value, head: Value, token: Value) -> None:
        key_form, value_form = self.forms(k.isa)
        for column, lanes in k.blocks(self.size):
            keys, values = (k.load(F32, x + column * 4, lanes).pad(BLOCK) for x in (key, value))
            block = head + column // BLOCK * key_form.block_bytes
            finite = k.overloaded("fabs", values) <= _LARGEST[self.format]
            key_form.set_output(k, block, token, finite.where(keys, math.nan))
            value_form.set_input(k, block + self.key_bytes(k.isa), token, finite.where(values, 0.0))


@dataclass(frozen=True)
class CodedHeads(Heads):
    """Keys and values stay rotated. A query is rotated to meet them, and the result is rotated back."""

    codecs: Codecs
    count: int
    size: int

    @property
    def key_blocks(self) -> int:
        return self.size // self.codecs.keys.run

    def forms(self, isa: Isa) -> tuple[CodedKeysForm, CodedValuesForm]:
        keys = CodedKeysForm if 8 % self.codecs.keys.bits else ByteKeysForm
        return keys(isa, self.codecs.keys), CodedValuesForm(isa, self.codecs.values)

    def keep(self, k: Code, key: Value, value: Value, head: Value, token: Value) -> None:
        (key_form, value_form), fault = self.forms(k.isa), k.variable(0.0)
        for number, run in self._runs(k, value, self.codecs.values.run):
            codes, scale = quantise(k, self.codecs.values, run)
            fault.set(fault + scale * 0.0)
            bits, blocks = (
                scale_bits(self.codecs.values, (scale > 0.0).where(scale, 0.0)),
                self.codecs.values.run // BLOCK,
            )
            for part in range(blocks):
                block = head + self.key_bytes(k.isa) + (number * blocks + part) * value_form.block_bytes
                value_form.set_codes(k, block, token, codes.shuffle(range(part * BLOCK, (part + 1) * BLOCK)), bits)
        for number, run in self._runs(k, key, self.codecs.keys.run):
            codes, scale = quantise(k, self.codecs.keys, run)
            bits = scale_bits(self.codecs.keys, scale + fault)
            key_form.set_codes(k, head + number * key_form.block_bytes, token, codes, bits)

    def query_blocks(self, k: Code, query: Value) -> Iterator[tuple[Value, Value]]:
        for number, run in self._runs(k, query, self.codecs.keys.run):
            yield number, rotate(k, self.codecs.keys, run)

    def results(self, k: Code, mixed: Value) -> Iterator[tuple[Value, Value]]:
        (rows,), length = self.codecs.values.rotations, self.codecs.values.run
        for number, run in self._runs(k, mixed, length):
            yield number * length, rotated(k, run, rows[::-1])

    def _runs(self, k: Code, x: Value, length: int) -> Iterator[tuple[Value, Value]]:
        for number in k.range(0, self.size // length):
            yield number, k.load(F32, x + number * (length * 4), length)


@dataclass(frozen=True)
class Keep:
    """A row kernel on (keys, values, the layer's offset in a page, place). A place is a page and a token in it."""

    heads: Heads

    def emit(self, k: Code, arguments: Value, row: Value, scratch: Value) -> None:
        keys, values, layer, place = operands(k, arguments, row, 4)
        page, token = k.load(I64, place) + layer, k.load(I64, place + WORD)
        for head in k.range(0, self.heads.count):
            at = head * (self.heads.size * 4)
            self.heads.keep(k, keys + at, values + at, page + head * self.heads.head_bytes(k.isa), token)
