"""An image as a request gives it, with the checks that need no decoding."""

import re
import secrets
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, Self

MOST_IMAGES = 100
MOST_IMAGE_BYTES = 32 << 20
MOST_PIXELS = 80_000_000
LONGEST_SIDE = 65_535
DETAILS = ("auto", "low", "high", "original")
DATA_URL = re.compile(r"\s{0,200}data:[^,]{0,200}; ?base64,", re.IGNORECASE)
MARK_START = str(10**20 + secrets.randbelow(10**20))
MARK = re.compile(rf"({MARK_START}\d{{30}})")
AS_DATA = "this server fetches no URL and opens no file, so send the image itself"


@dataclass(frozen=True)
class Image:
    """Its constructors raise ValueError."""

    source: Any = field(repr=False)
    """A file's content, as bytes or in base64; or one of Pillow's images."""
    brief: bool = False
    mark: str = field(default_factory=lambda: f"{MARK_START}{secrets.randbelow(10**30):030}", repr=False)
    """It holds the image's place in a message's text. Digits survive whatever a template does to them."""

    def __post_init__(self) -> None:
        source = self.source
        size = len(source) if isinstance(source, bytes) else len(source) * 3 // 4 - 2 if isinstance(source, str) else 0
        if size > MOST_IMAGE_BYTES:
            raise ValueError(f"an image may be at most {MOST_IMAGE_BYTES >> 20} MiB")

    @classmethod
    def of(cls, given: object, detail: object = None) -> Self:
        """JSON can give only a string, which must be a data URL. A Path, bytes and Pillow's images are for Python."""
        if detail is not None and detail not in DETAILS:
            raise ValueError(f"an image's detail should be one of {', '.join(DETAILS)}")
        if isinstance(given, PathLike):
            try:
                with Path(given).open("rb") as file:
                    given = file.read(MOST_IMAGE_BYTES + 1)
            except OSError as error:
                raise ValueError(f"the file cannot be read ({error.strerror})") from error
        elif isinstance(given, str) and (header := DATA_URL.match(given)):
            given = given[header.end() :]
        elif not (isinstance(given, bytes) or hasattr(given, "getexif")):
            raise ValueError(f"{AS_DATA}, as data:image/png;base64,...")
        return cls(given, detail == "low")
