"""Whether a model fits in memory."""

import glob
import os
import re
from typing import Literal, NamedTuple

from runtime_host.spec import Artifact, Device, Graph, KVSpace, LoadError, pages_for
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


class Allowance(NamedTuple):
    """What a host that has other models grants to one."""

    most: int | None = None
    """Bytes, for its weights and pools together."""
    pool_share: float = 1
    """The most that a pool of the default size takes of what the weights leave."""


class Footprint(NamedTuple):
    """What a model has taken, in bytes."""

    weights: int = 0
    pools: int = 0
    accelerator_free: int | None = None
    """What it found free, if it runs on one."""


def file_bytes(artifact: Artifact) -> int:
    """Of the weights."""
    path = artifact.path
    if path.is_dir():
        files = [*path.glob("model*.safetensors")] or [*path.iterdir()]
    else:
        stem, several = re.subn(r"-\d{5}-of-", "-*-of-", glob.escape(path.name))
        files = [*path.parent.glob(stem)] if several else [path]
    return sum(file.stat().st_size for file in files if file.is_file())


def declared(least: int, recommended: int) -> Budget:
    return Budget(least, recommended, _usable(DECLARED_HEADROOM_MB))


def of_files(artifact: Artifact) -> Budget:
    """For an Engine, whose state the host cannot size."""
    size = file_bytes(artifact)
    return Budget(_mebibytes(size), _mebibytes(size), _usable(IMPLIED_HEADROOM_MB))


def of_graph(graph: Graph, device: Device, context: int | None, accelerated: bool) -> Budget:
    """The weights in the formats that they will run in, and keys and values for one request."""
    weights, tokens = graph.weight_bytes, context or DEFAULT_CONTEXT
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
