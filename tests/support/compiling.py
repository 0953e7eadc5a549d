"""Compiles every launch of some real models' layers for a GPU that is not there: python -m support.compiling 90

Prints a line of JSON for each kernel, with what ptxas made of it. TRITON_INTERPRET must not be set.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from runtime_host import spec
from runtime_host.executor.lowering import compile_graph
from runtime_host.spec import BLOCKS, FLOAT_TYPES, Embed, Graph, Input, KVSpace, Linear, Options, RMSNorm, Weight
from runtime_host_cuda.device import CudaDevice
from runtime_host_cuda.gpu import Gpu

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10, 120: 99 << 10}


class Compiling(Gpu):
    """Triton's own launcher specialises the arguments, so these are the kernels that a GPU would get."""

    device, memory, processors = torch.device("meta"), 80 << 30, 132

    def __init__(self, capability):
        self.architecture, self.shared_bytes, self.seen = f"sm_{capability}", SHARED_BYTES[capability], set()
        target = GPUTarget("cuda", capability, 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
            )
        )

    def send(self, values, to):
        pass

    def launch(self, kernel, grid, arguments, settings):
        super().launch(
            {grid: lambda *a, **k: self._report(kernel.run(*a, grid=grid, warmup=True, **k), k)},
            grid,
            arguments,
            settings,
        )

    def _report(self, compiled, settings):
        if compiled.hash in self.seen:
            return
        self.seen.add(compiled.hash)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        ptx = compiled.asm["ptx"]
        facts = {
            "kernel": compiled.name,
            "registers": registers,
            "spilled": stack,
            "shared": compiled.metadata.shared,
            "products": sorted(set(re.findall(r"\b(wgmma|mma|tcgen05)\.(?:mma|sync)", ptx))),
            "narrow loads": len(re.findall(r"\bld\.global\S*\.[bu](?:8|16)\b", ptx)),
            "settings": {name: value for name, value in settings.items() if isinstance(value, int | str)},
        }
        print(json.dumps(facts), flush=True)


def matrix(rows, columns, format):
    values, size, *_ = BLOCKS[format]
    stored = np.zeros((rows, columns // values * size), np.uint8).view(FLOAT_TYPES.get(format, np.uint8))
    return Weight("matrix", (rows, columns), format, lambda: stored)


def norm(x, size):
    return RMSNorm(x, Weight.of("norm", np.ones(size)), 1e-6)


def attention(size, format, window=None):
    space, x = KVSpace("kv", 28, 8, size, format), Input("x", 8 * size)
    stored = spec.Store(x, x, space, 1)
    return Graph({"out": spec.Attend(Input("queries", 32 * size), space, 1, 0.1, stored, window=window)})


def product(format):
    x = Linear(Embed(matrix(64, 2048, format)), matrix(2048, 2048, format))
    return Graph({"out": x})


def decoder():
    """A layer of Qwen3-1.7B."""
    x, space = Embed(matrix(64, 2048, "bf16")), KVSpace("kv", 28, 8, 128, "bf16")
    angles, normed = Embed(matrix(64, 128, "f32"), "position"), norm(x, 2048)
    q, k, v = (Linear(normed, matrix(width, 2048, "bf16")) for width in (2048, 1024, 1024))
    q, k = (spec.Rope(norm(each, 128), angles, 128) for each in (q, k))
    x = x + Linear(spec.Attend(q, space, 0, 0.1, spec.Store(k, v, space, 0)), matrix(2048, 2048, "bf16"))
    normed = norm(x, 2048)
    return Graph({"out": spec.Gated("silu", *(Linear(normed, matrix(6144, 2048, "bf16")) for _ in range(2)))})


def experts(format):
    shares, weight = spec.Route(Input("logits", 128), 8, True), matrix(128 * 768, 2048, format)
    return Graph(
        {"out": spec.Experts("gelu_tanh", Input("x", 2048), shares, 8, weight, weight, matrix(128 * 2048, 768, format))}
    )


def adapters():
    downs, ups = zip(*((matrix(rank, 2048, "f32"), matrix(6144, rank, "bf16")) for rank in (16, 5)), strict=True)
    return Graph({"out": spec.Adapt(Input("product", 6144), Input("x", 2048), Input("choice", 1), downs, ups, (2, 1))})


def recurrences():
    """Qwen3.5's."""
    x = spec.CausalConv(Input("x", 2048), matrix(2048, 4, "f32"), spec.RecurrentSpace("conv", 18, 6144), 1)
    rate, space = spec.Reduce("add", x, 128), spec.RecurrentSpace("delta", 18, 2048 * 128)
    return Graph({"out": spec.GatedDelta(x, x, x, spec.Reduce("max", x, 128), rate, 128, space, 1)})


def sampler():
    return Graph({}, (spec.Sample(spec.Pick(Input("logits", 151936))),))


SOME = [(decoder, 512), (lambda: product("q8_0"), 16), (lambda: product("q4_0"), 16), (lambda: experts("bf16"), 16)]
SOME += [(lambda: attention(256, "q8_0", 512), 16), (adapters, 16), (recurrences, 16), (sampler, 16)]
"""Every kernel once. With --all, also every format in every tile, and every size of head."""
OTHERS = [(lambda f=f: product(f), 512) for f in ("f32", "f16", "q8_0", "q4_0")] + [(lambda: experts("q4_0"), 2048)]
OTHERS += [(lambda s=s, f=f: attention(s, f), 16) for s in (64, 96, 128, 256, 512) for f in ("bf16", "q8_0", "f32")]

if __name__ == "__main__":
    device = CudaDevice(Compiling(int(sys.argv[1])), Options())
    for build, rows in SOME + OTHERS * ("--all" in sys.argv):
        compile_graph(build(), device, rows, rows)
