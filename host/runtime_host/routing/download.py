"""Fetch some of a repository's files, with one progress bar."""

import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

BYTES_BAR = "huggingface_hub.snapshot_download"
"""The library has two more, for the files and for the network's own bytes."""


def download(repository: str, patterns: list[str]) -> Path:
    """Where standard error is not a terminal, one line says why the start is slow."""
    title = f"Downloading {repository}"
    unsaid = iter([] if sys.stderr.isatty() else [f"{title}\n"])

    class Bar(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            self._counts_bytes = settings.get("name") == BYTES_BAR
            look = {"desc": title, "leave": False, "bar_format": None, "delay": 0.2, "dynamic_ncols": True}
            super().__init__(*arguments, **settings | (look if self._counts_bytes else {"disable": True}))  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            if n and self._counts_bytes:
                sys.stderr.write(next(unsaid, ""))  # Several threads call this.
            super().update(n)

    return Path(snapshot_download(repository, allow_patterns=patterns, tqdm_class=Bar))
