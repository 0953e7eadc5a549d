"""Turn MODEL, a path or a hub id, into files on this machine."""

import glob
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from runtime_host.spec import Artifact, LoadError

from .plugins import explain

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
PART = re.compile(r"(-\d{5}-of-(\d{5}))?\.gguf$")
COMPANION = re.compile(r"mmproj|imatrix|(^|/)mtp-", re.IGNORECASE)
"""GGUF files that lie beside a model, and are none."""
SINGLE_FILES = {".gguf": "llama-cpp", ".litertlm": "litert-lm"}
"""The runtime class of each."""
INDEX = "model.safetensors.index.json"
NEEDED = [
    "config.json",
    "generation_config.json",
    "model*.safetensors",
    INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "vocab.txt",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "[0-9]_*/config.json",
    "[0-9]_*/model.safetensors",
]
"""All that is ever downloaded: no code, no pickles, and no second copy of the weights."""
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Within it, what is not on this machine is a LoadError, and the hub is never asked."""
    outer = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(outer)


def resolve(model: str, update: bool = False) -> Artifact:
    """The hub is asked only about what is not cached, or with `update`."""
    path = path_of(model)
    single = SINGLE_FILES.get(path.suffix.lower())
    if path.is_file() and single:
        return Artifact(path.absolute(), single)
    if path.is_file():
        raise LoadError(f"{model} is not a model. Name the folder that holds config.json and the weights.")
    repository, _, label = model.partition(":")
    if label and HUB_ID.fullmatch(repository) and not path.is_dir():
        return Artifact(_fetch_gguf(repository, label, update), SINGLE_FILES[".gguf"])
    if not path.is_dir():
        if not HUB_ID.fullmatch(model) or single:
            raise LoadError(f"There is no model folder or file at {model}.")
        path = _fetch(model, update)
    if not (path / "config.json").is_file():
        hint = "".join(f" To run a GGUF, name the file, such as {file}." for file in sorted(path.glob("*.gguf"))[:1])
        advice = " Name the folder that holds that file and the weights."
        raise LoadError(f"{model} is not a model: it has no config.json.{hint or advice}")
    return Artifact(path.absolute(), _folder_class(path))


def resolve_adapter(adapter: str) -> Path:
    """The folder of a PEFT adapter."""
    path = path_of(adapter)
    if path.is_dir():
        return path.absolute()
    if path.exists() or not HUB_ID.fullmatch(adapter):
        raise LoadError(f"There is no adapter's folder at {adapter}.")
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(adapter, allow_patterns=ADAPTER, local_files_only=True))
        if all((folder / name).exists() for name in ADAPTER):
            return folder
    with _downloading(adapter) as download:
        return download(adapter, ADAPTER)


def path_of(name: str) -> Path:
    """One that the system can be asked about."""
    try:
        (path := Path(name).expanduser()).exists()
    except (OSError, RuntimeError) as error:
        raise LoadError(f"Cannot look for {name[:200]}: {getattr(error, 'strerror', error)}") from error
    return path


def _folder_class(folder: Path) -> str:
    """mlx-lm marks the folders that it has quantised. Whatever loads a damaged config.json says what is wrong."""
    with suppress(OSError, ValueError, AttributeError):
        if json.loads((folder / "config.json").read_bytes()).get("quantization"):
            return "mlx"
    return "safetensors"


def _fetch(model: str, update: bool) -> Path:
    from huggingface_hub import errors, list_repo_files, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(model, allow_patterns=NEEDED, local_files_only=True))
        if not update and _has_weights(folder) and _has_settings(folder) and any(folder.glob("tokenizer*")):
            return folder
    with _downloading(model) as download:
        if update:
            list_repo_files(model)  # With no answer from the hub, a download would settle for the cache.
        folder = download(model, NEEDED)
        if _has_weights(folder):
            return folder
        if models := gguf_models(list_repo_files(model)):
            raise LoadError(f"{model} holds GGUF files. Choose one as {model}:QUANT, from {', '.join(models)}.")
    raise LoadError(f"{model} has no safetensors weights. Pickled weights are never loaded.")


def _fetch_gguf(repository: str, label: str, update: bool) -> Path:
    """The first part of the one model whose name is, or ends in, `label`."""
    from huggingface_hub import errors, list_repo_files, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(repository, allow_patterns=[], local_files_only=True))
        models = gguf_models(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf") if file.exists())
        if not update and len(names := labelled(models, label)) == 1:
            return folder / models[names[0]][0]
    with _downloading(repository) as download:
        models = gguf_models(list_repo_files(repository))
        if len(names := labelled(models, label)) != 1:
            listed = ", ".join(names or models) or "none"
            raise LoadError(
                f"{repository} has {'several' if names else 'no'} GGUF models named {label}. It has: {listed}."
            )
        parts = models[names[0]]
        return download(repository, list(map(glob.escape, parts))) / parts[0]


def gguf_models(files: Iterable[str]) -> dict[str, list[str]]:
    """The parts of each model that has them all, by its name without the suffix."""
    parts: dict[tuple[str, int], list[str]] = {}
    for file in sorted(files):
        if (suffix := PART.search(file)) and not COMPANION.search(file):
            parts.setdefault((file[: suffix.start()], int(suffix[2] or 1)), []).append(file)
    return {name: found for (name, count), found in parts.items() if len(found) == count}


def labelled(names: Iterable[str], label: str) -> list[str]:
    """Q4_K is not Q4_K_M, and F16 is not BF16. A whole name counts before the end of another."""
    label = PART.sub("", label).lower()
    ending = [name for name in names if re.search(rf"(^|[-_./]){re.escape(label)}$", name.lower())]
    return [name for name in ending if name.lower() == label] or ending


@contextmanager
def _downloading(model: str) -> Iterator[Callable[[str, list[str]], Path]]:
    if _offline.get():
        raise LoadError(f"{model} is not on this machine, and a request never starts a download. Pull it first.")

    from huggingface_hub import errors

    from .download import download

    try:
        yield download
    except LoadError:
        raise
    except errors.GatedRepoError as error:
        raise LoadError(f"{model} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        advice = "Check its spelling, as in OWNER/NAME. If it is private, run `hf auth login`."
        raise LoadError(f"{model} is neither a folder nor a model that you can read on the hub. {advice}") from error
    except Exception as error:
        problem = f"{model} is not a folder, is not fully cached, and cannot be downloaded"
        advice = "Check the name, the network and the disk's room, and try again. Finished files are kept."
        raise LoadError(f"{problem}: {explain(error.__cause__ or error).rstrip('.')}. {advice}") from error


def _has_weights(folder: Path) -> bool:
    """Other programs share the cache, and may have fetched only a part of a model. Loading reports a damaged index."""
    try:
        shards = [folder / shard for shard in json.loads((folder / INDEX).read_bytes())["weight_map"].values()]
    except FileNotFoundError:
        shards = [folder / "model.safetensors"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        shards = []
    return all(map(Path.exists, shards))


def _has_settings(folder: Path) -> bool:
    """transformers fetches an encoder without the files that say how to pool it. Loading reports a damaged file."""
    try:
        classes = json.loads((folder / "config.json").read_bytes()).get("architectures") or ()
        if not (folder / "modules.json").exists():
            return not any(name.endswith(("Model", "ForMaskedLM")) for name in classes)
        modules = json.loads((folder / "modules.json").read_bytes())
        return all((folder / each["path"]).exists() for each in modules if not each["type"].endswith("Normalize"))
    except FileNotFoundError:
        return False
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return True
