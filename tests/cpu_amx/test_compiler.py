"""The code for each instruction set, whether or not this CPU has it, and the cache of compiled code."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from runtime_host.spec import Map
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_cpu_amx.jit.compiler import Compiler
from runtime_host_cpu_amx.jit.isa import TUNED
from runtime_host_cpu_amx.kernels.attention import Attention
from runtime_host_cpu_amx.kernels.driver import Leader
from runtime_host_cpu_amx.kernels.heads import Keep, PlainHeads
from runtime_host_cpu_amx.kernels.linear import Encode, Product
from runtime_host_cpu_amx.kernels.sampler import Sampler
from support.running import evaluate

INSTRUCTIONS = {
    "amx": ("tdpbf16ps", "tdpbsud"),
    "avx512_bf16": ("vdpbf16ps", "vpdpbusd"),
    "avx512_vnni": ("vfmadd231ps", "vpdpbusd"),
    "avx_vnni": ("vfmadd231ps", "{vex}\tvpdpbusd"),
    "avx2": ("vfmadd231ps", "vpmaddubsw"),
    "neon_dot": ("fmla", "sdot"),
}


@pytest.mark.parametrize("isa", TUNED, ids=lambda isa: isa.name)
def test_each_instruction_set_gets_its_own_instructions(isa):
    compiler, (floats, integers), heads = Compiler(isa), INSTRUCTIONS[isa.name], PlainHeads("bf16", 2, 64)
    assert floats in (product := compiler.assembly(Product("bf16")))
    assert floats in compiler.assembly(Attention(heads, 2, 0.125, True))
    assert integers in compiler.assembly(Product("q8_0"))
    assert integers in compiler.assembly(Product("q4_0"))
    assert ("ldtilecfg" in product) == isa.amx
    for kernel in (Product("f16"), Encode("q8_0", 96), Keep(heads), Sampler(1000), Leader()):
        assembly = compiler.assembly(kernel)
        assert "\tbl\t" not in assembly and "movabsq\t$__" not in assembly, "it calls a library"
        assert "zmm" not in assembly or isa.lanes == 16


def square_roots():
    device = CpuDevice(1)
    try:
        return evaluate(device, lambda x: Map("sqrt", (x,)), np.float32([[4, 9]])).tolist()
    finally:
        device.close()


def test_compiled_code_is_reused_and_made_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    assert square_roots() == [[2, 3]]
    files = {file: (file.read_bytes(), file.stat().st_ino) for file in tmp_path.rglob("*.bin")}
    assert square_roots() == [[2, 3]]
    assert files and all(file.stat().st_ino == inode for file, (_, inode) in files.items())
    for damage in (lambda _: b"", lambda data: data[:-9], lambda data: data[:100] + b"x" * 64 + data[164:]):
        for file, (content, _) in files.items():
            file.write_bytes(damage(content))
        assert square_roots() == [[2, 3]]
        assert all(file.read_bytes() == content for file, (content, _) in files.items())


def test_concurrent_starts_share_a_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path))
    with ProcessPoolExecutor(3, get_context("fork")) as pool:
        assert [start.result() for start in [pool.submit(square_roots) for _ in range(3)]] == [[[2, 3]]] * 3


def test_it_runs_without_a_cache_that_it_can_write(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RUNTIME_HOST_HOME", str(tmp_path / "file"))
    assert square_roots() == [[2, 3]]
