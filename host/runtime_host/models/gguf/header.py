"""Reads a GGUF file's header. The `gguf` package's reader takes many seconds over a large vocabulary."""

import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runtime_host.spec import LoadError

from ..digests import Digest, Stamp

_VERSIONS = (2, 3)
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array as the file holds it, since only the tokenizer needs it decoded."""

    count: int
    content: bytes

    def __iter__(self) -> Iterator[str]:
        content, length, end = self.content, _LENGTH.unpack_from, 0
        for _ in range(self.count):
            start = end + 8
            end = start + length(content, end)[0]
            yield content[start:end].decode(errors="replace")


class Entry(NamedTuple):
    shape: tuple[int, ...]
    """With the inputs last, as in NumPy."""
    type: int
    offset: int
    """From the end of the header."""


class Header:
    """In `metadata`, an array of numbers is a list, and one of strings is `Strings`."""

    def __init__(self, path: Path) -> None:
        try:
            with path.open("rb") as file:
                self.file = Digest(path, Stamp.of(path))
                if not b"GGUF".startswith(file.read(4)):
                    raise LoadError(f"{path} is not a GGUF file: it does not begin with those four letters")
                if self.file.stamp.size < 8:
                    raise EOFError
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                    self._parse(_Cursor(content))
        except FileNotFoundError as error:
            raise LoadError(f"{path} is missing") from error
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        except (EOFError, OverflowError, struct.error) as error:
            raise LoadError(f"{path} is truncated or damaged: it ends within its header") from error
        except ValueError as error:
            raise LoadError(f"{path} has a damaged header: {error}") from error

    def _parse(self, cursor: "_Cursor") -> None:
        _, version = cursor.numbers("I", 2)
        if version not in _VERSIONS:
            kind = f"of version {version}" if version & 0xFFFF else "big-endian"
            raise LoadError(f"{self.file.path} is {kind}; little-endian GGUF of versions 2 and 3 is supported")
        tensors, keys = cursor.numbers("Q", 2)
        self.metadata: dict[str, Any] = {}
        for _ in range(keys):
            if (key := cursor.string()) in self.metadata:
                raise ValueError(f"key {key!r} appears twice")
            self.metadata[key] = cursor.value()
        self.entries: dict[str, Entry] = {}
        for _ in range(tensors):
            name, shape = cursor.string(), cursor.numbers("Q", *cursor.numbers("I"))
            if name in self.entries or not 0 < len(shape) <= 4 or 0 in shape:
                raise ValueError(f"tensor {name!r} appears twice, or has no proper shape")
            self.entries[name] = Entry(tuple(reversed(shape)), cursor.numbers("I")[0], cursor.numbers("Q")[0])
        self.alignment = self.metadata.get("general.alignment", 32)
        if type(self.alignment) is not int or self.alignment < 1:
            raise ValueError("general.alignment is not a positive integer")
        self.end = cursor.at + -cursor.at % self.alignment


class _Cursor:
    """Checks each length against the file before it takes any memory."""

    def __init__(self, content: mmap.mmap) -> None:
        self._content, self.at = content, 0

    def take(self, size: int) -> bytes:
        start, self.at = self.at, self.at + size
        if self.at > len(self._content):
            raise EOFError
        return self._content[start : self.at]

    def numbers(self, code: str, count: int = 1) -> list[Any]:
        return list(np.frombuffer(self.take(count * struct.calcsize(code)), f"<{code}").tolist())

    def string(self) -> str:
        return self.take(*self.numbers("Q")).decode()

    def value(self) -> Any:
        [kind] = self.numbers("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            [number] = self.numbers(code := _code(kind))
            return float(str(np.float32(number))) if code == "f" else number  # 1e-05 as it was written.
        [kind], [count] = self.numbers("I"), self.numbers("Q")
        if kind != _STRING:
            return self.numbers(_code(kind), count)
        content, length, end = self._content, _LENGTH.unpack_from, self.at
        if count * 8 > len(content):
            raise EOFError
        for _ in range(count):
            end += 8 + length(content, end)[0]
        return Strings(count, self.take(end - self.at))


def _code(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"a value is of the unknown type {kind}")
    return _NUMBERS[kind]
