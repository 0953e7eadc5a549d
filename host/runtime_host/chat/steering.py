"""Steering profiles: holding one to its model, and turning its doses into what a lane adds."""

import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from runtime_host.documents.openpond import canonical, value_hash
from runtime_host.documents.steering import Profile, read_profile
from runtime_host.models import load_model
from runtime_host.models.lora import down_projection, sites
from runtime_host.models.shards import read_shards
from runtime_host.serving import Worker
from runtime_host.spec import (
    FLOAT_TYPES,
    Artifact,
    Format,
    LoadError,
    Steering,
    Weight,
    cache_load,
    cache_save,
    decode,
    encode,
)

from .checked import RequestError
from .probes import output_norms
from .writer import Prompt

_NAMES = ("modelId", "revision")
"""Of a model's identity, these may differ."""


class Steerable:
    """A dense decoder that runs as it was published."""

    def __init__(self, name: str, artifact: Artifact, precision: str) -> None:
        folder = artifact.path
        if artifact.runtime_class != "safetensors" or precision not in FLOAT_TYPES:
            raise LoadError("Steering needs a model in safetensors that is not quantised.")
        model = load_model(folder)
        products = sites(model.decoder)
        names = [down_projection(layer) for layer in range(len(model.hidden) - 1)]
        if not products.keys() >= set(names):
            raise LoadError("Steering needs a model with a dense MLP in every layer.")
        self.format, self.downs = model.precision, [products[each].weight for each in names]
        self.identity = {
            "schemaVersion": "openpond.neuronSteeringModel.v1",
            "modelId": folder.name if Path(name).exists() else name,
            "revision": folder.name if folder.parent.name == "snapshots" else "local",
            "configHash": _file_hash(folder / "config.json"),
            "weightsHash": _weights_hash(folder, products["lm_head"].weight),
            "tokenizerHash": _file_hash(folder / "tokenizer.json"),
            "weightIdentity": "torch_state_dict_sha256_v1",
            "architecture": "dense_decoder",
            "dtype": FLOAT_TYPES[model.precision].name,
            "quantization": "none",
            "adapter": None,
            "hiddenSize": self.downs[0].shape[0],
            "intermediateSizes": [down.shape[1] for down in self.downs],
        }

    def steerer(self, file: Path) -> "Steerer":
        profile, medians = read_profile(file)
        claimed = profile.model.as_json()
        if differing := [
            name for name, value in self.identity.items() if name not in _NAMES and claimed[name] != value
        ]:
            raise LoadError(f"{file} is for another model: its {', '.join(differing)} differ from this one's.")
        lengths = {}
        for layer in {entry.layer for entry in profile.entries}:
            down = self.downs[layer].floats()
            for neuron in (entry.neuron for entry in profile.entries if entry.layer == layer):
                lengths[layer, neuron] = np.float32(np.linalg.norm(down[:, neuron].astype(np.float64)))
                if not 0 < lengths[layer, neuron] < np.inf:
                    raise LoadError(f"{file} steers neuron {neuron} of layer {layer}, which has no direction.")
        return Steerer(file, profile, medians, lengths, self.format)


@dataclass(frozen=True)
class Steerer:
    file: Path
    profile: Profile
    medians: Mapping[int, float] | None
    lengths: Mapping[tuple[int, int], np.float32]
    """Of each steered neuron's column in its down projection."""
    format: Format

    async def steering(self, worker: Worker, prompt: Prompt, namespace: str) -> Steering | None:
        """None if every dose is 0. `namespace` is the plain model's."""
        entries = sorted((entry.layer, entry.neuron, entry.dose) for entry in self.profile.entries if entry.dose)
        if not entries:
            return None
        medians, scope, length = self.medians, self.profile.tokenScope, len(prompt.tokens)
        if medians is None:
            if not 1 < length < worker.wait().info.context:
                raise RequestError(
                    "This steering profile needs a prompt of two tokens or more, with room to reply.", "steering"
                )
            layers = sorted({layer for layer, _, _ in entries})
            norms = await output_norms(worker, prompt.tokens, layers, namespace, prompt.tiles)
            medians = dict(zip(layers, np.median(norms, axis=0).tolist(), strict=True))
        exact = np.array(
            [np.float32(dose) * np.float32(medians[layer]) / self.lengths[layer, n] for layer, n, dose in entries]
        )
        deltas = decode(encode(exact, self.format), self.format)
        if not (np.isfinite(deltas).all() and min(medians.values()) > 0):
            raise RequestError("This steering profile gives no finite, nonzero amounts for this prompt.", "steering")
        return Steering(
            tuple((layer, neuron, delta) for (layer, neuron, _), delta in zip(entries, deltas.tolist(), strict=True)),
            length if scope.phase == "decode_only" else int(scope.positions == "after_position_zero"),
            length if scope.phase == "prompt_only" else None,
        )


def _file_hash(file: Path) -> str:
    """Of the content, however it was saved."""
    content: Any = json.loads(file.read_bytes()) if file.exists() else None
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _weights_hash(folder: Path, head: Weight) -> str:
    """As of torch's `state_dict`, which lists a tied head too."""
    tensors = read_shards(folder)
    if not any(name.endswith("lm_head.weight") for name in tensors):
        tensors["lm_head.weight"] = tensors[head.name]
    key = value_hash({name: tensor.identity() for name, tensor in tensors.items()})
    if known := cache_load("digests", key):
        return bytes(known).hex()
    digest = hashlib.sha256(b"openpond.torchStateDict.v1\0")
    for name in sorted(tensors):
        values = tensors[name].read()
        header = canonical({"name": name, "shape": values.shape, "dtype": f"torch.{values.dtype.name}"})
        for part in (header.encode(), values.tobytes()):
            digest.update(struct.pack(">Q", len(part)))
            digest.update(part)
    cache_save("digests", key, digest.digest())
    return digest.hexdigest()
