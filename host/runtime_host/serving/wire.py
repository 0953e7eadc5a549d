"""The messages between the host and its worker: length-prefixed pickles on a private socket pair.

The host sends Load, and gets Loaded or a LoadError. Then it sends Submit and Cancel, and gets each tick's Progress.
For grammars it sends Teach, once; then Compile, which Compiled answers in its own time, and Free.
Returned answers Call.
"""

import pickle
import struct
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from runtime_host.scheduler import Job
from runtime_host.spec import Artifact, EngineInfo, Options, Strategy

if TYPE_CHECKING:
    from runtime_host.documents import Bundle

LENGTH = struct.Struct("Q")
READ_BYTES = 1 << 16


class Load(NamedTuple):
    """The arguments of a Router."""

    artifact: Artifact
    options: Options
    backend: str | None
    bundle: "Bundle | None"
    strategy: Strategy | None
    spare: bool


class Loaded(NamedTuple):
    backend: str
    info: EngineInfo
    strategy: str | None
    text_files: Mapping[str, bytes]
    record: Mapping[str, object]
    """The verification record without its checks, which other models add to."""


class Submit(NamedTuple):
    jobs: Sequence[Job]


class Cancel(NamedTuple):
    jobs: Sequence[int]


class Teach(NamedTuple):
    """The arguments of `grammar_tokenizer`."""

    tokenizer: str
    end_tokens: Collection[int]


class Compile(NamedTuple):
    ticket: int
    source: str


class Compiled(NamedTuple):
    ticket: int
    outcome: int | str
    """A handle, or why there is none."""


class Free(NamedTuple):
    handle: int


class Call(NamedTuple):
    """One of the Engine's hooks, to be run between two ticks."""

    ticket: int
    hook: str
    arguments: Sequence[object]


class Returned(NamedTuple):
    ticket: int
    outcome: object
    """Its result, or its HostError."""


Token = tuple[int, float | None, tuple[tuple[int, float], ...]]
"""The fields of a Drawn. What crosses every tick is plain tuples, which pickle without running any Python."""
Progress = tuple[int, list[Token], list[Token], int, str | None, str | None]
"""Job id, new tokens, prompt scores, cached tokens, finish, error."""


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
