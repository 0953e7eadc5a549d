"""Instruction sets: what each offers to a kernel, and which of them this processor has."""

import ctypes
import sys
from dataclasses import dataclass, replace
from typing import Literal

from llvmlite import binding


@dataclass(frozen=True)
class Isa:
    name: str
    triple: str
    cpu: str
    """The processor that LLVM schedules for, whose own features may all be used."""
    features: tuple[str, ...]
    lanes: int
    """Floats in a register."""
    registers: int
    fma: bool = True
    byte_dot: Literal["vnni", "ssse3", "sdot", "plain"] = "plain"
    bf16_dot: bool = False
    amx: bool = False


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_DOTS = (*_AVX512, "avx512vnni", "avx512bf16")

TUNED = (
    Isa("amx", _X86, "x86-64-v4", (*_DOTS, "amx-tile", "amx-bf16", "amx-int8"), 16, 32, True, "vnni", True, True),
    Isa("avx512_bf16", _X86, "x86-64-v4", _DOTS, 16, 32, True, "vnni", True),
    Isa("avx512_vnni", _X86, "x86-64-v4", (*_AVX512, "avx512vnni"), 16, 32, True, "vnni"),
    Isa("avx_vnni", _X86, "x86-64-v3", (*_AVX2, "avxvnni"), 8, 16, True, "vnni"),
    Isa("avx2", _X86, "x86-64-v3", _AVX2, 8, 16, True, "ssse3"),
    Isa("neon_dot", _ARM, "generic", ("neon", "dotprod"), 4, 32, True, "sdot"),
)
"""The fastest first."""


def available() -> list[Isa]:
    """What this processor can run, the fastest first. The last is plain vector code, which runs anywhere."""
    triple = binding.get_process_triple()
    present = {name for name, on in binding.get_host_cpu_features().items() if on}
    arm = triple.startswith(("aarch64", "arm64"))
    if arm and "apple" in triple:  # LLVM lists no features there, and every such processor has these.
        present |= {"neon", "dotprod"}
    if "amx-tile" in present and not _may_use_tiles():
        present.remove("amx-tile")
    tuned = [replace(isa, triple=triple) for isa in TUNED if present.issuperset(isa.features)]
    basics = tuple(name for name in ("sse4.1", "avx", "f16c") if name in present)
    return [*tuned, Isa("portable", triple, "", basics, 4, 32 if arm else 16, fma=arm)]


def _may_use_tiles() -> bool:
    """Linux kills a process that touches the tile registers without having asked. The answer covers all its threads."""
    arch_prctl, request_permission, tile_data = 158, 0x1023, 18
    arguments = map(ctypes.c_long, (arch_prctl, request_permission, tile_data))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)
