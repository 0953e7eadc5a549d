"""The messages between the host and its worker: length-prefixed pickles on a private socket pair.

The host sends Load, and gets Loaded or a LoadError. Then it sends Submit and Cancel, and gets a Report of each tick.
For grammars it sends Teach, once; then Compile and Free. Returned answers a Call at once, and a Compile or an Errand in
its own time.
"""

import pickle
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime_host.routing.budget import Allowance, Footprint
from runtime_host.scheduler import Errand, Job
from runtime_host.spec import Artifact, EngineInfo, HostError, Memory, Options, Strategy

if TYPE_CHECKING:
    from runtime_host.documents import Bundle

LENGTH = struct.Struct("Q")
READ_BYTES = 1 << 16


class Unavailable(HostError):
    """The model is too busy, failed or was stopped, through no fault of the request."""

    def __init__(
        self, message: str | None, code: str = "model_unavailable", status: int = 503, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.status, self.retry_after = code, status, retry_after


class Load(NamedTuple):
    """The arguments of a Router."""

    artifact: Artifact
    options: Options
    backend: str | None
    bundle: "Bundle | None"
    strategy: Strategy | None
    spare: bool
    allowance: Allowance


class Loaded(NamedTuple):
    backend: str
    info: EngineInfo
    strategy: str | None
    text_files: Mapping[str, bytes]
    record: Mapping[str, object]
    """The verification record without its checks, which other models add to."""
    footprint: Footprint


class Submit(NamedTuple):
    jobs: Sequence[Job | Errand]


class Cancel(NamedTuple):
    jobs: Sequence[int]


class Teach(NamedTuple):
    """The arguments of `grammar_tokenizer`."""

    tokenizer: str
    end_tokens: Collection[int]


class Compile(NamedTuple):
    id: int
    source: str


class Free(NamedTuple):
    handle: int


class Call(NamedTuple):
    """One of the Engine's hooks, to be run between two ticks."""

    id: int
    hook: str
    arguments: Sequence[Any]


class Returned(NamedTuple):
    id: int
    outcome: object
    """Its result, or its HostError."""


Token = tuple[int, float | None, tuple[tuple[int, float], ...]]
"""The fields of a Drawn. What crosses every tick is plain tuples, which pickle without running any Python."""
Progress = tuple[int, list[Token], list[Token], int, str | None, Unavailable | None]
"""Job id, new tokens, prompt scores, cached tokens, finish, error."""
Command = Submit | Cancel | Teach | Compile | Free | Call


class Report(NamedTuple):
    progress: list[Progress]
    started: list[int]
    """Jobs and errands that have left the queue. One may be named again."""
    running: int
    waiting: int
    pages: Memory
    drafted: int
    accepted: int
    preempted: int
    """These three are counts since the last Report."""


def pack(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= LENGTH.size and len(buffer) >= (end := LENGTH.size + LENGTH.unpack_from(buffer)[0]):
            messages.append(pickle.loads(buffer[LENGTH.size : end]))
            del buffer[:end]
        return messages
