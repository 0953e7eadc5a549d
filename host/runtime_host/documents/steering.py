"""openpond's steering profiles, and the calibrations that they refer to."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from .fields import Count, Positive, Sha256, Text
from .openpond import content_hash_rule, value_hash
from .reader import Document, DocumentError, Part, Problem, Problems, checked, read_json

MOST_DOSE = 16
Layer = Annotated[int, Field(ge=0, le=511)]
Statistic = Literal["midpoint_median_fp32"]
Sample = Literal["non_padding_prompt_after_position_zero"]
MEDIAN = {"statistic": "midpoint_median_fp32", "sample": "non_padding_prompt_after_position_zero"}


class Reference(Part):
    id: Text
    revision: Positive
    contentHash: Sha256


class Subject(Part):
    """The model that a profile is for."""

    schemaVersion: Literal["openpond.neuronSteeringModel.v1"]
    modelId: Text
    revision: Text
    configHash: Sha256
    weightsHash: Sha256
    tokenizerHash: Sha256
    weightIdentity: Literal["torch_state_dict_sha256_v1"]
    architecture: Literal["dense_decoder"]
    dtype: Text
    quantization: Literal["none"]
    adapter: None
    hiddenSize: Positive
    intermediateSizes: list[Positive] = Field(min_length=1, max_length=512)


class PerPrompt(Part):
    mode: Literal["baseline_prompt_residual_median"]
    statistic: Statistic
    sample: Sample


class Fixed(Part):
    mode: Literal["fixed_residual_reference"]
    calibration: Reference


class TokenScope(Part):
    phase: Literal["decode_only", "prompt_and_decode", "prompt_only"]
    positions: Literal["after_position_zero", "all_non_padding"]


class Entry(Part):
    layer: Layer
    neuron: Count
    dose: float = Field(ge=-MOST_DOSE, le=MOST_DOSE)


class Profile(Document):
    schemaVersion: Literal["openpond.neuronSteeringProfile.v1"]
    model: Subject
    hook: Literal["mlp.down_proj.input"]
    operation: Literal["add"]
    normalization: PerPrompt | Fixed = Field(discriminator="mode")
    tokenScope: TokenScope
    entries: list[Entry] = Field(min_length=1, max_length=64)
    contentHash: Sha256

    def rules(self) -> Problems:
        sizes, seen = self.model.intermediateSizes, Counter[tuple[int, int]]()
        for index, entry in enumerate(self.entries):
            seen[entry.layer, entry.neuron] += 1
            if entry.layer >= len(sizes) or entry.neuron >= sizes[entry.layer]:
                yield Problem(f"entries[{index}]", "names a neuron outside model.intermediateSizes")
            elif seen[entry.layer, entry.neuron] > 1:
                yield Problem(f"entries[{index}]", "names a neuron a second time")
        yield from content_hash_rule(self.as_json())


class Source(Part):
    id: Text
    contentHash: Sha256


class Median(Part):
    layer: Layer
    median: float = Field(gt=0, le=3e38)
    sampleCount: Positive


class Calibration(Document):
    schemaVersion: Literal["openpond.neuronResidualCalibration.v1"]
    id: Text
    revision: Positive
    modelHash: Sha256
    source: Source
    statistic: Statistic
    sample: Sample
    layers: list[Median] = Field(min_length=1, max_length=512)
    contentHash: Sha256

    def rules(self) -> Problems:
        if len({each.layer for each in self.layers}) < len(self.layers):
            yield Problem("layers", "has a layer twice")
        yield from content_hash_rule(self.as_json())


def calibration_file(profile: Path) -> Path:
    return profile.with_suffix(".calibration.json")


def read_profile(file: Path) -> tuple[Profile, dict[int, float] | None]:
    """With each layer's median, if they are fixed."""
    profile = checked(Profile, read_json(file), file)
    if not isinstance(profile.normalization, Fixed):
        return profile, None
    file, wanted = calibration_file(file), profile.normalization.calibration
    calibration = checked(Calibration, read_json(file), file)
    medians = {each.layer: each.median for each in calibration.layers}
    problems = [
        Problem(name, "is not what the profile refers to")
        for name, value in (*wanted, ("modelHash", value_hash(profile.model.as_json())))
        if getattr(calibration, name) != value
    ]
    lacking = sorted({entry.layer for entry in profile.entries} - medians.keys())
    if problems := problems + [Problem("layers", f"lacks layer {layer}, which is steered") for layer in lacking]:
        raise DocumentError(file, problems)
    return profile, medians
