"""Finds an adapter's files, and tells whether the copies of base tensors that PEFT saves in them have changed."""

import re
from pathlib import Path

import numpy as np

from runtime_host.spec import FLOAT_TYPES, LoadError, Weight, decode

from .checkpoint import Tensor

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
OTHER_FORMATS = {
    "adapter_model.bin": "pickled weights, which can run code. Save it again with safe_serialization=True",
    "adapters.safetensors": "an mlx-lm adapter. Only PEFT's are read, so merge it with mlx_lm.fuse",
    "*.gguf": "a GGUF file. Only PEFT's adapters are read, so name the folder that it was converted from",
}
VALUES_AT_ONCE = 2**22


def require_peft_files(folder: Path) -> None:
    """Raises LoadError with what the folder holds in their place. Reading them reports any other fault."""
    if (folder / WEIGHTS).exists():
        return
    if found := newest_subfolder(folder, WEIGHTS):
        raise LoadError(f"it has no {WEIGHTS} of its own. Name the folder that has, such as {found}")
    for pattern, problem in OTHER_FORMATS.items():
        if file := next(folder.glob(pattern), None):
            raise LoadError(f"{file.name} holds {problem}")
    if (folder / "config.json").exists() and not (folder / CONFIG).exists():
        raise LoadError("it is a whole model, and not an adapter. Give it as MODEL")


def newest_subfolder(folder: Path, file_name: str) -> Path | None:
    """Of a trainer's checkpoint-N folders, or any others that hold such a file, the one with the highest step."""
    found = (file.parent for file in folder.glob(f"*/{file_name}"))
    return max(found, key=lambda each: ([*map(int, re.findall(r"\d+", each.name))], each.name), default=None)


def is_unchanged(copy: Tensor, base: Weight) -> bool:
    """Whether the copy's rows are the base's first rows, as far as the coarser of their formats can tell.

    It may have fewer: resizing a model to its tokenizer drops the rows that only pad the vocabulary.
    """
    if copy.dtype not in FLOAT_TYPES or copy.shape[1:] != base.shape[1:] or not 0 < copy.shape[0] <= base.shape[0]:
        return False
    copied, stored, step = copy.read(), base.read(), max(VALUES_AT_ONCE // base.shape[1], 1)
    for start in range(0, len(copied), step):
        ours = copied[start : start + step]
        theirs = stored[start : start + len(ours)]
        if base.format in FLOAT_TYPES:
            same = np.array_equal(ours.astype(theirs.dtype), theirs) or np.array_equal(theirs.astype(ours.dtype), ours)
        else:
            # Rounding to n bits moves a row's values by less than half a step, in the root mean square.
            values, bits = ours.astype(np.float32), int(re.findall(r"\d", base.format)[0])
            errors = np.sqrt(np.square(values - decode(theirs, base.format)).mean(axis=1))
            same = bool((errors <= np.abs(values).max(axis=1) / 2**bits + np.finfo(np.float16).tiny).all())
        if not same:
            return False
    return True
