"""Rules for the `transcribe` hook, on a Whisper of two small layers and a window of three seconds."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from runtime_host.spec import SAMPLE_RATE, Artifact, DeviceBackend, Heard, Samples, Window

from .rules import Inapplicable, Topic, expect, expect_equal
from .subject import NEAR, Driver, Subject
from .tiny import INNER, LAYERS, WIDTH, byte_tokenizer, save_model

SPEECH = Topic("speech", "transcription")
BANDS, POSITIONS, CONTEXT = 80, 150, 48
CONTROLS = "endoftext", "startoftranscript", "en", "de", "translate", "transcribe", "startofprev", "nospeech"


def save_tiny_whisper(folder: Path) -> Path:
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in (*CONTROLS, "notimestamps")])
    end, start, english, german, translate, transcribe, previous, _, last = range(256, tokenizer.get_vocab_size())
    ends = {"eos_token_id": end, "bos_token_id": end, "pad_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": LAYERS, "attention_heads": 2, "ffn_dim": INNER}
    config = {
        "model_type": "whisper",
        "vocab_size": (vocabulary := last + POSITIONS + 2),
        "d_model": WIDTH,
        "max_source_positions": POSITIONS,
        "max_target_positions": CONTEXT,
        **{f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()},
        **ends,
    }
    controls = {
        "is_multilingual": True,
        "lang_to_id": {"<|en|>": english, "<|de|>": german},
        "task_to_id": {"translate": translate, "transcribe": transcribe},
        "prev_sot_token_id": previous,
        "no_timestamps_token_id": last,
        "max_initial_timestamp_index": 50,
        "suppress_tokens": [0, 1, 7],
        **ends,
    }
    shapes: dict[str, tuple[int, ...]] = {"encoder.conv1": (WIDTH, BANDS, 3), "encoder.conv2": (WIDTH, WIDTH, 3)}
    for stack, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        layer = {"fc1": (INNER, WIDTH), "fc2": (WIDTH, INNER), "final_layer_norm": (WIDTH,)}
        layer |= {f"{name}.{part}_proj": (WIDTH, WIDTH) for name in attentions for part in ("q", "k", "v", "out")}
        layer |= {f"{name}_layer_norm": (WIDTH,) for name in attentions}
        shapes |= {f"{stack}.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
        shapes[f"{stack}.layer_norm"] = (WIDTH,)
    biases = {f"model.{name}.bias": shape[:1] for name, shape in shapes.items() if not name.endswith("k_proj")}
    tables = {"encoder.embed_positions": POSITIONS, "decoder.embed_positions": CONTEXT}
    shapes |= {name: (rows, WIDTH) for name, rows in (tables | {"decoder.embed_tokens": vocabulary}).items()}
    save_model(folder, config, {f"model.{name}.weight": shape for name, shape in shapes.items()} | biases, tokenizer)
    (folder / "generation_config.json").write_text(json.dumps(controls))
    return folder


def warble(seconds: float, seed: int = 0) -> Samples:
    """A tone that changes ten times a second, over some noise."""
    rng, count = np.random.default_rng(seed), int(seconds * SAMPLE_RATE)
    pitch, volume = (rng.uniform(0.1, 1, count // 1600 + 1).repeat(1600)[:count] for _ in range(2))
    samples: Samples = (np.sin(pitch.cumsum() / 2) * volume * 16000 + rng.normal(0, 100, count)).astype(np.int16)
    return samples


def hear(driver: Driver, windows: Mapping[int, Window]) -> dict[int, Heard]:
    return driver.errands("transcribe", windows)


@SPEECH.rule("Window")
def windows(subject: Subject) -> None:
    """Windows are heard as the reference hears them; and if the Engine is exact, the same in any company."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(subject.listing.backend, DeviceBackend):
            artifact = Artifact(save_tiny_whisper(Path(folder)))
            driver, reference = subject.open(artifact=artifact), subject.open("reference", artifact)
        elif (verdict := subject.info.capability("transcription")) is True:
            driver = reference = subject.open()
        else:
            raise Inapplicable(verdict)
        asked = {1: Window(warble(1), prompt=[9, 10]), 2: Window(warble(2, 1), temperature=1, sampling_seed=3)}
        driver.engine.transcribe(3, asked[1])
        driver.tick(cancels=[3])
        together, wanted = hear(driver, asked), hear(reference, {4: asked[1]})[4]
    near = abs(together[1].no_speech_prob / wanted.no_speech_prob - 1) < NEAR
    expect(near and together[1].language == wanted.language, f"it heard {together[1]}, not {wanted}")
    if driver.can("exact"):
        for errand, window in reversed(asked.items()):
            expect_equal(hear(driver, {errand + 4: window})[errand + 4], together[errand], "what is heard alone")
