"""Reads other servers' request fields under our names, and refuses by name those that we cannot honour."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from runtime_host.chat import RequestError

from .http import Json, dumps

Options = Mapping[str, tuple[object, ...]]
"""Fields that cannot be honoured, each with its values that ask for what is done anyway."""


class Alias(NamedTuple):
    field: str
    """Our name for it."""
    values: Mapping[Any, object] | None = None
    """Our value for each of its own, with strings in lower case. With None, the values are the same."""


def refuse(body: Json, options: Options, advice: str = "Leave it out.") -> None:
    for name, neutral in options.items():
        if (value := value_at(body, name)) is not None and value not in neutral:
            raise _unsupported(name, neutral[:1], advice)


def disagreement(first: str, second: str) -> RequestError:
    return RequestError(f"{second} contradicts {first}: they set one thing, and disagree. Send only one.", second)


def value_at(body: Json, path: str) -> object:
    """A dot in the path reaches into an object."""
    outer, _, inner = path.partition(".")
    value = body.get(outer)
    if inner:
        return value.get(inner) if isinstance(value, dict) else None
    return value


@contextmanager
def translated(fields: Mapping[str, Any], aliases: Mapping[str, Alias]) -> Iterator[Json]:
    """Gives the fields under our names. An error about one of them is raised again with the name that was sent."""
    given = {name: value for name, value in fields.items() if value is not None}
    ours = {name: value for name, value in given.items() if name not in aliases}
    spellings: dict[str, str] = {}
    for name in (name for name in aliases if name in given):
        (field, values), value = aliases[name], given[name]
        if values is not None:
            key = value.lower() if isinstance(value, str) else value
            if isinstance(key, list | dict) or key not in values:
                raise _unsupported(name, tuple(values))
            value = values[key]
        if field not in ours:
            ours[field], spellings[field] = value, name
        elif ours[field] != value:
            raise disagreement(spellings.get(field, field), name)
    try:
        yield ours
    except RequestError as error:
        field, bracket, rest = (error.param or "").partition("[")
        if (name := spellings.get(field, field)) == field:
            raise
        message = f"{error} ({name} is read as {field}.)"
        raise RequestError(message, name + bracket + rest, error.code, error.status) from None


def _unsupported(name: str, allowed: tuple[object, ...], advice: str = "Leave it out.") -> RequestError:
    spelt = " or ".join(each if each and isinstance(each, str) else dumps(each) for each in allowed)
    choice = f"It can only be {spelt}. " if allowed else ""
    return RequestError(f"This server does not support {name}. {choice}{advice}", name, "unsupported_parameter")
