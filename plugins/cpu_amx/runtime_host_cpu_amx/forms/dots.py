"""The instructions that multiply and add within 32-bit lanes. Operands are registers of such lanes."""

from ..jit.code import Code
from ..jit.values import BF16, F32, I8, I16, I32, Value, shaped


def dot_bf16(k: Code, total: Value, w: Value, x: Value) -> Value:
    """Each lane gains the products of two pairs of bfloat16. Only for an instruction set with `bf16_dot`."""
    return k.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", shaped(F32, 16), total, w.view(BF16), x.view(BF16))


def round_bf16(k: Code, x: Value) -> Value:
    """The bits of the nearest bfloat16 values, for a block of floats."""
    if k.isa.bf16_dot:
        low, high = x.shuffle(range(16)), x.shuffle(range(16, 32))
        return k.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", shaped(BF16, 32), high, low).view(I16)
    raw = x.view(I32)
    return ((raw + 0x7FFF + (raw >> 16 & 1)) >> 16).to(I16)


def dot_bytes(k: Code, total: Value, w: Value, x: Value, narrow: bool) -> Value:
    """Each lane gains the products of four pairs of bytes, exactly.

    `x` is signed, and never -128. `w` is unsigned for VNNI and signed elsewhere; if `narrow`, it is 0 to 63.
    """
    lanes = k.isa.lanes
    result, w, x = shaped(I32, lanes), w.view(I8), x.view(I8)
    if k.isa.byte_dot == "vnni":
        return k.intrinsic(f"llvm.x86.avx512.vpdpbusd.{lanes * 32}", result, total, w, x)
    if k.isa.byte_dot == "sdot":
        return k.intrinsic("llvm.aarch64.neon.sdot.v4i32.v16i8", result, total, w, x)
    if k.isa.byte_dot == "ssse3":
        if not narrow:  # The instruction wants one side unsigned, so `x` takes on the signs of `w`.
            w, x = (w < 0).where(0 - w, w), k.intrinsic("llvm.x86.avx2.psign.b", shaped(I8, 32), x, w)
        pairs = k.intrinsic("llvm.x86.avx2.pmadd.ub.sw", shaped(I16, 16), w, x)
        return total + k.intrinsic("llvm.x86.avx2.pmadd.wd", result, pairs, k.number(1, 16, I16))
    w, x = w.view(I16), x.view(I16)
    pairs = (((w << 8) >> 8) * ((x << 8) >> 8) + (w >> 8) * (x >> 8)).view(I32)
    return total + ((pairs << 16) >> 16) + (pairs >> 16)
