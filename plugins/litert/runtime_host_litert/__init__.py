"""The backend for .litertlm files, which bring their own graph: an Engine over the LiteRT-LM library."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec

from runtime_host.spec import Artifact, Backend, Capability, Engine, Options, hookimpl


class LiteRtBackend:
    name = "litert"
    spec_version = 1
    runtime_classes = frozenset({"litert-lm"})
    priority = 10

    def probe(self) -> Capability:
        installed = find_spec("litert_lm") and find_spec("litert_lm_builder")
        return True if installed else "LiteRT-LM is not installed. Run: pip install 'runtime-host[litert]'"

    def open(self, artifact: Artifact, options: Options) -> Engine:
        from .opening import open_engine

        return open_engine(artifact.path, options)

    def text_files(self, artifact: Artifact) -> Mapping[str, bytes]:
        from .container import Container
        from .texts import text_files

        return text_files(Container(artifact.path))


@hookimpl
def runtime_host_backends() -> Sequence[Backend]:
    return [LiteRtBackend()]
