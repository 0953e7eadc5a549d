"""Whether a model fits in memory."""

import os
from typing import Literal, NamedTuple

from runtime_host.spec import Artifact, Device, Graph, KVSpace, LoadError, Weight, pages_for
from runtime_host.spec.machine import total_bytes
from runtime_host.verify.signatures import spaces_of

HEADROOM = "RUNTIME_HOST_RAM_HEADROOM_MB"
DECLARED_HEADROOM_MB = 1536
"""What a manifest's figures leave for everything else on the machine."""
IMPLIED_HEADROOM_MB = 384
"""An implied budget counts the weights to the byte, and leaves only this for the host's own processes."""
DEFAULT_CONTEXT = 32768


class Budget(NamedTuple):
    """In MiB."""

    least: int
    recommended: int
    usable: int

    @property
    def fit(self) -> Literal["fits", "tight", "wontfit"]:
        return "wontfit" if self.usable < self.least else "tight" if self.usable < self.recommended else "fits"

    def __str__(self) -> str:
        return f"It needs {self.least:,} MiB, {self.recommended:,} are recommended, and {self.usable:,} can be used."


def declared(least: int, recommended: int) -> Budget:
    return Budget(least, recommended, _usable(DECLARED_HEADROOM_MB))


def of_files(artifact: Artifact) -> Budget:
    """For an Engine, whose state the host cannot size."""
    size = sum(file.stat().st_size for file in (artifact.path, *artifact.path.glob("*")) if file.is_file())
    return Budget(_mebibytes(size), _mebibytes(size), _usable(IMPLIED_HEADROOM_MB))


def of_graph(graph: Graph, device: Device, context: int | None, accelerated: bool) -> Budget:
    """The weights in the formats that they will run in, and keys and values for one request."""
    weights = sum(weight.size for weight in {x for op in graph.ops for x in vars(op).values() if isinstance(x, Weight)})
    tokens = context or DEFAULT_CONTEXT
    pages = {
        space: pages_for(space.window or tokens) if isinstance(space, KVSpace) else 1 for space in spaces_of(graph)
    }
    state = sum(count * device.page_bytes(space) for space, count in pages.items())
    usable = device.free_bytes() >> 20 if accelerated else _usable(IMPLIED_HEADROOM_MB)
    return Budget(_mebibytes(weights), _mebibytes(weights + state), usable)


def _usable(headroom: int) -> int:
    try:
        return max(0, (total_bytes() >> 20) - int(os.environ.get(HEADROOM) or headroom))
    except ValueError:
        raise LoadError(f"{HEADROOM} should be a whole number, not {os.environ[HEADROOM]!r}.") from None


def _mebibytes(size: int) -> int:
    return -(-size >> 20)
