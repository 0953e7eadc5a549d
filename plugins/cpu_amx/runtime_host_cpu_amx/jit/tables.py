"""Vectors of constants, and looking up each lane of a vector in a table."""

import hashlib
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .code import Code
from .values import F32, I8, I16, I32, I64, Type, Value, bits, shaped

_PERMUTES = (
    ("avx512f", 32, 16, "llvm.x86.avx512.permvar.sf.512"),
    ("avx512bw", 16, 32, "llvm.x86.avx512.permvar.hi.512"),
    ("avx512bw", 8, 64, "llvm.x86.avx512.pshuf.b.512"),
    ("avx2", 32, 8, "llvm.x86.avx2.permps"),
    ("avx2", 8, 32, "llvm.x86.avx2.pshuf.b"),
    ("sse4.1", 8, 16, "llvm.x86.ssse3.pshuf.b.128"),
    ("neon", 8, 16, "llvm.aarch64.neon.tbl1.v16i8"),
)
"""The instructions that look up in one register: the feature that each needs, its bits in a lane, and its lanes."""
_MOST_REGISTERS = 16


def constants(k: Code, numbers: Any) -> Value:
    """Floats become f32, and integers wider than 16 bits i32."""
    array = np.asarray(numbers)
    return Value(k.number(0).builder, shaped(_element(array), len(array))(array.tolist()))


def address_of(k: Code, table: NDArray[Any]) -> Value:
    """Of a copy that lies with the code."""
    builder, name = k.number(0).builder, f"table_{hashlib.sha256(table.tobytes()).hexdigest()[:16]}"
    if name not in builder.module.globals:
        stored = ir.GlobalVariable(builder.module, ir.ArrayType(_element(table), len(table)), name)
        stored.initializer, stored.global_constant, stored.linkage = stored.value_type(table.tolist()), True, "private"
    return Value(builder, builder.ptrtoint(builder.module.globals[name], I64))


def look_up(k: Code, table: NDArray[Any], index: Value) -> Value:
    """Each lane's entry. The table's length is a power of two, and an index's higher bits are ignored.

    A table of bytes has at most 16, and its indexes have no higher bits.
    """
    assert index.lanes
    lanes, half = index.lanes, len(table) // 2
    shape = [bits(index.element), lanes]
    permute = next((name for feature, *its, name in _PERMUTES if its == shape and feature in k.isa.features), None)
    if permute and len(table) <= lanes:
        return k.intrinsic(permute, shaped(_element(table), lanes), constants(k, np.resize(table, lanes)), index)
    if len(table) == 1:
        return constants(k, table.repeat(lanes))
    if half == 1 or (permute and len(table) <= lanes * _MOST_REGISTERS):
        return (index & half).differs(0).where(look_up(k, table[half:], index), look_up(k, table[:half], index))
    start, index = address_of(k, table), index & len(table) - 1
    return k.join([k.load(_element(table), start + index[lane].to(I64) * table.itemsize) for lane in range(lanes)])


def _element(array: NDArray[Any]) -> Type:
    return F32 if array.dtype.kind == "f" else {1: I8, 2: I16}.get(array.itemsize, I32)
