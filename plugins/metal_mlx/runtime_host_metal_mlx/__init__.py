"""The backend for Apple silicon, on MLX. Elsewhere MLX runs on the CPU, slowly."""

import os
import platform
from collections.abc import Sequence
from importlib.util import find_spec

from runtime_host.spec import Backend, Capability, LoadError, Options, Target, hookimpl


class MlxBackend:
    name = "metal_mlx"
    spec_version = 1
    runtime_classes = frozenset({"mlx"})

    @property
    def priority(self) -> int:
        return 20 if (platform.system(), platform.machine()) == ("Darwin", "arm64") else -1

    def probe(self) -> Capability:
        return True if find_spec("mlx") else "MLX is not installed. Run: pip install 'runtime-host[mlx]'"

    def targets(self, options: Options) -> Sequence[Target]:
        options.refuse_gpu_options(self.name, "overlap_schedule")
        if options.threads is not None:
            raise LoadError("MLX chooses its own threads, so metal_mlx cannot honour --threads.")
        os.environ["MLX_ENABLE_TF32"] = "0"  # Or the newest GPUs would round float32 operands to 10 bits.
        import mlx.core as mx

        from .device import MlxDevice

        return [Target(mx.default_device().type.name, MlxDevice, str(mx.device_info()["device_name"]))]


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [MlxBackend()]
