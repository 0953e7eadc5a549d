"""The CPU backend: vector kernels written in Python, and compiled by LLVM for the processor at hand."""

from collections.abc import Sequence
from functools import partial

from runtime_host.spec import Backend, Capability, Options, Target, hookimpl


class CpuBackend:
    name = "cpu_amx"
    spec_version = 1
    priority = 10

    def probe(self) -> Capability:
        return True

    def targets(self, options: Options) -> Sequence[Target]:
        options.refuse_gpu_options(self.name)
        from .device import CpuDevice
        from .jit.isa import available

        return [Target(isa.name, partial(CpuDevice, options.threads, isa)) for isa in available()]


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [CpuBackend()]
