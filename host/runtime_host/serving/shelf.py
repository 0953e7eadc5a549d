"""A folder of files that only the user can read, kept under a size by dropping the least recently used."""

import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from runtime_host.spec import LoadError, write_whole

log = logging.getLogger(__name__)


class Shelf:
    """Every change is made by one background thread. Several processes may share the folder, and so its cap."""

    def __init__(self, folder: Path, cap: int) -> None:
        self.folder, self.cap = folder, cap
        self._sizes: dict[str, int] = {}
        """The least recently used first."""
        self._seen = 0
        self._warned = False
        try:
            self._make_room(0)
            folder.chmod(0o700)
        except OSError as error:
            raise LoadError(f"Cannot use {folder} for --cache-disk: {error.strerror}.") from error
        self._thread = ThreadPoolExecutor(1)

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def read(self, name: str) -> bytes:
        """Empty if it has gone."""
        with suppress(OSError):
            return (self.folder / name).read_bytes()
        return b""

    def write(self, name: str, content: bytes) -> Future[bool]:
        return self._thread.submit(self._write, name, content)

    def touch(self, names: Sequence[str]) -> None:
        """Mark them as used just now, the first most recently."""
        self._thread.submit(self._touch, names)

    def discard(self, name: str) -> None:
        self._thread.submit(self._discard, name).result()

    def close(self) -> None:
        self._thread.shutdown()

    def _write(self, name: str, content: bytes) -> bool:
        try:
            self._make_room(len(content))
            write_whole(self.folder / name, content, optional=True)
            self._sizes[name], self._seen = len(content), self.folder.stat().st_mtime_ns
            return True
        except OSError as error:
            if not self._warned:
                log.warning("Prefixes are not being saved in %s: %s.", self.folder, error.strerror)
            self._warned = True
            return False

    def _touch(self, names: Sequence[str]) -> None:
        for now, name in enumerate(reversed(names), time.time_ns()):
            with suppress(OSError, KeyError):
                self._sizes[name] = self._sizes.pop(name)
                os.utime(self.folder / name, ns=(now, now))

    def _discard(self, name: str) -> int:
        with suppress(OSError):
            (self.folder / name).unlink()
        return self._sizes.pop(name, 0)

    def _make_room(self, size: int) -> None:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # The user may clear the cache at any time.
        if self._seen != self.folder.stat().st_mtime_ns:  # Another process has changed it.
            files = []
            for entry in os.scandir(self.folder):
                with suppress(FileNotFoundError):
                    files.append((entry.stat().st_mtime_ns, entry.name, entry.stat().st_size))
            self._sizes = {name: size for _, name, size in sorted(files)}
        excess = sum(self._sizes.values()) + size - self.cap
        while excess > 0 and self._sizes:
            excess -= self._discard(next(iter(self._sizes)))
