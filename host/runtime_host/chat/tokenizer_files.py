"""Reads a model folder's tokenizer and chat template, as editors and older versions of transformers saved them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Regex, pre_tokenizers

from runtime_host.routing import explain
from runtime_host.spec import LoadError

from .vocabulary import load_tokenizer

TEXT_FILES = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
)
MIN_TEKKEN_VOCABULARY = 100_001
OTHER_FAMILY_TOKENS = ("<|begin_of_text|>", "<|endoftext|>")
"""The vocabularies of Llama 3, Qwen and OpenAI each have one of these."""


def read_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer, with one chat template or none."""
    try:
        with _without_byte_order_marks(folder) as readable:
            tokenizer = load_tokenizer(readable)
    except LoadError:
        for file in _text_files(folder):  # transformers does not say which file is damaged, or where.
            if file.suffix == ".json":
                read_config(file)
        raise
    if _needs_mistral_regex(read_config(folder / "config.json"), tokenizer):
        from .gguf_text import SPLITTINGS

        [pattern] = SPLITTINGS["tekken"].patterns
        tokenizer.backend_tokenizer.pre_tokenizer[0] = pre_tokenizers.Split(Regex(pattern), "isolated")
    # A vision model may keep its template only with its processor.
    template = tokenizer.chat_template or read_config(folder / "chat_template.json").get("chat_template")
    tokenizer.chat_template = joined_template(template) if isinstance(template, Mapping) else template
    return tokenizer


def joined_template(named: Mapping[str, str]) -> str | None:
    """One template that renders `tool_use` for a request with tools, as transformers and llama.cpp choose it."""
    default, tool_use = named.get("default"), named.get("tool_use")
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops the newline that ends a template, and the one that follows a tag.
    default, tool_use = default.removesuffix("\n"), tool_use.removesuffix("\n")
    return f"{{% if tools %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def read_config(file: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    try:
        config = json.loads(file.read_bytes()) if file.exists() else {}
    except (OSError, ValueError) as error:
        raise LoadError(f"Cannot read {file}: {explain(error)}") from error
    if not isinstance(config, dict):
        raise LoadError(f"{file} should hold a JSON object.")
    return config


@contextmanager
def temporary_folder(files: Mapping[str, bytes], origin: Path) -> Iterator[Path]:
    """A folder that holds `files`. Errors name `origin` in its place."""
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_bytes(content)
        try:
            yield Path(folder)
        except LoadError as error:
            raise LoadError(str(error).replace(folder, str(origin))) from error


def _text_files(folder: Path) -> list[Path]:
    return [folder / name for name in TEXT_FILES if (folder / name).exists()]


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """transformers refuses a JSON file that has a byte order mark, and puts a template's mark into every prompt."""
    recoded = {}
    for file in _text_files(folder):
        try:
            content = file.read_bytes().decode("utf-8-sig").encode()
        except (OSError, UnicodeDecodeError) as error:
            raise LoadError(f"Cannot read {file} as UTF-8 text: {explain(error)}") from error
        if len(content) != file.stat().st_size:
            recoded[file.name] = content
    if not recoded:
        yield folder
        return
    with temporary_folder(recoded, folder) as copy:
        for file in folder.iterdir():
            if file.name not in recoded:
                (copy / file.name).symlink_to(file.absolute())
        yield copy


def _needs_mistral_regex(config: Mapping[str, Any], tokenizer: Any) -> bool:
    """Before version 5, transformers converted Mistral's Tekken vocabulary with Llama 3's rule for splitting text.

    Its `fix_mistral_regex` also rewrites any other large vocabulary in a model of Mistral's shape, so it is not used.
    """
    major, backend = str(config.get("transformers_version")).partition(".")[0], tokenizer.backend_tokenizer
    if config.get("model_type") != "mistral" or (major.isdecimal() and int(major) >= 5):
        return False
    if tokenizer.init_kwargs.get("fix_mistral_regex") is False or len(tokenizer) < MIN_TEKKEN_VOCABULARY:
        return False
    if backend.token_to_id("<s>") != 1 and any(backend.token_to_id(each) is not None for each in OTHER_FAMILY_TOKENS):
        return False
    steps: Any = backend.pre_tokenizer if isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence) else ()
    return [type(step) for step in steps] == [pre_tokenizers.Split, pre_tokenizers.ByteLevel]
