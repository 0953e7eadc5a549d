"""The SHA-256 of weight files, each worked out once."""

import hashlib
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from runtime_host.spec import LoadError, cache_load, cache_save

_SETTLED_NS = 2 * 10**9
"""A file system's clock is coarse, so a file this new could change again and keep its stamp."""


class Stamp(NamedTuple):
    """A file as it is now. Any write changes it: even one that restores the time of modification moves `changed`."""

    path: Path
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class Digest:
    path: Path
    stamp: Stamp

    @cached_property
    def sha256(self) -> str:
        if known := cache_load("digests", repr(self.stamp)):
            return bytes(known).hex()
        settled = time.time_ns() - self.stamp.changed > _SETTLED_NS
        with self.stamp.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if settled:
            cache_save("digests", repr(self.stamp), digest)
        return digest.hex()

    def identity(self, tensor: str) -> str:
        return f"{self.sha256} {tensor}"

    def require_unchanged(self) -> None:
        if Stamp.of(self.path) != self.stamp:
            raise LoadError(f"{self.path} changed while it was being loaded")
