"""Checks of what a user sends, and the error that they raise."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from runtime_host.spec import HostError


class RequestError(HostError):
    """A request that cannot be answered as it stands."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status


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
