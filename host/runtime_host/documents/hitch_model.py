"""agent-hitch's model manifest, version 1, and the id that it gives a model's folder."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runtime_host.spec import LoadError

from .fields import ContentId, Moment, Positive, Text
from .files import described
from .hitch import FORMATS, HitchLock
from .ids import content_id, id_rule, text_id
from .locking import ModelFile
from .reader import Document, Part, Problem, Problems, checked, read_json, shown

TOKENIZER = re.compile(r"(^|/)(tokenizer|tokenizer_config|special_tokens_map|added_tokens)(\.|$)")


class InnerFile(ModelFile):
    path: str = Field(pattern=re.compile(r"^(?!/|(.*/)?\.\.(/|$)).+$"))


class Identity(Document):
    """What `model_id` is the hash of."""

    format: Literal["hf-safetensors"]
    files: list[InnerFile] = Field(min_length=3)
    architecture: Text
    model_type: Text
    dtype: Text
    quantization: str | None
    context_tokens: Positive | None
    tokenizer_digest: ContentId
    template_digest: ContentId | None

    def identity(self) -> dict[str, Any]:
        return self.model_dump(include=set(Identity.model_fields))

    def differences(self, lock: HitchLock) -> Problems:
        """Where a lock does not describe this model."""
        if (actual := content_id(self.identity())) != lock.model_id:
            cause = f"the model has drifted: its {len(self.files)} files, of which every one counts, have the id"
            yield Problem("model_id", f"{cause} {actual}")
            return
        dtype = lock.execution.dtype
        if dtype != "auto" and FORMATS.get(dtype, dtype) != FORMATS.get(self.dtype, self.dtype):
            yield Problem("execution.dtype", f"is not the model's, {self.dtype}")
        if lock.execution.quantization != self.quantization:
            yield Problem("execution.quantization", f"is not the model's, {shown(self.quantization)}")
        profile = {"engine": lock.engine, "runtime_id": lock.runtime_id}
        profile |= self.model_dump(include={"model_type", "template_digest"})
        profile |= lock.protocol.model_dump(include={"api", "tool_call_parser"})
        yield from id_rule("protocol.compatibility_profile_id", lock.protocol.compatibility_profile_id, profile)


class Origin(Part):
    kind: Literal["local-directory"]
    label: Text
    license: str | None


class HitchModel(Identity):
    """An agent-hitch model manifest, version 1."""

    schema_version: Literal["1"]
    model_id: ContentId
    source: Origin
    created_at: Moment

    def rules(self) -> Problems:
        for index, (before, after) in enumerate(pairwise(self.files), 1):
            if _order(before.path) >= _order(after.path):
                yield Problem(f"files[{index}].path", f"should sort after {shown(before.path)}")
        yield from id_rule("tokenizer_digest", self.tokenizer_digest, _tokenizer(self.files))
        yield from id_rule("model_id", self.model_id, self.identity())


def identify(folder: Path, ignored: Collection[Path] = ()) -> Identity:
    """Every file in the tree counts. agent-hitch refuses links, which are followed here for the hub's cache."""
    if not folder.is_dir():
        raise LoadError(f"A lock for SGLang describes a folder of safetensors, and {folder} is not one.")
    found = [file for file in folder.rglob("*") if file.is_file() and file.resolve() not in ignored]
    files = sorted(described(folder, found), key=lambda file: _order(file.path))
    config = read_json(folder / "config.json")
    architectures, quantization = config.get("architectures"), config.get("quantization_config")
    fields = {
        "format": "hf-safetensors",
        "files": [file.as_json() for file in files],
        "architecture": architectures[0] if architectures and isinstance(architectures, list) else "unknown",
        "model_type": config.get("model_type") or "unknown",
        "dtype": config.get("torch_dtype") or "unknown",
        "quantization": quantization.get("quant_method") if isinstance(quantization, dict) else None,
        "context_tokens": config.get("max_position_embeddings"),
        "tokenizer_digest": content_id(_tokenizer(files)),
        "template_digest": _template_digest(folder),
    }
    return checked(Identity, fields, folder)


def _order(path: str) -> bytes:
    return path.encode("utf-16-be", "surrogatepass")


def _tokenizer(files: Sequence[ModelFile]) -> list[dict[str, str]]:
    return [{"path": file.path, "sha256": file.sha256} for file in files if TOKENIZER.search(file.path)]


def _template_digest(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return text_id(file.read_bytes())
    template = read_json(file).get("chat_template") if (file := folder / "tokenizer_config.json").is_file() else None
    return text_id(template) if isinstance(template, str) else None
