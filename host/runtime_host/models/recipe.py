"""What the files of sentence-transformers say of a model: its prompts, its limit, and how rows become a vector."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, RootModel, model_validator

from runtime_host.spec import Activation, LoadError, Map, Op, RMSNorm, Vectors, Weight, columns

from .checkpoint import Checkpoint, Document, read_json
from .encoder import Blocks
from .shards import read_shards

MODULES, READING = "modules.json", "sentence_bert_config.json"
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
_SWITCHES: Mapping[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
"""How older files name the modes, in the order in which their vectors are joined."""


class Module(NamedTuple):
    kind: str
    folder: Path


class _Listed(BaseModel):
    path: str
    type: str


class Pooling(BaseModel):
    pooling_mode: list[Mode] = Field(min_length=1)
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        switched = [mode for name, mode in _SWITCHES.items() if fields.get(f"pooling_mode_{name}")]
        modes = fields.get("pooling_mode", switched or "mean")
        return fields | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class Wording(BaseModel):
    """config_sentence_transformers.json."""

    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.default_prompt_name not in (None, *self.prompts):
            raise ValueError(f"default_prompt_name {self.default_prompt_name!r} is not among the prompts")
        return self


class _Tokenizer(BaseModel):
    model_max_length: PositiveFloat | None = None


class Reading(BaseModel):
    """sentence_bert_config.json, which the oldest folders name after their own family."""

    max_seq_length: PositiveInt | None = None
    do_lower_case: bool | None = None
    processing_kwargs: dict[str, Any] | None = Field(None, max_length=0)
    tokenizer: _Tokenizer = Field(_Tokenizer(), validation_alias=AliasChoices("processor_kwargs", "tokenizer_args"))


class _OfVectors(BaseModel):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OfVectors):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False


class Recipe(NamedTuple):
    wording: Wording
    reading: Reading
    longest: float | None
    """The most tokens that the model is meant for, if its files say."""
    pooling: Pooling | None
    after: Sequence[Module]
    """The modules that follow the pooling."""

    def context(self, asked: int | None, reach: int) -> int:
        if asked is not None and not 0 < asked <= reach:
            raise LoadError(f"a context of {asked} tokens is outside this model's range, 1 to {reach}")
        return asked or int(min(self.longest or reach, reach))

    def vectors(self, dimensions: int) -> Vectors:
        normalised = bool(self.after) and self.after[-1].kind == "Normalize" and not self.wording.truncate_dim
        prompts = {name: text or "" for name, text in self.wording.prompts.items()}
        default = prompts.get(self.wording.default_prompt_name or "", "")
        return Vectors(dimensions, normalised, prompts, default, bool(self.reading.do_lower_case))

    def finish(self, x: Op) -> Op:
        """Take pooled vectors through the modules."""
        for kind, folder in self.after:
            if kind == "Normalize":
                _optional(folder / "config.json", _OfVectors)
                x = RMSNorm(x, Weight.of("unit", [x.width**-0.5] * x.width), 1e-24 / x.width)
                continue
            checkpoint = Checkpoint({}, read_shards(folder), f"{folder.name}/config.json")
            blocks = Blocks(checkpoint, 1e-5, "tanh")
            if kind == "Dense":
                dense = read_json(folder / "config.json", _Dense)
                x = activated(blocks.linear(x, "linear", dense.out_features, dense.bias), dense.activation_function)
            else:
                x = blocks.norm(x, "norm")
            checkpoint.require_all_used()
        return columns(x, 0, kept) if (kept := self.wording.truncate_dim) and kept < x.width else x


def read_recipe(folder: Path) -> Recipe:
    """Any of the files may be absent."""
    modules = read_modules(folder) if (folder / MODULES).exists() else []
    pooling = read_json(modules[1].folder / "config.json", Pooling) if modules[1:] else None
    wording = _optional(folder / "config_sentence_transformers.json", Wording)
    reading = _optional(min(folder.glob("sentence_*_config.json"), default=folder / READING, key=_is_older), Reading)
    longest = reading.tokenizer.model_max_length or reading.max_seq_length
    longest = longest or _optional(folder / "tokenizer_config.json", _Tokenizer).model_max_length
    return Recipe(wording, reading, longest, pooling, modules[2:])


def activated(x: Op, torch_class: str) -> Op:
    match torch_class.rpartition(".")[2] if torch_class.startswith("torch.") else None:
        case "Identity":
            return x
        case "Tanh":
            return Activation("tanh", x)
        case "Sigmoid":
            return Activation("sigmoid", x)
        case "GELU":
            return Activation("gelu", x)
        case "ReLU":
            return Map("max", (x, 0.0))
    raise LoadError(f"the activation function {torch_class!r} is not supported")


def read_modules(folder: Path) -> list[Module]:
    modules: list[Module] = []
    for listed in read_json(folder / MODULES, RootModel[list[_Listed]]).root:
        kind, path = listed.type.rpartition(".")[2], PurePath(listed.path)
        if kind == "Dropout":
            continue
        known = [("Transformer",), ("Pooling",), ("Dense", "LayerNorm", "Normalize")][min(len(modules), 2)]
        if kind not in known or not listed.type.startswith("sentence_transformers."):
            raise LoadError(f"{MODULES} has {listed.type}, where only {' or '.join(known)} is supported")
        if path.anchor or ".." in path.parts or not listed.path.isprintable() or (path.parts and not modules):
            raise LoadError(f"{MODULES} puts its {kind} at {listed.path!r}, which is not supported")
        modules.append(Module(kind, folder / path))
    return modules


def _is_older(file: Path) -> bool:
    return file.name != READING


def _optional(file: Path, schema: type[Document]) -> Document:
    return read_json(file, schema) if file.exists() else schema()
