"""The CPU backend: vector kernels written in Python, and compiled by LLVM for the processor at hand."""

from collections.abc import Sequence

from runtime_host.spec import Artifact, Backend, Capability, Engine, Options, hookimpl


class CpuBackend:
    name = "cpu_amx"
    spec_version = 1
    runtime_classes = frozenset({"safetensors"})
    priority = 10

    def probe(self) -> Capability:
        return True

    def open(self, artifact: Artifact, options: Options) -> Engine:
        options.refuse_gpu_options(self.name)
        from runtime_host.executor import open_engine

        from .device import CpuDevice

        return open_engine(CpuDevice(options.threads), artifact, options)


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [CpuBackend()]
