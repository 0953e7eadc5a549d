"""The kinds of value that documents share."""

import re
from datetime import datetime
from typing import Annotated, Any, TypeAlias, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, GetPydanticSchema

T = TypeVar("T")

Omitted: TypeAlias = Annotated[T | None, GetPydanticSchema(lambda source, handler: handler(source)["schema"])]
"""A field that may be left out, which makes it None, but may not be null."""

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=0)]
Positive = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Sha256 = Annotated[str, Field(pattern=r"^[a-f0-9]{64}$")]
ContentId = Annotated[str, Field(pattern=r"^sha256:[a-f0-9]{64}$")]

_RFC_3339 = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:[0-5]\d)", re.ASCII)


def _moment(text: str) -> str:
    if not _RFC_3339.fullmatch(text.upper()):
        raise ValueError("should be a date and time such as 2026-01-31T12:00:00Z")
    datetime.fromisoformat(text.upper())
    return text


Moment = Annotated[str, AfterValidator(_moment), Field(json_schema_extra={"format": "date-time"})]


def _only(kind: type, name: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if type(value) is not kind:
            raise ValueError(f"should be {name}")
        return value

    return BeforeValidator(check)


# Python holds that 1 == True, so a Literal alone would take either for the other.
Flag: TypeAlias = Annotated[T, _only(bool, "a boolean")]
Whole: TypeAlias = Annotated[T, _only(int, "an integer")]
