"""Chooses one model among the GGUF files of a hub repository, by llama.cpp's rules, and finds it in the cache."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

PART = re.compile(r"(-\d{5}-of-(\d{5}))?\.gguf$", re.IGNORECASE)
DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
_DRAFT = "(mtp|dflash|eagle3|dspark)-"
_SIDECAR = re.compile(rf"mmproj|^{_DRAFT}|^imatrix|imatrix(_\w+)?\.gguf$", re.IGNORECASE)
"""Projectors, draft heads and importance matrices lie beside a model, and are not models."""
_LIKELY_SIDECAR = re.compile(f"{_DRAFT}|imatrix")
"""llama.cpp skips these names too, but some repositories give one to every model."""


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each model that has them all, by its name without the suffix."""
    parts: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        if (suffix := PART.search(file)) and not _SIDECAR.search(PurePosixPath(file).name):
            parts.setdefault((file[: suffix.start()], int(suffix[2] or 1)), []).append(file)
    return {name: found for (name, count), found in parts.items() if len(found) == count}


def labelled(names: Collection[str], label: str) -> list[str]:
    """The best matches for QUANT, or for a file's name. There are several only if nothing tells them apart.

    With no label, it is the first default that is there, or else the first model.
    """
    likely = [name for name in names if not _LIKELY_SIDECAR.search(PurePosixPath(name).name)] or list(names)
    if label in ("", "latest"):
        return next(filter(None, (labelled(likely, quant) for quant in DEFAULT_QUANTS)), sorted(likely)[:1])
    # Q4_K is not Q4_K_M, and F16 is not BF16.
    wanted = re.escape(PART.sub("", label))
    for pattern, among in (
        (rf"^{wanted}$", names),
        (rf"(^|[-_./]){wanted}$", likely),
        (rf"(^|[-./]){wanted}[-.]", likely),
        (rf"(^|[-_./]){wanted}$", names),
    ):
        if found := [name for name in among if re.search(pattern, name, re.IGNORECASE)]:
            return _plainest(found)
    return []


def _plainest(names: list[str]) -> list[str]:
    """Leaves out each name that only adds words to another, as m-UD-Q4_K_M and extra/m-Q4_K_M do to m-Q4_K_M."""
    words = {name: set(re.split(r"[-./]", name.lower())) for name in names}
    return [name for name in names if not any(other < words[name] for other in words.values())]


def cached_models(repository: str) -> dict[str, Path]:
    """The first part of each whole model, from any revision. The current revision wins, and then the newest."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    current = ref.read_text() if (ref := root / "refs" / "main").is_file() else None
    found: dict[str, Path] = {}
    for folder in sorted(root.glob("snapshots/*/"), key=lambda each: (each.name == current, each.stat().st_mtime)):
        files = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
        found |= {name: folder / parts[0] for name, parts in gguf_models(files).items()}
    return found


def cached_listing(repository: str) -> list[str]:
    """All the repository's files as of the last download, or none if the cache has no record of them."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return [file.path for file in get_cached_repo_tree(repository)]
    except errors.CachedRepoTreeNotFoundError:
        return []
