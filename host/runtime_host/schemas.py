"""JSON Schemas, made from the models. `python -m runtime_host.schemas schemas` writes them."""

import sys
from pathlib import Path

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core.core_schema import WithDefaultSchema

from runtime_host.documents.eliza import ElizaManifest
from runtime_host.documents.hitch import HitchLock, HitchRuntime
from runtime_host.documents.hitch_model import HitchModel
from runtime_host.documents.locking import NodeBinding
from runtime_host.documents.own_lock import Lock
from runtime_host.documents.own_manifest import Manifest
from runtime_host.documents.reader import Json, write_json
from runtime_host.documents.receipts import Receipt
from runtime_host.documents.steering import Calibration, Profile
from runtime_host.verify.records import Record

DOCUMENTS: dict[str, type[BaseModel]] = {
    "bundle-manifest": Manifest,
    "inference-lock": Lock,
    "model-node-binding": NodeBinding,
    "verification-record": Record,
    "receipt": Receipt,
    "steering-profile": Profile,
    "steering-calibration": Calibration,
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
