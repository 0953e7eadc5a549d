"""The one way that a document is read and written. Whatever is wrong comes back as a file, a place and a cause."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from runtime_host.spec import LoadError, write_whole

MOST_BYTES = 32 * 2**20
CAUSES = {
    "missing": "is missing",
    "extra_forbidden": "is not a field of this format",
    "model_type": "should be an object",
    "model_attributes_type": "should be an object",
    "dict_type": "should be an object",
    "string_too_short": "is empty",
    "string_pattern_mismatch": "should match {pattern}",
    "too_short": "has too few entries: it needs {min_length}",
    "union_tag_invalid": "should have a {discriminator} among {expected_tags}",
    "union_tag_not_found": "needs a {discriminator}",
    "value_error": "{error}",
}

Json = dict[str, Any]


class Problem(NamedTuple):
    place: str
    """A path such as `files.text[0].sha256`, a line and column, or nothing for the whole file."""
    cause: str

    def __str__(self) -> str:
        return f"{self.place}: {self.cause}" if self.place else self.cause


Problems = Iterator[Problem]


class DocumentError(LoadError):
    def __init__(self, file: Path, problems: Sequence[Problem]) -> None:
        super().__init__(file, problems)
        self.file, self.problems = file, problems

    def __str__(self) -> str:
        more = len(self.problems) - 3
        return f"{self.file}: {'; '.join(map(str, self.problems[:3]))}" + (f"; and {more} more" if more > 0 else "")


class Part(BaseModel):
    """An object with exactly these fields, each of exactly its type."""

    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, frozen=True, defer_build=True, use_attribute_docstrings=True
    )

    def as_json(self) -> Json:
        """The fields that were given, and no others."""
        return self.model_dump(by_alias=True, exclude_unset=True)


class Document(Part):
    def conditions(self) -> Problems:
        """Breaches of the rules between fields that its JSON Schema states too."""
        return iter(())

    def rules(self) -> Problems:
        """Breaches of the rules that are beyond its schema."""
        return iter(())


D = TypeVar("D", bound=Document)


def refuse(file: Path, problems: Iterable[Problem]) -> None:
    if found := list(problems):
        raise DocumentError(file, found)


def read_json(file: Path) -> Json:
    """The object in a file, however it was saved. As in JSON Schema, 1.0 is the integer 1."""
    try:
        with file.open("rb") as stream:
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ValueError(f"is larger than the {MOST_BYTES >> 20} MiB that a document may be")
        data = json.loads(content, parse_float=_number, object_pairs_hook=_unique)
        if not isinstance(data, dict):
            raise ValueError("should hold a JSON object")
    except OSError as error:
        problem = Problem("", f"cannot be read: {error.strerror}")
    except json.JSONDecodeError as error:
        problem = Problem(f"line {error.lineno}, column {error.colno}", f"is not valid JSON: {error.msg}")
    except UnicodeDecodeError as error:
        problem = Problem(f"byte {error.start}", "is not UTF-8 text")
    except RecursionError:
        problem = Problem("", "is nested too deeply")
    except ValueError as error:
        problem = Problem("", str(error))
    else:
        return data
    raise DocumentError(file, [problem])


def shaped(kind: type[D], data: Json, file: Path) -> D:
    """Check each field alone. The rules between fields make sense only once these pass."""
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        causes: dict[str, str] = {}
        for detail in error.errors():
            causes.setdefault(_place(data, detail), _cause(detail))
        raise DocumentError(file, [Problem(*each) for each in causes.items()]) from None


def checked(kind: type[D], data: Json, file: Path) -> D:
    document = shaped(kind, data, file)
    refuse(file, [*document.conditions(), *document.rules()])
    return document


def json_bytes(data: Json) -> bytes:
    return (json.dumps(data, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_json(file: Path, data: Json) -> None:
    """A file that is there keeps its permissions. A link is not written through, since the hub's blobs are shared."""
    try:
        mode = file.stat().st_mode if file.exists() else None
        write_whole(file, json_bytes(data), mode=mode or 0o666)
        if mode:
            file.chmod(mode)  # The umask may have narrowed them.
    except OSError as error:
        raise DocumentError(file, [Problem("", f"cannot be written: {error.strerror}")]) from error


def shown(value: object) -> str:
    """A value from a document, short and on one line."""
    text = json.dumps(value)
    return text if len(text) <= 100 else f"{text[:97]}..."


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"has the key {shown(key)} twice in the object that starts with {shown(pairs[0][0])}")
    return fields


def _place(data: Any, detail: ErrorDetails) -> str:
    """pydantic's location, without the names that it gives to the members of a union."""
    place = ""
    for step in detail["loc"]:
        if isinstance(data, list) and isinstance(step, int):
            place, data = f"{place}[{step}]", data[step]
        elif isinstance(data, dict) and step in data:
            place, data = f"{place}.{shown(step)[1:-1]}", data[step]
    return (f"{place}.{detail['loc'][-1]}" if detail["type"] == "missing" else place).removeprefix(".")


def _cause(detail: ErrorDetails) -> str:
    kind = detail["type"]
    cause = CAUSES[kind].format_map(detail.get("ctx", {})) if kind in CAUSES else detail["msg"].removeprefix("Input ")
    quoted = cause.startswith("should") and not isinstance(detail["input"], dict | list)
    return f"{cause}, not {shown(detail['input'])}" if quoted else cause
