"""OpenAI's published specification, where it lies beside the repository."""

import json
from functools import cache

import jsonschema
import pytest

from .servers import SHARED_DATA

SPEC = SHARED_DATA / "openai-openapi.min.json"
needs_specification = pytest.mark.skipif(
    not SPEC.exists(), reason="OpenAI's specification is not beside the repository"
)


@cache
def _components():
    def modernise(node):
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    return json.loads(SPEC.read_bytes(), object_hook=modernise)["components"]


def problems(name, value):
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    return [error.message for error in jsonschema.Draft202012Validator(schema).iter_errors(value)]
