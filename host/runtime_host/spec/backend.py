"""Backend: what a plugin registers, through the entry-point group `runtime_host`."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple, Protocol, get_args, get_type_hints, runtime_checkable

from .artifact import Artifact
from .device import Device
from .engine import Capability, Engine
from .errors import LoadError
from .hooks import hookspec
from .state import KVFormat

SPEC_VERSION = 1


@dataclass(frozen=True)
class Options:
    """How to run a model. None leaves the choice to the backend, which refuses any value that it cannot honour."""

    quantize: Literal["q8_0", "q4_0"] | None = None
    kv_cache: KVFormat | None = None
    context: int | None = None
    kv_tokens: int | None = None
    max_lanes: int | None = None
    threads: int | None = None
    cache_disk: int | None = None
    """The most bytes of state to keep on disk. The host does that itself, given the capability "state"."""
    mem_fraction_static: float | None = None
    """The share of a GPU's whole memory that the weights and the state pages may take together."""
    cuda_graph: bool | None = None
    """Whether steps are replayed as CUDA graphs."""
    overlap_schedule: bool | None = None
    """Whether the next step is prepared while this one runs."""
    device_constraint: str | None = None
    """The one GPU to run on: its UUID, or its index."""
    delegate: Literal["cpu", "gpu", "npu"] | None = None
    """Where a runtime that brings its own graph is to run it."""

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(Options).items():
            kind, value = get_args(hint)[0], getattr(self, name)
            if value is not None and (choices := get_args(kind)) and value not in choices:
                raise LoadError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
            if value is not None and kind is int and not (isinstance(value, Integral) and int(value) > 0):
                raise LoadError(f"{name} must be a whole number above 0, not {value!r}.")
        if self.mem_fraction_static is not None and not 0 < self.mem_fraction_static <= 1:
            raise LoadError(f"mem_fraction_static must be above 0 and at most 1, not {self.mem_fraction_static}.")

    def refuse_gpu_options(self, backend: str, *honoured: str) -> None:
        """Raise LoadError if one of the last five fields asks for something, unless it is among `honoured`."""
        for name in ("mem_fraction_static", "cuda_graph", "overlap_schedule", "device_constraint", "delegate"):
            if name not in honoured and (value := getattr(self, name)):
                raise LoadError(f"The backend {backend} cannot honour {name}={value!r}.")


class Target(NamedTuple):
    """One way to run a backend's kernels on this machine: an instruction set, or an accelerator."""

    name: str
    open: Callable[[], Device]
    hardware: str = ""
    """The accelerator's model. Empty stands for this machine's processor."""
    driver: str = ""
    """The driver's version. Empty stands for the operating system's. A change in either is verified anew."""


class BaseBackend(Protocol):
    @property
    def name(self) -> str:
        """What `--backend` calls it."""

    @property
    def spec_version(self) -> int:
        """The SPEC_VERSION that it was written for, as a literal."""

    @property
    def priority(self) -> int:
        """Of the usable backends, the highest is chosen; cpu_amx has 10.

        One below 0 runs only when it is named, or for a runtime class that no other reads.
        """

    def probe(self) -> Capability:
        """Whether it can run on this machine; if not, why, and what to install. Keep it quick."""


@runtime_checkable
class DeviceBackend(BaseBackend, Protocol):
    """The short way. It reads all of GRAPH_CLASSES, and the host verifies its Device and makes an Engine of it.

    The host makes Graphs of the class "mlx" too. A backend with MLX's formats names it in `runtime_classes`.
    """

    def targets(self, options: Options) -> Sequence[Target]:
        """What it can run on here, the best first, or raise LoadError. One that fails gives way to the next.

        It is called in the model's worker process, and again in the process that verifies.
        """


class EngineBackend(BaseBackend, Protocol):
    """The long way, for files that bring their own graph. The host cannot see its kernels, so it verifies none."""

    @property
    def runtime_classes(self) -> Set[str]:
        """The kinds of artifact that it reads."""

    def open(self, artifact: Artifact, options: Options) -> Engine:
        """Load a model, or raise LoadError. It is called in the model's own worker process."""

    def text_files(self, artifact: Artifact) -> Mapping[str, bytes]:
        """Needed for a single file that holds its own tokenizer: what a transformers folder would have, by name.

        That is tokenizer.json or tokenizer.model, tokenizer_config.json with the chat template, and
        generation_config.json. It is called after `open`, in the same process.
        """


Backend = DeviceBackend | EngineBackend


class Plugin(Protocol):
    @hookspec
    def runtime_host_backends(self) -> Sequence[Backend]:
        """The backends of this plugin. Import heavy libraries in `targets` or `open`, not in the entry module."""
