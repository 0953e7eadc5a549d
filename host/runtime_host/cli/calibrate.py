"""`runtime-host calibrate`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import examples, model_flags, stay_light

if TYPE_CHECKING:
    from runtime_host.chat.local import LocalModel
    from runtime_host.documents.reader import Json

FILE = click.Path(dir_okay=False, path_type=Path)


def entry(text: str) -> dict[str, Any]:
    if not (match := re.fullmatch(r"(\d{1,9}):(\d{1,9}):([-+]?\d{0,9}\.?\d+)", text, re.ASCII)):
        raise ValueError(f"{text!r} should be LAYER:NEURON:DOSE, such as 12:407:-1.5.")
    return {"layer": int(match[1]), "neuron": int(match[2]), "dose": float(match[3])}


@click.command(epilog=examples("calibrate ./model --steer 12:407:-1.5 --prompts prompts.txt -o calm.json"))
@click.argument("model")
@click.option("--steer", type=entry, metavar="LAYER:NEURON:DOSE", multiple=True, required=True, help="Up to 64.")
@click.option("--prompts", type=FILE, help="A prompt on each line. Without it, each request is calibrated on its own.")
@click.option("--raw", is_flag=True, help="Take the prompts as they are, not as a user's messages.")
@click.option(
    "--phase",
    type=click.Choice(["prompt_and_decode", "prompt_only", "decode_only"]),
    default="prompt_and_decode",
    show_default=True,
    help="Which tokens are steered.",
)
@click.option("--position-zero", is_flag=True, help="Steer the very first token too.")
@click.option("-o", "--output", type=FILE, required=True, help="The profile. Its calibration goes beside it.")
@model_flags
def calibrate(
    model: str,
    steer: tuple[dict[str, Any], ...],
    prompts: Path | None,
    raw: bool,
    phase: str,
    position_zero: bool,
    output: Path,
    **options: Any,
) -> None:
    """Write a steering profile for a model. Its doses are scaled to what the layers give on some prompts."""
    if raw and not prompts:
        raise click.UsageError("--raw needs --prompts.")
    lines = _read_prompts(prompts) if prompts else []
    stay_light()
    import runtime_host
    from runtime_host.documents.openpond import sealed, value_hash
    from runtime_host.documents.reader import checked, write_json
    from runtime_host.documents.steering import MEDIAN, Profile, calibration_file

    with runtime_host.load(model, **options) as loaded:
        from runtime_host.chat.steering import Steerable  # Only now, so that the worker has loaded meanwhile.

        fields: Json = {
            "schemaVersion": "openpond.neuronSteeringProfile.v1",
            "model": Steerable(model, loaded.artifact, loaded.info.precision).identity,
            "hook": "mlp.down_proj.input",
            "operation": "add",
            "normalization": {"mode": "baseline_prompt_residual_median", **MEDIAN},
            "tokenScope": {"phase": phase, "positions": "all_non_padding" if position_zero else "after_position_zero"},
            "entries": list(steer),
        }
        checked(Profile, sealed(fields), output)
        if prompts:
            reference = {"id": output.stem, "revision": 1}
            calibration = sealed(
                {
                    "schemaVersion": "openpond.neuronResidualCalibration.v1",
                    **reference,
                    "modelHash": value_hash(fields["model"]),
                    "source": {"id": prompts.name, "contentHash": value_hash(lines)},
                    **MEDIAN,
                    "layers": _medians(loaded, lines, raw),
                }
            )
            write_json(calibration_file(output), calibration)
            reference["contentHash"] = calibration["contentHash"]
            fields["normalization"] = {"mode": "fixed_residual_reference", "calibration": reference}
    write_json(output, sealed(fields))
    click.echo(f"Wrote {output}" + (f" and {calibration_file(output)}" if prompts else ""), err=True)


def _read_prompts(file: Path) -> list[str]:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise click.ClickException(f"Cannot read {file} as UTF-8 text: {error}") from error
    if "\0" in text or not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise click.ClickException(f"{file} has no prompts in UTF-8.")
    return lines


def _medians(model: "LocalModel", prompts: list[str], raw: bool) -> list["Json"]:
    """Of every layer, so that the calibration serves for other entries too."""
    import numpy as np

    from runtime_host.spec import progress

    asked = (each if raw else [{"role": "user", "content": each}] for each in progress(prompts, "Calibrating"))
    norms = np.vstack([model.output_norms(each) for each in asked])
    if not len(norms):
        raise click.ClickException("Calibrating needs a prompt of two tokens or more.")
    medians = np.median(norms, axis=0).tolist()
    return [{"layer": layer, "median": median, "sampleCount": len(norms)} for layer, median in enumerate(medians)]
