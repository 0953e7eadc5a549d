"""Finds the ids of Whisper's control tokens, in folders of any age and as trainers leave them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveInt, RootModel, field_validator, model_validator

from .checkpoint import read_json, validate

GENERATION = "generation_config.json"
TOKEN_NAMES = {
    "eos_token_id": "<|endoftext|>",
    "decoder_start_token_id": "<|startoftranscript|>",
    "no_timestamps_token_id": "<|notimestamps|>",
}
TASKS = "transcribe", "translate"
ENGLISH_ONLY_EOS = 50256
"""The tokenizers of the models for English alone list every language too, so only this id tells them apart."""
TIMESTAMPS = 1501
"""One for every 20 ms from 0 to 30 s. A trainer may add its own tokens after them."""


class Controls(BaseModel):
    """The tokens that are not text. Text comes first, then these, and then the timestamps."""

    eos_token_id: NonNegativeInt
    decoder_start_token_id: NonNegativeInt
    no_timestamps_token_id: PositiveInt
    prev_sot_token_id: NonNegativeInt | None = None
    lang_to_id: Mapping[str, NonNegativeInt] = {}
    task_to_id: Mapping[Literal["transcribe", "translate"], NonNegativeInt] = {}
    suppress_tokens: list[NonNegativeInt] = []
    max_initial_timestamp_index: NonNegativeInt = 50
    is_multilingual: bool
    language: str | None = None
    """The one that a fine-tuned model is for, by its code, its tag or its name."""
    forced_decoder_ids: list[tuple[int, int | None]] = []
    """How older files give that language: as pairs of a position and a token."""

    @field_validator("eos_token_id", "language", mode="before")
    @classmethod
    def _first(cls, given: Any) -> Any:
        """transformers allows a list for either."""
        return given[0] if isinstance(given, list) and given else given

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        if self.is_multilingual and not (self.lang_to_id and len(self.task_to_id) == len(TASKS)):
            raise ValueError("a multilingual model needs lang_to_id and task_to_id")
        if max(self.eos_token_id, self.decoder_start_token_id, self.previous) >= self.first_timestamp:
            raise ValueError("the start and end tokens must come before no_timestamps_token_id")
        return self

    @property
    def previous(self) -> int:
        """The token that opens a prompt."""
        return self.no_timestamps_token_id - 2 if self.prev_sot_token_id is None else self.prev_sot_token_id

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def first_timestamp(self) -> int:
        """It stands for the encoder's first position, and each later token for the next."""
        return self.no_timestamps_token_id + 1

    @property
    def highest(self) -> int:
        """The highest id that a model must have."""
        return max(self.first_timestamp, *self.suppress_tokens, *self.languages.values(), *self.task_to_id.values(), 0)

    @property
    def languages(self) -> dict[str, int]:
        """Empty if the model knows only English."""
        return {tag.strip("<|>"): token for tag, token in self.lang_to_id.items() if self.is_multilingual}

    @property
    def default_language(self) -> str | None:
        forced = dict(self.forced_decoder_ids).get(1)
        listed = next((code for code, token in self.languages.items() if token == forced), None)
        return self.language or listed if self.is_multilingual else None


class _AddedToken(BaseModel):
    id: int
    content: str


class _Tokenizer(BaseModel):
    added_tokens: list[_AddedToken] = []


def read_controls(folder: Path) -> Controls:
    """What generation_config.json leaves out comes from the tokenizer, or else from config.json."""
    fields = _fields(folder / GENERATION) if (folder / GENERATION).exists() else {}
    if {*TOKEN_NAMES, "lang_to_id", "task_to_id", "is_multilingual"} <= fields.keys():
        return validate(fields, Controls, GENERATION)
    config = _fields(folder / "config.json")
    merged = config | _from_tokenizer(_added_tokens(folder)) | fields
    merged.setdefault("is_multilingual", merged.get("eos_token_id") not in (ENGLISH_ONLY_EOS, [ENGLISH_ONLY_EOS]))
    controls = validate(merged, Controls, f"{GENERATION} and the tokenizer")
    # OpenAI's config.json forces English in every multilingual model, and the oldest generation configs copy it.
    inherited = "lang_to_id" not in fields or "forced_decoder_ids" not in fields
    if inherited and controls.default_language == "en":
        controls.forced_decoder_ids = []
    return controls


def _fields(file: Path) -> dict[str, Any]:
    """Trainers write null for what they do not set."""
    fields = read_json(file, RootModel[dict[str, Any]]).root
    return {name: value for name, value in fields.items() if value is not None}


def _added_tokens(folder: Path) -> dict[str, int]:
    if (file := folder / "tokenizer.json").exists():
        return {token.content: token.id for token in read_json(file, _Tokenizer).added_tokens}
    return read_json(file, RootModel[dict[str, int]]).root if (file := folder / "added_tokens.json").exists() else {}


def _from_tokenizer(ids: Mapping[str, int]) -> dict[str, Any]:
    """The languages lie between the start token and the tasks."""
    fields: dict[str, Any] = {field: ids[name] for field, name in TOKEN_NAMES.items() if name in ids}
    tasks = {task: ids[f"<|{task}|>"] for task in TASKS if f"<|{task}|>" in ids}
    between = range(fields.get("decoder_start_token_id", 0) + 1, min(tasks.values(), default=0))
    return fields | {"task_to_id": tasks, "lang_to_id": {tag: ids[tag] for tag in sorted(ids) if ids[tag] in between}}
