"""The files of a model, and their hashes."""

import glob
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from runtime_host.models.digests import Digest, Stamp
from runtime_host.models.gguf.tensors import PART
from runtime_host.models.recipe import read_modules
from runtime_host.models.shards import shard_files
from runtime_host.spec import LoadError, available_threads

from .locking import ModelFile

READ = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "*processor_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
)
"""What loading a folder may read. A README, an export for another runtime, or a lock beside them decides nothing."""


def model_files(model: Path) -> list[Path]:
    if model.is_dir():
        folders = {model}
        with suppress(LoadError):  # Only an embedding model has modules.
            folders.update(module.folder for module in read_modules(model))
        files = {file for folder in folders for pattern in READ for file in folder.glob(pattern) if not file.is_dir()}
        with suppress(LoadError):  # Loading reports a folder without weights. An index may put its shards anywhere.
            files.update(shard_files(model))
        return sorted(files)
    if first := PART.fullmatch(model.name):
        return sorted(model.parent.glob(f"{glob.escape(first[1])}-?????{model.name[first.end(2) :]}"))
    return [model]


def changed_since(files: Sequence[Path], moment: float) -> bool:
    """Whether any has been written to, or replaced by a link to another. Raises OSError."""
    return any(moment < status.st_ctime <= time.time() for file in files for status in (file.stat(), file.lstat()))


def is_later_shard(file: Path) -> bool:
    return bool((shard := PART.fullmatch(file.name)) and int(shard[2]) > 1)


def sha256_of(files: Sequence[Path]) -> list[str]:
    """A file is hashed again only after it has been written to."""
    try:
        with ThreadPoolExecutor(available_threads()) as pool:
            return list(pool.map(lambda file: Digest(file, Stamp.of(file)).sha256, files))
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def described(root: Path, files: Sequence[Path]) -> list[ModelFile]:
    return [
        ModelFile(path=file.relative_to(root).as_posix(), size=file.stat().st_size, sha256=f"sha256:{digest}")
        for file, digest in zip(files, sha256_of(files), strict=True)
    ]
