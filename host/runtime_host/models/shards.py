"""Reads a folder of safetensors."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open

from runtime_host.spec import Format, LoadError

from .checkpoint import Tensor, read_json
from .digests import Digest, Stamp

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt")
FORMATS: Mapping[str, Format] = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")
WRAPPERS = re.compile(
    r"^((module|_orig_mod|pretrained_model|base_model\.model)\.)+"
    r"|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
    r"|(?<=language_model\.)language_model\."
)
"""What DDP, torch.compile, FSDP, TRL and PEFT add to a tensor's name, and a prefix that saving again can repeat."""


class Index(BaseModel):
    weight_map: dict[str, str]


def read_shards(folder: Path) -> dict[str, Tensor]:
    return read_files(shard_files(folder))


def read_files(files: Sequence[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    homes: dict[str, Path] = {}
    for file in files:
        with _opened(file) as shard:
            digest = Digest(file, Stamp.of(file))
            for key in shard.offset_keys():
                if homes.setdefault(name := WRAPPERS.sub("", key), file) != file:
                    raise LoadError(f"tensor {name!r} is in both {homes[name].name} and {file.name}")
                if name in tensors:
                    raise LoadError(f"{file.name} has two tensors that stand for {name!r}")
                header = shard.get_slice(key)
                shape, dtype = tuple(header.get_shape()), FORMATS.get(header.get_dtype(), header.get_dtype())
                tensors[name] = Tensor(shape, dtype, partial(_read, digest, key), partial(digest.identity, key))
    return tensors


def shard_files(folder: Path) -> list[Path]:
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if (folder / INDEX).exists():
        names = sorted(set(read_json(folder / INDEX, Index).weight_map.values()))
        for name in names:
            # Judged by name, not by target: the hub's cache links every file to a blob outside the folder.
            if PurePath(name).anchor or ".." in PurePath(name).parts or not name.isprintable():
                raise LoadError(f"{INDEX} names a shard outside the model's folder: {name!r}")
        files = [folder / name for name in names]
        # A converter that shards the weights anew may copy its source's index, as mlx-vlm does.
        return files if any(map(Path.exists, files)) else _numbered_shards(folder) or files
    if files := _numbered_shards(folder):
        return files
    if pickles := sorted(file.name for glob in PICKLES for file in folder.glob(glob)):
        raise LoadError(f"{folder} has only pickled weights ({pickles[0]}), which can run code; it needs safetensors")
    raise LoadError(f"{folder} has neither {SINGLE} nor {INDEX}")


def _numbered_shards(folder: Path) -> list[Path]:
    """The folder's shards, if they are exactly one whole set."""
    found = {file: int(match[1]) for file in folder.glob("model-*") if (match := SHARD.fullmatch(file.name))}
    return sorted(found) if set(found.values()) == {len(found)} else []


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
        file.require_unchanged()
        return tensor
