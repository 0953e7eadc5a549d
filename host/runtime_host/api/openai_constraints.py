"""The many spellings of a constraint: OpenAI's `response_format`, and vLLM's two sets of fields."""

from typing import Any

from pydantic_core import from_json

from runtime_host.chat import Constraint, JsonObject, JsonSchema, OneOf, Regex, RequestError, StructuralTags

from .http import Json

KINDS = ("json", "json_object", "regex", "choice", "structural_tag")
OLDER_FIELDS = {f"guided_{kind}": kind for kind in ("json", "regex", "choice")} | {"structural_tag": "structural_tag"}


def constraint_of(body: Json) -> Constraint | None:
    outputs = body.get("structured_outputs")
    if not isinstance(outputs, dict | None):
        raise RequestError("structured_outputs should be an object.", "structured_outputs")
    fields = [(name, kind, body.get(name)) for name, kind in OLDER_FIELDS.items()]
    fields += [(f"structured_outputs.{kind[:40]}", kind, value) for kind, value in (outputs or {}).items()]
    given = [(param, kind, value) for param, kind, value in fields if value is not None and value is not False]
    if body.get("response_format") not in (None, {"type": "text"}):
        given.append(("response_format", "format", body["response_format"]))
    if len(given) > 1:
        raise RequestError(f"Give either {given[0][0]} or {given[1][0]}, not both.", given[1][0])
    if not given:
        return None
    param, kind, value = given[0]
    try:
        return _constraint(kind, value, {"param": param})
    except RequestError as error:
        raise RequestError(f"In {param}: {error}", param, error.code) from None


def _constraint(kind: str, value: Any, fields: Json) -> Constraint:
    match kind, value:
        case "json" | "structural_tag", str():
            return _constraint(kind, _decoded(value), fields)
        case "json", _:
            return JsonSchema.parse(fields | {"json_schema": value, "strict": True})
        case ("json_object", True) | ("format", {"type": "json_object"}):
            return JsonObject.parse(fields)
        case "regex", _:
            return Regex.parse(fields | {"pattern": value})
        case "choice", _:
            return OneOf.parse(fields | {"choices": value})
        case ("structural_tag", dict()) | ("format", {"type": "structural_tag"}):
            return StructuralTags.parse(value | fields)
        case "format", {"type": "json_schema", "json_schema": dict(spec)}:
            return JsonSchema.parse(fields | {"json_schema": spec.get("schema", {}), "strict": spec.get("strict")})
        case "format", _:
            raise RequestError("Give a type of text, json_object, structural_tag, or json_schema with a json_schema.")
    raise RequestError(f"Give a valid one of {', '.join(KINDS)}, and no other option.", code="unsupported_parameter")


def _decoded(text: str) -> Json:
    try:
        value = from_json(text)
    except ValueError as error:
        raise RequestError(f"The string is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise RequestError("The string should hold a JSON object.")
    return value
