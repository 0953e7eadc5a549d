"""Reads other servers' request fields under our names, and refuses by name those that we cannot honour."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from runtime_host.chat import RequestError

from .http import Json, dumps


class Alias(NamedTuple):
    field: str
    """Our name for it."""
    values: Mapping[Any, object] | None = None
    """Our value for each of its own, with strings in lower case. With None, the values are the same."""


def refuse_unsupported(fields: Mapping[str, Any], neutral: Mapping[str, tuple[object, ...]]) -> None:
    """`neutral` has the fields that are not implemented, each with the values that ask for what is done anyway."""
    for name, value in fields.items():
        if value is not None and value not in (allowed := neutral.get(name, (value,))):
            raise _unsupported(name, allowed[:1])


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
            raise RequestError(f"{name} contradicts {spellings.get(field, field)}. Send only one of them.", name)
    try:
        yield ours
    except RequestError as error:
        field, bracket, rest = (error.param or "").partition("[")
        if (name := spellings.get(field, field)) == field:
            raise
        message = f"{error} ({name} is read as {field}.)"
        raise RequestError(message, name + bracket + rest, error.code, error.status) from None


def _unsupported(name: str, allowed: tuple[object, ...]) -> RequestError:
    spelt = (each if isinstance(each, str) else dumps(each) for each in allowed)
    choice = f"can only be {' or '.join(spelt)}" if allowed else "is not supported"
    return RequestError(f"{name} {choice}.", name, "unsupported_parameter")
