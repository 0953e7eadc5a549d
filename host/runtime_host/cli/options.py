"""What the commands share: the flags that load a model, and the form of their examples."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from re import fullmatch
from typing import Any

import click

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNT: dict[str, Any] = {"type": click.IntRange(min=1), "metavar": "N"}
KV_FORMATS = "f32", "f16", "bf16", "q8_0", "turboquant_q4", "turboquant_q3", "turbo3_tcq", "polarquant", "qjl"
"""Those of spec.KVFormat, which cannot be imported without NumPy."""


def examples(*lines: str) -> str:
    """A command's epilog. Each line is what follows `runtime-host`, or else a whole line for a shell."""
    shown = (line if "runtime-host " in line else f"runtime-host {line}" for line in lines)
    return "\n  ".join([f"\b\nExample{'s' * (len(lines) > 1)}:", *shown])


def size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if fullmatch(r"[\d.]+ ?[a-zA-Z]+", text) and (count := int(TypeAdapter(ByteSize).validate_python(text))):
            return count
    raise ValueError(f"{text!r} is not a size above zero with a unit, such as 500MB or 20GiB.")


MODEL_FLAGS: dict[str, dict[str, Any]] = {
    "--backend": {"metavar": "NAME", "help": "Use this backend or fail. By default, the best that can run here."},
    "--chat-template": {
        "type": click.Path(exists=True, dir_okay=False, path_type=Path),
        "help": "A Jinja template to use in place of the model's.",
    },
    "--draft": {
        "default": "auto",
        "show_default": True,
        "metavar": "auto|off|lookup|self|MODEL",
        "help": "How to guess tokens ahead. It changes the speed, and never the reply.",
    },
    # Each of the rest is the field of spec.Options with its name.
    "--quantize": {"type": click.Choice(["q8_0", "q4_0"]), "help": "Round the weights as they load."},
    "--kv-cache": {
        "type": click.Choice(KV_FORMATS),
        "metavar": "TYPE",
        "help": f"The format of keys and values: {', '.join(KV_FORMATS)}. By default, that of the published weights.",
    },
    "--context": {**COUNT, "help": "The most tokens in a prompt and its reply."},
    "--kv-tokens": {**COUNT, "help": "The size of the KV pool. By default, from free memory."},
    "--cache-disk": {"type": size, "help": "Keep cached prompts on disk, up to a size such as 20GB. By default, none."},
    "--max-lanes": {**COUNT, "help": "The most replies generated at once."},
    "--delegate": {"type": click.Choice(["cpu", "gpu", "npu"]), "help": "Where to run a .litertlm file."},
    "--threads": {**COUNT, "help": "Compute threads. By default, the cores that this process may use."},
}


def model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets them as keywords, named as `runtime_host.load` names them."""
    for flag, settings in reversed(MODEL_FLAGS.items()):
        command = click.option(flag, **settings)(command)
    return command


def stay_light() -> None:
    """Leave the cores and the memory to the workers. Call it before importing NumPy or transformers."""
    os.environ.update(OPENBLAS_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", TRANSFORMERS_VERBOSITY="error")
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers imports it wherever it is installed.
    # Those imports make a great many objects and no garbage. Looking for some took a sixth of a short command's time.
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)
