"""Write calls as a model would, for templates that do not render past calls and for examples in a prompt."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from .catalogue import QUOTE, TAGS, Calls, Notation


def write_calls(calls: Calls, functions: Iterable[Mapping[str, Any]]) -> str:
    """The text of a reply that makes these calls. Each has a `name`, and its `arguments` as a dict."""
    written = [
        calls.head(each["name"]) + _arguments(calls.notation, each["arguments"]) + calls.close for each in functions
    ]
    return calls.opening + calls.between.join(written) + calls.end if written else ""


def is_bare_key(key: str) -> bool:
    """Whether Gemma 4's notation can hold this key without quotes."""
    return bool(key) and key == key.strip() and key[0] not in "\"'" and set(key).isdisjoint(":,{}[]")


def _arguments(notation: Notation, arguments: Mapping[str, Any]) -> str:
    if tags := TAGS.get(notation):
        values = (
            (key, tags.before_string + value if isinstance(value, str) else tags.before_json + json_text(value))
            for key, value in arguments.items()
        )
        return "".join(f"{tags.before_key}{key}{value}{tags.after_value}\n" for key, value in values)
    if notation is Notation.PYTHON:
        return f"({', '.join(f'{key}={_python(value)}' for key, value in arguments.items())})"
    return _quoted(arguments) if notation is Notation.QUOTED else json_text(arguments)


def json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _python(value: object) -> str:
    return repr(value) if value is None or isinstance(value, bool) else json_text(value)


def _quoted(value: object) -> str:
    if isinstance(value, Mapping):
        keys = sorted(value, key=str.lower)
        return (
            "{" + ",".join(f"{key if is_bare_key(key) else _quoted(key)}:{_quoted(value[key])}" for key in keys) + "}"
        )
    if isinstance(value, list):
        return f"[{','.join(map(_quoted, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json_text(value)
