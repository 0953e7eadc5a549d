"""What an architecture sees of any kind of model file: a config and tensors, as transformers names them."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from runtime_host.spec import BLOCKS, FLOAT_TYPES, Format, Ints, Linear, LoadError, Op, Take, Weight

Document = TypeVar("Document", bound=BaseModel)


class Tensor(NamedTuple):
    """A Weight that has not been checked."""

    shape: tuple[int, ...]
    dtype: str
    """A Format, or the file's own name for a type that is none."""
    read: Callable[[], NDArray[Any]]
    identity: Callable[[], str]
    columns: Ints | None = None
    """Of a matrix that is stored with its inputs in another order: the input that each column is for."""


class Checkpoint:
    """Keeps account of the tensors that an architecture has not used.

    `origin` names the source of `fields`. A `quantised` file's tensors may have been expanded to floats.
    """

    def __init__(
        self,
        fields: Mapping[str, Any],
        tensors: Mapping[str, Tensor],
        origin: str = "config.json",
        quantised: bool = False,
    ) -> None:
        self._quantised = quantised
        self._fields, self._tensors, self._origin = fields, tensors, origin
        self._unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty for a tensor that is not there."""
        return self._tensors[name].shape if name in self._tensors else ()

    def renamed(self, rename: Callable[[str], str], **fields: object) -> "Checkpoint":
        """The same tensors under other names, and with some fields of the config changed."""
        tensors = {rename(name): tensor for name, tensor in self._tensors.items()}
        return Checkpoint({**self._fields, **fields}, tensors, self._origin, self._quantised)

    def config(self, schema: type[Document]) -> Document:
        return validate(self._fields, schema, self._origin)

    @property
    def format(self) -> Format:
        """The one that most of the values are stored in."""
        values: Counter[str] = Counter()
        for tensor in self._tensors.values():
            values[tensor.dtype] += math.prod(tensor.shape)
        return max(BLOCKS, key=values.__getitem__)

    @property
    def precision(self) -> Format:
        """The floats that suit the model's state. Quantised models were trained in bfloat16, nearly all."""
        return self.format if self.format in FLOAT_TYPES and not self._quantised else "bf16"

    def weight(self, name: str, *shape: int) -> Weight:
        """A tensor that must be there, in this shape."""
        if name not in self._tensors:
            raise LoadError(f"the checkpoint lacks tensor {name!r}")
        found, dtype, read, identity, _ = self._tensors[name]
        if not (format := next((format for format in BLOCKS if format == dtype), None)):
            raise LoadError(f"tensor {name!r} has dtype {dtype}, which is not supported")
        if found != shape:
            raise LoadError(f"tensor {name!r} has shape {found}, but {self._origin} implies {shape}")
        self._unused.discard(name)
        return Weight(name, shape, format, read, identity)

    def product(self, x: Op, name: str, width: int) -> Op:
        weight, columns = self.weight(name, width, x.width), self._tensors[name].columns
        return Linear(x if columns is None else Take((x,), columns), weight)

    def skip(self, *patterns: str) -> None:
        """Allow the tensors that match these globs to go unused."""
        self._unused = {name for name in self._unused if not any(fnmatchcase(name, glob) for glob in patterns)}

    def require_all_used(self) -> None:
        if names := sorted(self._unused):
            more = f" and {len(names) - 5} more" if names[5:] else ""
            raise LoadError(f"the architecture has no use for tensor {', '.join(map(repr, names[:5]))}{more}")


def read_json(file: Path, schema: type[Document]) -> Document:
    try:
        return validate(json.loads(file.read_bytes()), schema, file.name)
    except OSError as error:
        raise LoadError(f"cannot read {file}: {error.strerror}") from error
    except ValueError as error:
        raise LoadError(f"{file.name} is not valid JSON: {error}") from error


def validate(fields: object, schema: type[Document], origin: str) -> Document:
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        found = f", not {first['input']!r}" if isinstance(first["input"], str | int | float) else ""
        problem = first["msg"].removeprefix("Value error, ") + found
        raise LoadError(": ".join(filter(None, (origin, where, problem)))) from error
