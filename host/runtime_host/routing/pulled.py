"""The models that lie whole in the Hugging Face cache."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal

from runtime_host.models import ARCHITECTURES, SIGHTED, Identity
from runtime_host.models.bert import FAMILIES
from runtime_host.models.checkpoint import read_json
from runtime_host.models.embedding import embeds
from runtime_host.models.whisper import is_whisper
from runtime_host.spec import LoadError

from .gguf_repos import gguf_models, labelled
from .resolve import HUB_ID, offline, resolve

KNOWN = {*ARCHITECTURES, *SIGHTED, *FAMILIES, "whisper"}


def pulled_models() -> dict[str, str | None]:
    """By the name that MODEL would give it: why it cannot run, where that is plain without loading it."""
    found: dict[str, str | None] = {}
    with offline():
        for name in _candidates():
            with suppress(LoadError, OSError, ValueError, KeyError):  # Other programs share the cache.
                if not Path(name).exists():  # Else the name would lead to that path.
                    found[name] = _objection(name, resolve(name).path)
    return found


@cache
def kind_of(model: str) -> Literal["chat", "speech", "embedding"]:
    """Without loading it. Rerankers count as embedding models, and whatever is not a folder as a chat model."""
    with offline(), suppress(LoadError, OSError):
        path = resolve(model).path
        return "embedding" if embeds(path) else "speech" if is_whisper(path) else "chat"
    return "chat"


def _objection(name: str, path: Path) -> str | None:
    if path.is_dir() and (kind := read_json(path / "config.json", Identity).model_type) not in KNOWN:
        return f"{name} has the architecture {kind!r}, which this host does not know."
    return None


def _candidates() -> Iterator[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    for folder in sorted(Path(HF_HUB_CACHE).glob("models--*")):
        if HUB_ID.fullmatch(repository := folder.name.removeprefix("models--").replace("--", "/")):
            yield repository
            files = folder.glob("snapshots/*/**/*.gguf")
            models = gguf_models({Path(*file.relative_to(folder).parts[2:]).as_posix() for file in files})
            for name in models:
                label = re.split(r"[-./]", name)[-1]
                yield f"{repository}:{label if labelled(models, label) == [name] else name}"
