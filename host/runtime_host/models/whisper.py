"""Whisper: an encoder of a fixed window of sound, and a decoder that attends to it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, PositiveInt, model_validator

from runtime_host.spec import (
    SAMPLE_RATE,
    Activation,
    Attend,
    Embed,
    Floats,
    Format,
    Graph,
    Input,
    KVSpace,
    Linear,
    LoadError,
    Op,
    Pick,
    Store,
    Take,
    Weight,
    columns,
    repeat,
)

from . import Identity
from .checkpoint import Checkpoint, read_json
from .encoder import Blocks
from .shards import read_shards
from .whisper_tokens import Controls, read_controls

FRAME, HOP = 400, 160
"""The samples in one frame of the spectrogram, and between two."""
STRIDE = 2
"""Frames to a position of the encoder."""
TAPS = 3
REACH = 2 * TAPS - 1
"""How many frames one position sees, through both convolutions."""
EPSILON = 1e-5


class Config(BaseModel):
    vocab_size: PositiveInt = 51865
    num_mel_bins: PositiveInt = 80
    d_model: PositiveInt = 384
    encoder_layers: PositiveInt = 4
    encoder_attention_heads: PositiveInt = 6
    encoder_ffn_dim: PositiveInt = 1536
    decoder_layers: PositiveInt = 4
    decoder_attention_heads: PositiveInt = 6
    decoder_ffn_dim: PositiveInt = 1536
    max_source_positions: PositiveInt = 1500
    max_target_positions: PositiveInt = 448
    activation_function: Literal["gelu"] = "gelu"

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError(f"the numbers of heads must divide d_model ({self.d_model})")
        return self


@dataclass(frozen=True)
class Whisper:
    spectrum: Graph
    """From the Input "samples", a frame to a row, the output "power" in each mel band."""
    encoder: Graph
    """It stores a window in `cross`, from the Inputs that `encoder_inputs` makes."""
    decoder: Graph
    """Its one output, "logits", has the picked rows."""
    scratch: KVSpace
    cross: KVSpace
    own: KVSpace
    config: Config
    controls: Controls
    precision: Format

    @property
    def spaces(self) -> dict[KVSpace, int]:
        """With the positions that one window has in each."""
        heard, said = self.config.max_source_positions, self.config.max_target_positions
        return {self.scratch: heard, self.cross: heard, self.own: said}


def is_whisper(path: Path) -> bool:
    return path.is_dir() and read_json(path / "config.json", Identity).model_type == "whisper"


def load_whisper(folder: Path) -> Whisper:
    """Describe the model, or raise LoadError."""
    checkpoint = Checkpoint(read_json(folder / "config.json", Identity).model_dump(), read_shards(folder))
    checkpoint, config, controls = checkpoint.renamed(_plain_name), checkpoint.config(Config), read_controls(folder)
    if controls.highest >= config.vocab_size:
        raise LoadError(f"the control tokens need the id {controls.highest}, but vocab_size is {config.vocab_size}")
    blocks, width, heads = Blocks(checkpoint, EPSILON, "gelu"), config.d_model, config.decoder_attention_heads
    scratch = blocks.scratch(config.encoder_attention_heads, width)
    cross, own = (
        KVSpace(name, config.decoder_layers, heads, width // heads, checkpoint.precision) for name in ("cross", "kv")
    )
    heard = _encoded(blocks, config, scratch)
    names = (f"model.decoder.layers.{layer}.encoder_attn" for layer in range(config.decoder_layers))
    stores = (Store(*_keys_and_values(blocks, heard, name), cross, layer) for layer, name in enumerate(names))
    encoder, decoder = Graph({}, tuple(stores)), Graph({"logits": _logits(blocks, config, cross, own)})
    checkpoint.require_all_used()
    spectrum = _spectrum(config.num_mel_bins)
    return Whisper(spectrum, encoder, decoder, scratch, cross, own, config, controls, checkpoint.precision)


def _plain_name(name: str) -> str:
    """A tensor's name as the whole model has it. WhisperModel saves its tensors without the prefix."""
    return f"model.{name}" if name.startswith(("encoder.", "decoder.")) else name


def _encoded(blocks: Blocks, config: Config, scratch: KVSpace) -> Op:
    """Both convolutions are products. A row computes the three frames of the first that the second needs of it."""
    bands, width, root = config.num_mel_bins, config.d_model, "model.encoder"
    frames, (first, first_bias) = Input("frames", REACH * bands), _filter(blocks, f"{root}.conv1", width, bands)
    taps: list[Op] = [
        Activation("gelu", Linear(columns(frames, tap * bands, TAPS * bands), first) + first_bias)
        for tap in range(TAPS)
    ]
    taps[0] *= repeat(Input("has_previous", 1), width)
    second, second_bias = _filter(blocks, f"{root}.conv2", width, width)
    x: Op = Activation("gelu", Linear(Take(tuple(taps), np.arange(TAPS * width, dtype=np.int32)), second) + second_bias)
    x += _positions(blocks, root, config.max_source_positions, width)
    for layer in range(config.encoder_layers):
        name = f"{root}.layers.{layer}"
        normed, own = blocks.norm(x, f"{name}.self_attn_layer_norm"), f"{name}.self_attn"
        queries = blocks.linear(normed, f"{own}.q_proj", width)
        attended = blocks.attend_both_ways(queries, *_keys_and_values(blocks, normed, own), scratch)
        x = _fed(blocks, x + blocks.linear(attended, f"{own}.out_proj", width), name, config.encoder_ffn_dim)
    return blocks.norm(x, f"{root}.layer_norm")


def _logits(blocks: Blocks, config: Config, cross: KVSpace, own: KVSpace) -> Op:
    width, root, scale = config.d_model, "model.decoder", own.head_size**-0.5
    tied = f"{root}.embed_tokens.weight", "proj_out.weight"  # A trainer may save either or both.
    names = [name for name in tied if name in blocks.checkpoint] or tied
    weights = [blocks.checkpoint.weight(name, config.vocab_size, width) for name in names]
    table, head = weights[0], weights[-1]
    x = Embed(table) + _positions(blocks, root, config.max_target_positions, width)
    for layer in range(config.decoder_layers):
        name = f"{root}.layers.{layer}"
        for part, space in ((f"{name}.self_attn", own), (f"{name}.encoder_attn", cross)):
            normed = blocks.norm(x, f"{part}_layer_norm")
            stored = Store(*_keys_and_values(blocks, normed, part), own, layer) if space is own else None
            queries = blocks.linear(normed, f"{part}.q_proj", width)
            attended = Attend(queries, space, layer, scale, stored, causal=space is own)
            x += blocks.linear(attended, f"{part}.out_proj", width)
        x = _fed(blocks, x, name, config.decoder_ffn_dim)
    return Linear(blocks.norm(Pick(x), f"{root}.layer_norm"), head)


def _keys_and_values(blocks: Blocks, x: Op, name: str) -> tuple[Op, Op]:
    return blocks.linear(x, f"{name}.k_proj", x.width, bias=False), blocks.linear(x, f"{name}.v_proj", x.width)


def _fed(blocks: Blocks, x: Op, name: str, inner: int) -> Op:
    return x + blocks.mlp(blocks.norm(x, f"{name}.final_layer_norm"), f"{name}.fc1", f"{name}.fc2", inner)


def _positions(blocks: Blocks, root: str, count: int, width: int) -> Op:
    return Embed(blocks.checkpoint.weight(f"{root}.embed_positions.weight", count, width), by="position")


def _filter(blocks: Blocks, name: str, outputs: int, inputs: int) -> tuple[Weight, Weight]:
    """A convolution's matrix, for its taps laid side by side, and its bias."""
    stored = blocks.checkpoint.weight(f"{name}.weight", outputs, inputs, TAPS)
    shape = outputs, TAPS * inputs
    matrix = replace(stored, shape=shape, read=lambda: stored.read().transpose(0, 2, 1).reshape(shape))
    return matrix, blocks.checkpoint.weight(f"{name}.bias", outputs)


def _spectrum(bands: int) -> Graph:
    """The Fourier transform is a product too, so the Device's arithmetic covers it."""
    turns, bins = np.arange(FRAME) * (math.tau / FRAME), FRAME // 2 + 1
    angles, hann = np.outer(np.arange(bins), turns), (1 - np.cos(turns)) / 2
    samples = Input("samples", FRAME)
    real, imaginary = (Linear(samples, Weight.of(wave.__name__, wave(angles) * hann)) for wave in (np.cos, np.sin))
    return Graph({"power": Linear(real * real + imaginary * imaginary, _mel_filters(bands, bins))})


def _mel_filters(bands: int, bins: int) -> Weight:
    """Triangles of equal area on Slaney's scale, which is linear up to 15 mels at 1 kHz, and logarithmic above."""
    step, highest = math.log(6.4) / 27, SAMPLE_RATE / 2
    mels = np.linspace(0, 15 + math.log(highest / 1000) / step, bands + 2)
    corners = np.where(mels < 15, mels * (1000 / 15), 1000 * np.exp((mels - 15) * step))
    hertz, triangles = np.linspace(0, highest, bins), np.lib.stride_tricks.sliding_window_view(corners, 3)
    return Weight.of("mel", [np.interp(hertz, each, (0, 2 / (each[2] - each[0]), 0)) for each in triangles])


def frames_of(samples: Floats, positions: int) -> Floats:
    """The spectrum's Input, for a window that silence fills out. Frames wholly in that silence are left off."""
    window = np.pad(samples, (0, positions * STRIDE * HOP - len(samples)))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(window, FRAME // 2, "reflect"), FRAME)[:-1:HOP]
    return frames[: (len(samples) + FRAME // 2) // HOP + 1]


def encoder_inputs(power: Floats, positions: int) -> dict[str, Floats]:
    """The spectrum in bels, within 8 of its peak, scaled to lie about zero."""
    bels = np.log10(np.pad(power, ((0, positions * STRIDE - len(power)), (0, 0))).clip(1e-10))
    features = np.pad((bels.clip(bels.max() - 8) + 4) / 4, ((REACH // 2, REACH // 2), (0, 0)))
    bands = power.shape[1]
    frames = np.lib.stride_tricks.sliding_window_view(features.ravel(), REACH * bands)[:: STRIDE * bands]
    return {"frames": frames, "has_previous": np.arange(positions, dtype=np.float32).clip(max=1)[:, None]}
