"""Turn MODEL, a path or a hub id, into files on this machine."""

import glob
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatch
from pathlib import Path

from runtime_host.spec import Artifact, LoadError

from .gguf_repos import DEFAULT_QUANTS, cached_listing, cached_models, gguf_models, labelled
from .plugins import explain

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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
        if (path := _fetch(model, update)).is_file():
            return Artifact(path, SINGLE_FILES[".gguf"])
    if not (path / "config.json").is_file():
        raise LoadError(f"{model} is not a model: it has no config.json. {_advice(path)}")
    return Artifact(path.absolute(), _folder_class(path))


def _advice(folder: Path) -> str:
    """What the user probably meant, given a folder that is not a model."""
    from runtime_host.models.lora_files import newest_subfolder

    adapter = folder if (folder / ADAPTER[0]).exists() else newest_subfolder(folder, ADAPTER[0])
    if models := gguf_models(file.name for file in folder.glob("*")):
        return f"To run a GGUF, name the file, such as {folder / models[labelled(models, '')[0]][0]}."
    if adapter != folder and (checkpoint := newest_subfolder(folder, "config.json")):
        return f"Name the folder that holds that file and the weights, such as {checkpoint}."
    if adapter:
        return f"It holds a LoRA adapter, so name its base as MODEL, and add --lora {adapter}."
    return "Name the folder that holds that file and the weights."


def resolve_adapter(adapter: str) -> Path:
    """The folder of a PEFT adapter."""
    path = path_of(adapter)
    if path.is_dir():
        return path.absolute()
    if path.name in ADAPTER and path.is_file():
        return path.parent.absolute()
    if path.exists() or not HUB_ID.fullmatch(adapter):
        raise LoadError(f"There is no adapter's folder at {adapter}. An adapter is PEFT's {' and '.join(ADAPTER)}.")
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
    """A folder of safetensors, or else the default GGUF file."""
    from huggingface_hub import errors, list_repo_files, snapshot_download

    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        folder = Path(snapshot_download(model, allow_patterns=NEEDED, local_files_only=True))
        whole = _is_listed(model) or (_has_settings(folder) and any(folder.glob("tokenizer*")))
        if not update and whole and _has_weights(folder):
            return folder
    if not update and (file := _cached_gguf(model, "")):
        return file
    with _downloading(model) as download:
        if update:
            list_repo_files(model)  # With no answer from the hub, a download would settle for the cache.
        folder = download(model, NEEDED)
        if _has_weights(folder):
            return folder
        files = list_repo_files(model)
    if gguf_models(files):
        return _fetch_gguf(model, "", update=True)
    if ADAPTER[0] in files:
        raise LoadError(f"{model} is a LoRA adapter. Name its base as MODEL, and add --lora {model}.")
    raise LoadError(f"{model} has no safetensors weights. Pickled weights are never loaded.")


def _fetch_gguf(repository: str, label: str, update: bool) -> Path:
    """The first part of the model that `label` chooses."""
    from huggingface_hub import list_repo_files

    if not update and (file := _cached_gguf(repository, label)):
        return file
    with _downloading(repository) as download:
        models = gguf_models(list_repo_files(repository))
        if len(names := labelled(models, label)) != 1:
            problem = f"has {'several' if names else 'no'} GGUF models{f' named {label}' if label else ''}"
            advice = f" Choose one as {repository}:NAME." if models else ""
            raise LoadError(f"{repository} {problem}. It has: {', '.join(names or models) or 'none'}.{advice}")
        parts = models[names[0]]
        return download(repository, list(map(glob.escape, parts))) / parts[0]


def _cached_gguf(repository: str, label: str) -> Path | None:
    """None if the hub has a better match, so that the choice does not depend on what else has been pulled."""
    if not (cached := cached_models(repository)):
        return None
    listing = cached_listing(repository)
    if not label and any(fnmatch(file, "model*.safetensors") for file in listing):
        return None
    # A label that a server offers was chosen among the cached models alone.
    names = labelled({*cached} if label and _offline.get() else {*cached, *gguf_models(listing)}, label)
    if not (label or listing) and names != labelled(cached, DEFAULT_QUANTS[0]):
        return None
    return cached.get(names[0]) if len(names) == 1 else None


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


def _is_listed(model: str) -> bool:
    """Whether the cache has the repository's list of files, against which `snapshot_download` checks a snapshot."""
    from huggingface_hub import errors, get_cached_repo_tree

    with suppress(errors.CachedRepoTreeNotFoundError):
        return bool(get_cached_repo_tree(model))
    return False


def _has_weights(folder: Path) -> bool:
    """Other programs share the cache, and may have fetched only a part of a model. Loading reports a damaged index."""
    from runtime_host.models.shards import shard_files

    try:
        return all(map(Path.exists, shard_files(folder)))
    except LoadError:
        return (folder / INDEX).exists()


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
