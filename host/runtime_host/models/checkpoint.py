"""Reads a folder of safetensors, and keeps account of the tensors that an architecture has not used."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePath
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from runtime_host.spec import Format, LoadError, Weight

from .digests import Digest, Stamp

Document = TypeVar("Document", bound=BaseModel)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
FORMATS: Mapping[str, Format] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}


class Index(BaseModel):
    weight_map: dict[str, str]


class Tensor(NamedTuple):
    file: Digest
    shape: tuple[int, ...]
    dtype: str


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors: dict[str, Tensor] = {}
        for file in _shards(folder):
            with _opened(file) as shard:
                digest = Digest(file, Stamp.of(file))
                for name in shard.offset_keys():
                    if name in self._tensors:
                        raise LoadError(
                            f"tensor {name!r} is in both {self._tensors[name].file.path.name} and {file.name}"
                        )
                    header = shard.get_slice(name)
                    self._tensors[name] = Tensor(digest, tuple(header.get_shape()), header.get_dtype())
        self._unused = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def config(self, schema: type[Document]) -> Document:
        return read_json(self._folder / "config.json", schema)

    @property
    def precision(self) -> Format:
        """The format that most of the values are stored in."""
        values = dict.fromkeys(FORMATS.values(), 0)
        for tensor in self._tensors.values():
            if tensor.dtype in FORMATS:
                values[FORMATS[tensor.dtype]] += math.prod(tensor.shape)
        return max(values, key=values.__getitem__)

    def weight(self, name: str, *shape: int) -> Weight:
        """A tensor that must be there, in this shape."""
        if name not in self._tensors:
            raise LoadError(f"the checkpoint lacks tensor {name!r}")
        file, found, dtype = self._tensors[name]
        if dtype not in FORMATS:
            raise LoadError(f"tensor {name!r} has dtype {dtype}; the supported ones are {', '.join(FORMATS)}")
        if found != shape:
            raise LoadError(f"tensor {name!r} has shape {found}, but config.json implies {shape}")
        self._unused.discard(name)
        return Weight(name, shape, FORMATS[dtype], partial(_read, file, name), lambda: f"{file.sha256} {name}")

    def skip(self, *patterns: str) -> None:
        """Allow the tensors that match these globs to go unused."""
        self._unused = {name for name in self._unused if not any(fnmatchcase(name, glob) for glob in patterns)}

    def require_all_used(self) -> None:
        if names := sorted(self._unused):
            more = f" and {len(names) - 5} more" if names[5:] else ""
            raise LoadError(f"the architecture has no use for tensor {', '.join(map(repr, names[:5]))}{more}")


def read_json(file: Path, schema: type[Document]) -> Document:
    try:
        return schema.model_validate(json.loads(file.read_bytes()))
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        found = f", not {first['input']!r}" if isinstance(first["input"], str | int | float) else ""
        problem = first["msg"].removeprefix("Value error, ") + found
        raise LoadError(": ".join(filter(None, (file.name, where, problem)))) from error
    except ValueError as error:
        raise LoadError(f"{file.name} is not valid JSON: {error}") from error


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX, Index).weight_map.values()))
        for name in names:
            # Judged by name, not by target: the hub's cache links every file to a blob outside the folder.
            if PurePath(name).anchor or ".." in PurePath(name).parts or not name.isprintable():
                raise LoadError(f"{INDEX} names a shard outside the model's folder: {name!r}")
        return [folder / name for name in names]
    if pickles := sorted(file.name for glob in PICKLES for file in folder.glob(glob)):
        raise LoadError(f"{folder} has only pickled weights ({pickles[0]}), which can run code; it needs safetensors")
    raise LoadError(f"{folder} has neither {SINGLE} nor {INDEX}")


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as shard:
            yield shard
    except FileNotFoundError as error:
        raise LoadError(f"{file} is missing") from error
    except (OSError, SafetensorError) as error:
        raise LoadError(f"{file} is truncated or unreadable: {error}") from error


def _read(file: Digest, name: str) -> NDArray[Any]:
    """Opens the file anew, so that its mapping does not outlive the read."""
    with _opened(file.path) as shard:
        tensor: NDArray[Any] = shard.get_tensor(name)
        if Stamp.of(file.path) != file.stamp:
            raise LoadError(f"{file.path} changed while it was being loaded")
        return tensor
