"""openpond's canonical JSON and its hashes, which are bare hexadecimal SHA-256s.

It writes scalars as RFC 8785 does. It differs in putting keys that are array indices first, in numeric order, as
JavaScript's objects do; in escaping lone surrogates; and in rounding an integer beyond 2**53 as a double would.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any

import rfc8785

from .reader import Problem, Problems

_INDEX = re.compile(r"0|[1-9][0-9]{0,9}")


def canonical(value: Any) -> str:
    """Raises ValueError for what JSON cannot hold, such as NaN."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{canonical(key)}:{canonical(value[key])}' for key in sorted(value, key=_rank))}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(canonical, value))}]"
    if isinstance(value, str):
        return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
    if type(value) is int and abs(value) >= 2**53:
        value = float(str(value))
    return rfc8785.dumps(value).decode()


def value_hash(value: Any) -> str:
    return hashlib.sha256(canonical(value).encode()).hexdigest()


def content_hash(document: Mapping[str, Any]) -> str:
    """Covers all but the document's own `contentHash`. Those of the documents inside it stay in."""
    return value_hash({key: value for key, value in document.items() if key != "contentHash"})


def sealed(document: Mapping[str, Any]) -> dict[str, Any]:
    return {**document, "contentHash": content_hash(document)}


def content_hash_rule(document: Mapping[str, Any]) -> Problems:
    if (actual := content_hash(document)) != document["contentHash"]:
        yield Problem("contentHash", f"does not match the content, whose hash is {actual}")


def _rank(key: str) -> tuple[int, bytes]:
    last = 2**32 - 1
    return min(int(key), last) if _INDEX.fullmatch(key) else last, key.encode("utf-16-be", "surrogatepass")
