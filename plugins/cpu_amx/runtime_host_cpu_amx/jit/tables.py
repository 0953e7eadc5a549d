"""Vectors of constants, and looking up each lane of a vector in a table."""

import hashlib
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from .code import Code
from .values import F32, I16, I32, I64, Type, Value, bits, shaped

_PERMUTES = {
    (16, 32): ("avx512bw", "llvm.x86.avx512.permvar.hi.512"),
    (32, 16): ("avx512f", "llvm.x86.avx512.permvar.sf.512"),
    (32, 8): ("avx2", "llvm.x86.avx2.permps"),
}
"""By the bits and the number of lanes: the feature and the instruction that look up in one register."""
_MOST_REGISTERS = 16


def constants(k: Code, numbers: Any) -> Value:
    """Floats become f32, 16-bit integers i16, and other integers i32."""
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
    """Each lane's entry. The table's length is a power of two, and an index's higher bits are ignored."""
    assert index.lanes
    lanes, half = index.lanes, len(table) // 2
    feature, permute = _PERMUTES.get((bits(index.element), lanes), ("", ""))
    if feature in k.isa.features and len(table) <= lanes:
        return k.intrinsic(permute, shaped(_element(table), lanes), constants(k, np.resize(table, lanes)), index)
    if len(table) == 1:
        return constants(k, table.repeat(lanes))
    if half == 1 or (feature in k.isa.features and len(table) <= lanes * _MOST_REGISTERS):
        return (index & half).differs(0).where(look_up(k, table[half:], index), look_up(k, table[:half], index))
    start, index = address_of(k, table), index & len(table) - 1
    return k.join([k.load(_element(table), start + index[lane].to(I64) * table.itemsize) for lane in range(lanes)])


def _element(array: NDArray[Any]) -> Type:
    return F32 if array.dtype.kind == "f" else I16 if array.itemsize == 2 else I32
