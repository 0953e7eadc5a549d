"""The shapes that a request can hold its answer to."""

from typing import Annotated, Any, Literal

from pydantic import Field

from .checked import Checked

Text = Annotated[str, Field(min_length=1)]


class _Constraint(Checked):
    param: str = "constraint"
    """The protocol's own name for the field, for errors."""


class JsonObject(_Constraint):
    type: Literal["json_object"] = "json_object"


class JsonSchema(_Constraint):
    type: Literal["json_schema"] = "json_schema"
    json_schema: dict[str, Any]
    strict: bool = False
    """Refuse a schema that cannot be enforced in full, rather than enforce what can be."""


class Regex(_Constraint):
    type: Literal["regex"] = "regex"
    pattern: str


class OneOf(_Constraint):
    type: Literal["choice"] = "choice"
    choices: list[str] = Field(min_length=1, fail_fast=True)


class Grammar(_Constraint):
    type: Literal["grammar"] = "grammar"
    grammar: Text
    """In llama.cpp's GBNF, or in llguidance's dialect of Lark."""


class Structure(Checked):
    begin: Text
    json_schema: dict[str, Any] = Field(alias="schema")
    end: str


class StructuralTags(_Constraint):
    """Free text, in which a trigger must go on as one of the structures that begin with it."""

    type: Literal["structural_tag"] = "structural_tag"
    structures: list[Structure] = Field(min_length=1, max_length=1024, fail_fast=True)
    triggers: list[Text] = Field(min_length=1, max_length=64, fail_fast=True)


Constraint = Annotated[JsonObject | JsonSchema | Regex | OneOf | Grammar | StructuralTags, Field(discriminator="type")]
