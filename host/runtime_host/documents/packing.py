"""Write our own manifest for the models in a folder."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from runtime_host.models.gguf import Header
from runtime_host.models.gguf.tensors import find_tensors
from runtime_host.models.shards import read_shards
from runtime_host.spec import Artifact, LoadError

from .bundles import stray
from .files import model_files, sha256_of
from .own_manifest import Manifest
from .reader import Json, checked, write_json

MANIFEST = "runtime-host.manifest.json"
STATE_MB = 256
"""With a quarter of the weights' size, a first guess at the room for keys, values and the host itself."""


def create_bundle(folder: Path, models: Mapping[str, Artifact], name: str | None = None) -> Path:
    """`models` are by role."""
    root, file = folder.resolve(), folder / MANIFEST
    components = {role: _component(root, artifact) for role, artifact in models.items()}
    stored = sum(each.stat().st_size for artifact in models.values() for each in model_files(artifact.path))
    least = math.ceil(stored / 2**20)
    data = {
        "format": "runtime-host-bundle",
        "schemaVersion": 1,
        "id": root.name if name is None else name,
        "components": components,
        "kernels": {"required": [], "verifiedBackends": {}},
        "ramBudgetMb": {"min": least, "recommended": least + least // 4 + STATE_MB},
    }
    write_json(file, checked(Manifest, data, file).as_json())
    return file


def _component(root: Path, artifact: Artifact) -> Json:
    model = artifact.path.resolve() if artifact.path.is_dir() else artifact.path.parent.resolve() / artifact.path.name
    files = model_files(model)
    place, *paths = (Path(os.path.relpath(each, root)).as_posix() for each in (model, *files))
    for path in (place, *paths):
        if cause := stray(root, path):
            raise LoadError(f"Cannot make a bundle of {root}: {cause}.")
    return {
        "path": place,
        "runtimeClass": artifact.runtime_class,
        "weightFormat": _weight_format(model),
        "files": [{"path": path, "sha256": digest} for path, digest in zip(paths, sha256_of(files), strict=True)],
    }


def _weight_format(model: Path) -> str:
    """Read from the headers alone, so that the architecture need not be one that we know."""
    values: Counter[str] = Counter()
    if model.is_dir():
        for tensor in read_shards(model).values():
            values[tensor.dtype.lower()] += math.prod(tensor.shape)
    elif model.suffix.lower() == ".gguf":
        from gguf import GGMLQuantizationType

        for stored in find_tensors(Header(model)).values():
            values[GGMLQuantizationType(stored.type).name.lower()] += math.prod(stored.shape)
    return max(values, key=values.__getitem__, default="opaque")
