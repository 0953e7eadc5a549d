"""Files that can be made again: compiled kernels, packed weights and digests.

A file is a version tag, a checksum and the content. It appears whole or not at all, so processes can share the cache.
One that is damaged or of another version counts as absent, and a cache that cannot be written is done without.
"""

import errno
import os
import shutil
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
        write_whole(path, _TAG, xxhash.xxh3_128_digest(content), content, optional=True)


def write_whole(path: Path, *parts: bytes | memoryview, mode: int = 0o600, optional: bool = False) -> None:
    """Write a file that appears whole or not at all. A link is replaced, never written through. Raises OSError.

    An `optional` file never takes the last of a disk.
    """
    if optional and shutil.disk_usage(path.parent).free < sum(map(len, parts)) + _SPARE_BYTES:
        raise OSError(errno.ENOSPC, "The disk is nearly full")
    draft = path.parent / f"tmp{os.urandom(8).hex()}"
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines(parts)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def source_digest(folder: Path, *patterns: str, besides: object = None) -> str:
    """Names the code in a folder, or those parts of it, with the repr of anything else that decides what it does."""
    files = (file for pattern in patterns or ["**/*.py"] for file in sorted(folder.glob(pattern)))
    return xxhash.xxh3_64_hexdigest(b"".join([repr(besides).encode(), *map(Path.read_bytes, files)]))


def _path(kind: str, key: str) -> Path:
    return cache_folder() / kind / f"{xxhash.xxh3_128_hexdigest(key.encode(errors='surrogateescape'))}.bin"


@cache
def _prune(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(OSError):
            if file.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                file.unlink()
