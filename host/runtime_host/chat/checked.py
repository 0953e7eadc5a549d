"""Checks of what a user sends, and the error that they raise."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import from_json

from runtime_host.spec import HostError

HIGH, LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
LONE_SURROGATE = re.compile(rb"%b(?!%b)|%b(?<!%b%b)" % (HIGH, LOW, LOW, HIGH, LOW))


class RequestError(HostError):
    """A request that cannot be answered as it stands."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


def parse_json(data: bytes) -> Any:
    """Raises ValueError for invalid JSON, deep nesting and endless numbers.

    The escape of a lone surrogate is read as U+FFFD. JavaScript writes one for a string that was cut inside an emoji.
    """
    try:
        return from_json(data)
    except ValueError:
        if b"\0" in data:
            raise
    # Escaped backslashes are set aside as NULs, which no JSON holds, so that each remaining one starts an escape.
    mended = LONE_SURROGATE.sub(rb"\\ufffd", data.replace(b"\\\\", b"\0\0"))
    return from_json(mended.replace(b"\0", b"\\"))


class Checked(BaseModel):
    """Fields of exact types, where null means absent."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, Mapping):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @classmethod
    def parse(cls, fields: Mapping[str, Any], strict: bool | None = None) -> Self:
        """A form's fields are all text, so they need a `strict` of False."""
        try:
            return cls.model_validate(fields, strict=strict)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:200]
            reason = first["msg"].removeprefix("Value error, ")
            raise RequestError(f"Invalid {param}: {reason}.", param) from None
