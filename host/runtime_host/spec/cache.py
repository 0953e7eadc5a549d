"""Files that can be made again: compiled kernels, packed weights and digests.

A file is a version tag, a checksum and the content. It appears whole or not at all, so processes can share the cache.
One that is damaged or of another version counts as absent, and a cache that cannot be written is done without.
"""

import errno
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import platformdirs
import xxhash

_TAG = b"RHCACHE1"
_HEADER = len(_TAG) + xxhash.xxh3_128().digest_size
_SPARE_BYTES = 2 << 30
"""The cache never takes the last of a disk."""
_UNUSED_SECONDS = 30 * 24 * 3600


def cache_folder() -> Path:
    return _folder("cache", platformdirs.user_cache_path)


def data_folder() -> Path:
    """For what cannot be made again."""
    return _folder("data", platformdirs.user_data_path)


def _folder(name: str, default: Callable[[str], Path]) -> Path:
    home = os.environ.get("RUNTIME_HOST_HOME")
    return Path(home, name) if home else default("runtime-host")


def cache_load(kind: str, key: str, into: memoryview | None = None) -> bytes | memoryview | None:
    """What was saved under this key, or None. It must fit `into` exactly, and a failure may leave a mess there."""
    with suppress(OSError), _path(kind, key).open("rb") as file:
        header = file.read(_HEADER)
        content = file.read() if into is None else into[: file.readinto(into)]
        if header == _TAG + xxhash.xxh3_128_digest(content) and (into is None or len(content) == len(into)):
            with suppress(OSError):
                os.utime(file.fileno())
            return content
    return None


def cache_save(kind: str, key: str, content: bytes | memoryview) -> None:
    """The key must name everything that decides the content."""
    path = _path(kind, key)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _prune(path.parent)
        write_whole(path, _TAG, xxhash.xxh3_128_digest(content), content)


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    """Write a file that appears whole or not at all, and that only the user can read. Raises OSError."""
    if shutil.disk_usage(path.parent).free < sum(map(len, parts)) + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, "The disk is nearly full")
    descriptor, name = tempfile.mkstemp(dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='surrogateescape'))}.bin"


@cache
def _prune(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(OSError):
            if file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                file.unlink()
