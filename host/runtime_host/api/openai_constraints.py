"""The many spellings of a constraint: OpenAI's `response_format`, and the fields of vLLM, llama.cpp and SGLang."""

from typing import Any

from runtime_host.chat import Constraint, Grammar, JsonObject, JsonSchema, OneOf, Regex, RequestError, StructuralTags
from runtime_host.chat.checked import parse_json
from runtime_host.chat.keywords import KEYWORDS

from .http import Json

KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")
TOP_LEVEL_FIELDS = {
    **{f"guided_{kind}": kind for kind in ("json", "json_object", "regex", "choice", "grammar")},
    **{kind: kind for kind in ("grammar", "regex", "structural_tag")},
    "json_schema": "json",
    "ebnf": "grammar",
}
_LAZY = "A grammar holds from the start of the answer. To constrain only what follows a trigger, use structural_tag."
_WHITESPACE = "The whitespace in JSON cannot be chosen. To fix it, give a grammar."
_RESPONSE_FORMAT = "Use response_format."
UNSUPPORTED_OPTIONS = {
    "grammar_lazy": _LAZY,
    "grammar_triggers": _LAZY,
    "preserved_tokens": _LAZY,
    "guided_whitespace_pattern": _WHITESPACE,
    "structured_outputs.whitespace_pattern": _WHITESPACE,
    "structured_outputs.disable_any_whitespace": _WHITESPACE,
    "structured_outputs.disable_additional_properties": "Set additionalProperties to false in the schema.",
    "structured": _RESPONSE_FORMAT,
    "format": _RESPONSE_FORMAT,
    "response_schema": _RESPONSE_FORMAT,
    "guided_decoding": "Use structured_outputs.",
}
"""Each is refused, with this advice, unless it is false or empty."""
FORMAT_FIELDS = {"type", "name", "description", "strict", "schema", "json_schema"}


def constraint_of(body: Json) -> Constraint | None:
    given = _given(body)
    if len(given) > 1:
        raise RequestError(f"Give either {given[0][0]} or {given[1][0]}, not both.", given[1][0])
    if not given:
        return None
    param, kind, value = given[0]
    try:
        return _constraint(kind, value, {"param": param})
    except RequestError as error:
        raise RequestError(f"In {param}: {error}", param, error.code) from None


def _given(body: Json) -> list[tuple[str, str, Any]]:
    """The field, kind and value of each constraint in a request."""
    outputs = body.get("structured_outputs")
    if not isinstance(outputs, dict | None):
        raise RequestError("structured_outputs should be an object.", "structured_outputs")
    fields = [(name, kind, body.get(name)) for name, kind in TOP_LEVEL_FIELDS.items()]
    fields += [(f"structured_outputs.{kind[:40]}", kind, value) for kind, value in (outputs or {}).items()]
    values = body | {param: value for param, _, value in fields}
    for param, advice in UNSUPPORTED_OPTIONS.items():
        if values.get(param) or (advice is _WHITESPACE and values.get(param) == ""):
            raise RequestError(f"{param} is not supported. {advice}", param, "unsupported_parameter")
    given = [
        (param, kind, value)
        for param, kind, value in fields
        if value is not None and value is not False and (kind, value) != ("grammar", "")
        if kind != "disable_fallback"  # There is no other backend to fall back on, so this always holds.
    ]
    response_format = body.get("response_format")
    if isinstance(response_format, dict):
        response_format = _without_nulls(response_format)
    # llama.cpp's clients ask for JSON in response_format, and give its schema in another field.
    implied = response_format == {"type": "json_object"} and any(kind == "json" for _, kind, _ in given)
    if response_format not in (None, {}, {"type": "text"}) and not implied:
        given.append(("response_format", "response_format", response_format))
    return given


def _constraint(kind: str, value: Any, fields: Json) -> Constraint:
    match kind, value:
        case "json" | "structural_tag", str():
            return _constraint(kind, _decoded(value), fields)
        case "json", _:
            return JsonSchema.parse(fields | {"json_schema": value, "strict": True})
        case "json_object", True:
            return JsonObject.parse(fields)
        case "regex", _:
            return Regex.parse(fields | {"pattern": value})
        case "choice", _:
            return OneOf.parse(fields | {"choices": value})
        case "grammar", _:
            return Grammar.parse(fields | {"grammar": value})
        case ("structural_tag", dict()) | ("response_format", {"type": "structural_tag"}):
            return StructuralTags.parse(value | fields | {"type": "structural_tag"})
        case "response_format", {"type": "json_object" | "json_schema"}:
            return _json_format(value, fields)
        case "response_format", _:
            raise RequestError("Give a type of json_object, json_schema or structural_tag, or a type of text alone.")
    raise RequestError(f"Give a valid one of {', '.join(KINDS)}, and no other option.", code="unsupported_parameter")


def _json_format(given: Json, fields: Json) -> Constraint:
    """Clients put the schema beside `type`, inside `json_schema` as OpenAI does, or in the place of `json_schema`."""
    wrapper = given.get("json_schema", {})
    if not isinstance(wrapper, dict):
        raise RequestError("json_schema should be an object.")
    if wrapper.get("schema") is None and not wrapper.keys().isdisjoint(KEYWORDS):
        wrapper = {"schema": wrapper}
    wrapper = _without_nulls(wrapper)
    if unknown := (given.keys() | wrapper.keys()) - FORMAT_FIELDS:
        message = f"{min(unknown)[:40]} is not a field of a format. Put the schema in json_schema.schema."
        raise RequestError(message, code="unsupported_parameter")
    schemas = [each for each in (given.get("schema"), *map(wrapper.get, ("schema", "json_schema"))) if each is not None]
    if any(schema != schemas[0] for schema in schemas):
        raise RequestError("Give one schema, not two.")
    if given["type"] == "json_object" and schemas in ([], [{}]):
        return JsonObject.parse(fields)
    if not schemas and "json_schema" not in given:
        raise RequestError("A type of json_schema needs a json_schema.")
    strict = wrapper.get("strict", given.get("strict", given["type"] == "json_object"))
    if strict in ("true", "false"):  # LM Studio's examples give it as a string.
        strict = strict == "true"
    return JsonSchema.parse(fields | {"json_schema": schemas[0] if schemas else {}, "strict": strict})


def _without_nulls(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _decoded(text: str) -> Json:
    try:
        value = parse_json(text.encode())
    except ValueError as error:
        raise RequestError(f"The string is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The string should hold a JSON object.")
    return value
