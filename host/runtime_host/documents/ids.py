"""Content ids: the SHA-256 of a value's canonical JSON (RFC 8785)."""

import hashlib
from typing import Any

import rfc8785

from .reader import Part, Problem, Problems


def text_id(text: str | bytes) -> str:
    return f"sha256:{hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()}"


def content_id(value: Any) -> str:
    """Raises ValueError for an integer beyond 2**53 or a lone surrogate, which have no canonical form."""
    return text_id(rfc8785.dumps(value))


def without(part: Part, name: str) -> dict[str, Any]:
    return {key: value for key, value in part.as_json().items() if key != name}


def id_rule(place: str, stated: str, value: Any) -> Problems:
    try:
        if (actual := content_id(value)) != stated:
            yield Problem(place, f"does not match the content, whose id is {actual}")
    except ValueError as error:
        yield Problem(place, f"cannot be recomputed: {error}")
