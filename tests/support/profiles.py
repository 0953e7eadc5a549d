"""Steering documents of the right shape, for no real model."""

from runtime_host.documents.openpond import sealed, value_hash
from runtime_host.documents.steering import MEDIAN

HASH = "ab" * 32
SUBJECT = {
    "schemaVersion": "openpond.neuronSteeringModel.v1",
    "modelId": "tiny",
    "revision": "local",
    **dict.fromkeys(("configHash", "weightsHash", "tokenizerHash"), HASH),
    "weightIdentity": "torch_state_dict_sha256_v1",
    "architecture": "dense_decoder",
    "dtype": "float32",
    "quantization": "none",
    "adapter": None,
    "hiddenSize": 64,
    "intermediateSizes": [96, 96],
}


def calibration():
    return sealed(
        {
            "schemaVersion": "openpond.neuronResidualCalibration.v1",
            "id": "calm",
            "revision": 1,
            "modelHash": value_hash(SUBJECT),
            "source": {"id": "prompts.txt", "contentHash": HASH},
            **MEDIAN,
            "layers": [{"layer": 1, "median": 2.5, "sampleCount": 9}],
        }
    )


def profiles():
    """One with each normalisation."""
    reference = {name: calibration()[name] for name in ("id", "revision", "contentHash")}
    fields = {
        "schemaVersion": "openpond.neuronSteeringProfile.v1",
        "model": SUBJECT,
        "hook": "mlp.down_proj.input",
        "operation": "add",
        "tokenScope": {"phase": "decode_only", "positions": "all_non_padding"},
        "entries": [{"layer": 1, "neuron": 5, "dose": 0.5}],
    }
    modes = (
        {"mode": "baseline_prompt_residual_median", **MEDIAN},
        {"mode": "fixed_residual_reference", "calibration": reference},
    )
    return [sealed(fields | {"normalization": mode}) for mode in modes]
