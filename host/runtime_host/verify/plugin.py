"""Registers the reference Device as the backend "reference", the way that any plugin would."""

from collections.abc import Sequence

from runtime_host.spec import Backend, Capability, LoadError, Options, Target, hookimpl


class ReferenceBackend:
    name = "reference"
    spec_version = 1
    priority = -1

    def probe(self) -> Capability:
        return True

    def targets(self, options: Options) -> Sequence[Target]:
        options.refuse_gpu_options(self.name)
        if options.threads not in (None, 1):
            raise LoadError(f"the reference backend runs on 1 thread, not {options.threads}")
        from .reference import ReferenceDevice

        return [Target("numpy", ReferenceDevice)]


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [ReferenceBackend()]
