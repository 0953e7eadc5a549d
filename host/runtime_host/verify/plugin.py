"""Registers the reference Device as the backend "reference", the way that any plugin would."""

from collections.abc import Sequence

from runtime_host.spec import Artifact, Backend, Capability, Engine, LoadError, Options, hookimpl


class ReferenceBackend:
    name = "reference"
    spec_version = 1
    runtime_classes = frozenset({"safetensors"})
    priority = -1

    def probe(self) -> Capability:
        return True

    def open(self, artifact: Artifact, options: Options) -> Engine:
        options.refuse_gpu_options(self.name)
        if options.threads not in (None, 1):
            raise LoadError(f"the reference backend runs on 1 thread, not {options.threads}")
        from runtime_host.executor import open_engine

        from .reference import ReferenceDevice

        return open_engine(ReferenceDevice(), artifact, options)


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [ReferenceBackend()]
