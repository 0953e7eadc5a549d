"""What is kept on disk. Other programs may use the same home, so a folder alone never makes a file ours."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from runtime_host.spec import cache_folder, data_folder

DRAFT = r"|tmp[0-9a-f]{16}"
"""What a process that was killed had begun to write."""
TAG = b"RHCACHE"
KEYED = r"[0-9a-f]{32}\.bin"
CACHES = {
    "weights": ("weights packed for the kernels", KEYED + DRAFT),
    "kernels": ("compiled CPU kernels", KEYED + DRAFT),
    "triton": ("compiled GPU kernels", r"[A-Z2-7]{52}"),
    "litert": ("weights packed by LiteRT-LM", r"[0-9a-f]{32}"),
    "state": ("prompts cached by --cache-disk", r"[0-9a-f]{64}" + DRAFT),
    "records": ("verification records", r".+-[0-9a-f]{16}\.json" + DRAFT),
    "digests": ("hashes of models' files", KEYED + DRAFT),
    "openings": ("marks of devices that have opened", KEYED + DRAFT),
    "merges": ("tokenizers' merges, from GGUF files", KEYED + DRAFT),
}
"""By folder: what it holds, and the names of our entries in it."""
DATA = {
    "receipts": ("receipts of replies", "receipts", r"v\d+\.sqlite3(-wal|-shm|-journal)?"),
    "history": ("lines typed in `run`", "history", r"v\d+\.txt"),
    "admission": ("the admission service's leases and tokens", "", r"admission\.sqlite3(-wal|-shm|-journal|\.lock)?"),
    "admin-key": ("the key for /admin/", "", r"admin\.key"),
}


class Store(NamedTuple):
    name: str
    content: str
    remade: bool
    """Whether it is made again when it is needed."""
    folder: Path
    entries: list[Path]

    def measure(self) -> tuple[int, int]:
        """Files and bytes. Links are not followed."""
        sizes = []
        for file in (file for entry in self.entries for file in _files(entry)):
            with suppress(FileNotFoundError):
                sizes.append(file.lstat().st_size)
        return len(sizes), sum(sizes)


def history_file() -> Path:
    """The name holds the format's version."""
    return data_folder() / "history" / "v1.txt"


def stores() -> list[Store]:
    cache, data = cache_folder(), data_folder()
    found = [
        Store(name, content, True, cache / name, _entries(cache / name, names))
        for name, (content, names) in CACHES.items()
    ]
    for folder in _entries(cache, ".+"):
        if folder.name not in CACHES | DATA and (files := list(filter(_is_tagged, _entries(folder, KEYED)))):
            found.append(Store(folder.name, "cached by a plugin", True, folder, files))
    return found + [
        Store(name, content, False, data / folder, _entries(data / folder, names))
        for name, (content, folder, names) in DATA.items()
    ]


def _entries(folder: Path, names: str) -> list[Path]:
    with suppress(OSError):
        return sorted(entry for entry in folder.iterdir() if re.fullmatch(names, entry.name))
    return []


def _is_tagged(file: Path) -> bool:
    """By `cache_save`, of any version."""
    with suppress(OSError), file.open("rb") as stream:
        return stream.read(len(TAG)) == TAG
    return False


def _files(entry: Path) -> Iterator[Path]:
    if entry.is_symlink() or not entry.is_dir():
        yield entry
    else:
        yield from (Path(folder, name) for folder, _, names in os.walk(entry) for name in names)
