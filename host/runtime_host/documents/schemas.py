"""JSON Schemas, made from the models. `python -m runtime_host.documents.schemas schemas` writes them."""

import sys
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import WithDefaultSchema

from runtime_host.verify.records import Record

from .eliza import ElizaManifest
from .hitch import HitchLock, HitchRuntime
from .hitch_model import HitchModel
from .locking import NodeBinding
from .own_lock import Lock
from .own_manifest import Manifest
from .reader import Json, write_json
from .receipts import Receipt

DOCUMENTS: dict[str, type[BaseModel]] = {
    "bundle-manifest": Manifest,
    "inference-lock": Lock,
    "model-node-binding": NodeBinding,
    "verification-record": Record,
    "receipt": Receipt,
    "eliza-1-manifest": ElizaManifest,
    "hitch-inference-lock": HitchLock,
    "hitch-runtime-manifest": HitchRuntime,
    "hitch-model-manifest": HitchModel,
}


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def default_schema(self, schema: WithDefaultSchema) -> JsonSchemaValue:
        """None stands for a field that is left out, which may not be null."""
        return {name: value for name, value in super().default_schema(schema).items() if value is not None}


def schemas() -> dict[str, Json]:
    """By file name."""
    return {
        f"{name}.schema.json": {"$schema": _Plain.schema_dialect, **kind.model_json_schema(schema_generator=_Plain)}
        for name, kind in DOCUMENTS.items()
    }


if __name__ == "__main__":
    for name, schema in schemas().items():
        write_json(Path(sys.argv[1], name), schema)
