"""Instruction sets that this CPU lacks, run all the same: their intrinsics become plain vector code.

The kernels' source is untouched, and so are their layouts and tile shapes. Each stand-in follows the instruction's
published description, and AMX's obey the configuration that the kernel loads.
"""

from dataclasses import replace

from runtime_host_cpu_amx.jit.code import Code
from runtime_host_cpu_amx.jit.isa import TUNED, available
from runtime_host_cpu_amx.jit.values import BF16, F32, I8, I16, I32, I64, Value

PREFIX = "emulated_"
NATIVE = available()
EMULATED = [
    replace(isa, name=PREFIX + isa.name, triple=NATIVE[0].triple, cpu=NATIVE[0].cpu, features=NATIVE[0].features)
    for isa in TUNED
    if isa.name in {"amx", "neon_dot"} - {native.name for native in NATIVE}
]
ISAS = NATIVE + EMULATED


def sum_of_fours(w, x, w_signed):
    products = w.to(I32, w_signed) * x.to(I32)
    return sum(products.shuffle(range(part, products.lanes, 4)) for part in range(4))


def bf16_pair(cells):
    return (cells << 16).view(F32), (cells & -0x10000).view(F32)


def sum_of_pairs(x, w):
    return sum(p * q for p, q in zip(bf16_pair(x), bf16_pair(w), strict=True))


def rounded_to_bf16(k, high, low):
    raw = low.shuffle(range(32), high).view(I32)
    return ((raw + 0x7FFF + (raw >> 16 & 1)) >> 16).to(I16).view(BF16)


class Tiles:
    """The registers of one call. Rows and bytes outside a register's shape read as zero, and are never stored."""

    def __init__(self, k, config):
        self.k, self.memory, self.config = k, k.stack(8 * 1024), config

    def rows(self, register):
        return self.k.range(0, self.k.load(I8, self.config + 48 + register).to(I64))

    def words(self, register):
        return self.k.range(0, self.k.load(I16, self.config + 16 + 2 * register).to(I64), 4)

    def at(self, register, row):
        return self.memory + register * 1024 + row * 64

    def tilezero(self, register):
        for row in self.k.range(0, 16):
            self.k.store(self.k.number(0, 16, I32), self.at(register, row))

    def tileloadd64(self, register, address, stride):
        self.tilezero(register)
        for row in self.rows(register):
            for word in self.words(register):
                self.k.store(self.k.load(I32, address + row * stride + word), self.at(register, row) + word)

    def tilestored64(self, register, address, stride):
        for row in self.rows(register):
            for word in self.words(register):
                self.k.store(self.k.load(I32, self.at(register, row) + word), address + row * stride + word)

    def tdpbf16ps(self, total, a, b):
        self.product(total, a, b, F32, sum_of_pairs)

    def tdpbsud(self, total, a, b):
        self.product(total, a, b, I32, lambda x, w: sum_of_fours(w.view(I8), x.view(I8), w_signed=False))

    def product(self, total, a, b, element, dot):
        k = self.k
        for row in self.rows(total):
            for word in self.words(a):
                gain = dot(k.load(I32, self.at(a, row) + word).splat(16), k.load(I32, self.at(b, word // 4), 16))
                k.store(k.load(element, self.at(total, row), 16) + gain, self.at(total, row))

    def tilerelease(self):
        self.memory = None


VECTOR = {
    "llvm.aarch64.neon.sdot.v4i32.v16i8": lambda k, total, w, x: total + sum_of_fours(w, x, w_signed=True),
    "llvm.x86.avx512.vpdpbusd.512": lambda k, total, w, x: total + sum_of_fours(w, x, w_signed=False),
    "llvm.x86.avx512bf16.dpbf16ps.512": lambda k, total, w, x: total + sum_of_pairs(w.view(I32), x.view(I32)),
    "llvm.x86.avx512bf16.cvtne2ps2bf16.512": rounded_to_bf16,
}


def emulating(intrinsic=Code.intrinsic):
    """A replacement for `Code.intrinsic`."""

    def operand(value):
        if value.raw.type.is_pointer:
            return Value(value.builder, value.builder.ptrtoint(value.raw, I64))
        return value.raw.constant if value.element == I8 else value

    def call(k, name, result, *arguments):
        short = name.removeprefix("llvm.x86.")
        if k.isa.name.startswith(PREFIX) and name in VECTOR:
            return VECTOR[name](k, *arguments)
        if k.isa.name.startswith(PREFIX) and short == "ldtilecfg":
            k.tiles = Tiles(k, operand(*arguments))
            return None
        if k.isa.name.startswith(PREFIX) and short in vars(Tiles):
            return getattr(k.tiles, short)(*map(operand, arguments))
        return intrinsic(k, name, result, *arguments)

    return call
