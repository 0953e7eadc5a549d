"""Loads a file into the library, and says what can be done with it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import litert_lm
import xxhash

from runtime_host.spec import Capability, Engine, EngineInfo, LoadError, Options, available_threads, cache_folder

from .container import Container
from .engine import LiteRtEngine
from .lane import Loaded
from .prefixes import MOST_PROMPTS
from .spelling import Speller
from .texts import Spellings

CAPABILITIES: Mapping[str, Capability] = {
    "seeds": True,
    "schemas": True,
    "penalties": True,
    "exact": "LiteRT-LM does not promise the same bits for a prompt that is cached or cut differently.",
    "state": "LiteRT-LM gives no access to its keys and values.",
    "variants": "This backend takes no adapters or steering.",
    "strategies": "LiteRT-LM takes no drafts.",
    "grammars": "LiteRT-LM can hold a whole reply to one JSON schema or regular expression, and to no other grammar.",
    "logprobs": "LiteRT-LM does not report logprobs.",
    "prompt_logprobs": "LiteRT-LM does not report logprobs.",
    "logit_bias": "LiteRT-LM has no logit bias.",
    "min_p": "LiteRT-LM samples with temperature, top_k and top_p, and has no min_p.",
    "repetition_penalty": "LiteRT-LM cannot penalise the prompt's tokens. Use frequency_penalty or presence_penalty.",
    "any_tokens": "LiteRT-LM takes only text. It cannot take a NUL character or token ids that no text gives, nor, "
    "with penalties, a constraint or ignore_eos, a message that spells a control token.",
    "shared_seeds": "A LiteRT-LM session keeps its sampler when cloned, so only plain greedy requests share a prefix.",
}
UNCONSTRAINED = dict.fromkeys(
    ("schemas", "grammars"), "LiteRT-LM constrains replies correctly only in files with a SentencePiece tokenizer."
)
"""It takes the spellings in a tokenizer.json for the tokens' text, so it would never allow a space."""
SOURCE_PLACE = re.compile(r"(└ )?ERROR: \[[^]]*\]")
USUAL_ROWS, MOST_ROWS = 128, 1024
SPARE_TOKENS = 4
"""The library may add a start token, and holds text back while it might begin a run of stop tokens."""


def open_engine(path: Path, options: Options) -> Engine:
    _check(options)
    container = Container(path)
    spellings = Spellings(container)
    litert_lm.set_min_log_severity(litert_lm.LogSeverity.ERROR)
    name = options.delegate or "cpu"
    try:
        with litert_lm.ModelInfo(path) as file:
            slots = _slots(options.context, file.max_context_tokens, file.is_dynamic_context)
            delegates = file.supported_backends_for_modality(litert_lm.LiteRtLmModality.TEXT) or ["cpu"]
        name = name if options.delegate or name in delegates else delegates[0]
        if name not in delegates:
            raise LoadError(f"{path} was not built for the {name} delegate, only for {' and '.join(delegates)}.")
        delegate = _delegate(name, options.threads)
        library = litert_lm.Engine(str(path), delegate, max_num_tokens=slots, cache_dir=_cache_for(path))
    except RuntimeError as error:
        cause = " ".join(SOURCE_PLACE.sub("", str(error)).split())
        raise LoadError(f"LiteRT-LM cannot load {path} with the {name} delegate: {cause}") from error
    context = min(options.context or slots, slots - SPARE_TOKENS)
    info = EngineInfo(
        arithmetic_id=f"litert/{name}/litert-lm-{version('litert-lm-api')}",
        capabilities={**CAPABILITIES, **(UNCONSTRAINED if spellings.name == "tokenizer.json" else {})},
        vocabulary=spellings.size,
        context=context,
        max_lanes=1,
        tick_rows=min(max(container.prefill_lengths(), default=USUAL_ROWS), MOST_ROWS),
        page_tokens=context,
        pages=MOST_PROMPTS + 2,
        step_bytes=path.stat().st_size,
        precision="as exported",
    )
    ends = spellings.ends(container.metadata)
    channels = {each.channel_name: (each.start, each.end) for each in container.metadata.channels}
    model = Loaded(library, Speller(library), spellings.size, library.bos_token_id, ends, channels)
    return cast(Engine, LiteRtEngine(model, info))  # It lacks only the hooks of capabilities that it does not claim.


def _check(options: Options) -> None:
    options.refuse_gpu_options("litert", "delegate")
    for name in "quantize", "kv_cache", "kv_tokens":
        if getattr(options, name):
            raise LoadError(
                f"A .litertlm file fixes its weights and cache, so it cannot take --{name.replace('_', '-')}."
            )
    if options.max_lanes not in (None, 1):
        raise LoadError("LiteRT-LM writes one reply at a time, so --max-lanes must be 1.")


def _slots(asked: int | None, most: int, resizable: bool) -> int:
    """How many tokens the library is to hold."""
    if not most and not asked:
        raise LoadError("This file does not say how long its context is. Give --context.")
    if asked and most and asked + SPARE_TOKENS > most:
        raise LoadError(f"A context of {asked} tokens is outside this file's range, 1 to {most - SPARE_TOKENS}.")
    return asked + SPARE_TOKENS if asked and (resizable or not most) else most


def _delegate(name: str, threads: int | None) -> Any:
    if name == "cpu":
        return litert_lm.Backend.CPU(thread_count=threads or available_threads())
    if threads:
        raise LoadError(f"--threads is for the cpu delegate, not the {name}.")
    return litert_lm.Backend.GPU() if name == "gpu" else litert_lm.Backend.NPU()


def _cache_for(path: Path) -> str:
    """A folder for the weights that the library packs, which it would otherwise write beside the model."""
    stat = path.stat()
    stamp = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {version('litert-lm-api')}"
    folder = cache_folder() / "litert" / xxhash.xxh3_128_hexdigest(stamp.encode(errors="surrogateescape"))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)
    return ":nocache"
