"""Idefics3, SmolVLM and SmolVLM2: a Llama that reads tiles through a SigLIP tower."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from runtime_host.spec import Embed, Input, Linear, LoadError, Op, Size, Tile, Tiling, Weight

from . import llama
from .checkpoint import Checkpoint, read_json
from .decoder import Model
from .encoder import Blocks
from .vision import Vision

PROCESSOR = "preprocessor_config.json"
TOWER = "model.vision_model"
LONGEST_EDGE = 4096
AROUND, WHOLE, ROW = "<fake_token_around_image>", "<global-img>", "<image>"


class Tower(BaseModel, allow_inf_nan=False):
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 16
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 32
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: NonNegativeFloat = 1e-6


class Text(BaseModel):
    model_type: Literal["llama"] = "llama"


class Config(BaseModel):
    text_config: Text
    vision_config: Tower
    scale_factor: PositiveInt = 2
    image_token_id: NonNegativeInt = 128257

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        tower = self.vision_config
        if tower.image_size % (tower.patch_size * self.scale_factor):
            raise ValueError("patch_size times scale_factor does not divide image_size")
        if tower.hidden_size % tower.num_attention_heads:
            raise ValueError("num_attention_heads does not divide hidden_size in vision_config")
        return self


class Edge(BaseModel):
    longest_edge: PositiveInt


class Processor(BaseModel, allow_inf_nan=False):
    """Names and defaults are those of transformers, and so is the rounding of each size."""

    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: Literal[True] = True
    do_image_splitting: bool = True
    size: Edge = Edge(longest_edge=1456)
    max_image_size: Edge = Edge(longest_edge=364)
    resample: int = Field(1, ge=0, le=5)
    rescale_factor: float = 1 / 255
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)

    def tiling(self, rows: int, token: int, size: Size, brief: bool) -> Tiling:
        """A grid of tiles, and then the whole image in one more."""
        side, edge = self.max_image_size.longest_edge, self.size.longest_edge
        sizes, tiles, text = [_with_edge(size, edge, 2)], [], ""
        if edge > LONGEST_EDGE:
            sizes = [_with_edge(sizes[0], LONGEST_EDGE, 1)]
        if self.do_image_splitting and not brief:
            sizes.append(_with_edge(sizes[0], -(-max(sizes[0]) // side) * side, side))
        if len(sizes) > 1 and max(sizes[-1]) > side:
            for y in range(sizes[-1][1] // side):
                for x in range(sizes[-1][0] // side):
                    tiles.append(Tile((x * side, y * side, (x + 1) * side, (y + 1) * side), (side, side), rows))
                    text += f"{AROUND}<row_{y + 1}_col_{x + 1}>{ROW * rows}"
                text += "\n"
            text += "\n"
        tiles.append(Tile((0, 0, *sizes[-1]), (side, side), rows))
        return Tiling(sizes, self.resample, tiles, f"{text}{AROUND}{WHOLE}{ROW * rows}{AROUND}", token)


def _with_edge(size: Size, edge: int, step: int) -> Size:
    """Scaled so that its longer side is `edge`, with the other rounded up to a multiple of `step`."""
    ratio = size[0] / size[1]
    other = max(-(-int(edge / ratio if ratio >= 1 else edge * ratio) // step) * step, 1)
    return (edge, other) if ratio >= 1 else (other, edge)


def build(checkpoint: Checkpoint, context: int | None, folder: Path) -> Model:
    config, model = checkpoint.config(Config), llama.build(checkpoint, context)
    processor = read_json(folder / PROCESSOR, Processor)
    tower, merge, token = config.vision_config, config.scale_factor, config.image_token_id
    side, patch, width = tower.image_size, tower.patch_size, tower.hidden_size
    if processor.max_image_size.longest_edge != side:
        raise LoadError(f"{PROCESSOR}: max_image_size should be {side}, as image_size is in config.json")
    if token >= model.vocabulary:
        raise LoadError(f"config.json: image_token_id should be less than {model.vocabulary}, not {token}")
    blocks = Blocks(checkpoint, tower.layer_norm_eps, "gelu_tanh")
    scratch = blocks.scratch(tower.num_attention_heads, width)
    hidden: list[Op] = [pixels := Input("in", 3 * patch * patch)]
    x = _embedded(checkpoint, tower, processor, pixels)
    for layer in range(tower.num_hidden_layers):
        name = f"{TOWER}.encoder.layers.{layer}"
        normed = blocks.norm(x, f"{name}.layer_norm1")
        queries, keys, values = (blocks.linear(normed, f"{name}.self_attn.{part}_proj", width) for part in "qkv")
        x += blocks.linear(blocks.attend_both_ways(queries, keys, values, scratch), f"{name}.self_attn.out_proj", width)
        normed = blocks.norm(x, f"{name}.layer_norm2")
        hidden.append(x := x + blocks.mlp(normed, f"{name}.mlp.fc1", f"{name}.mlp.fc2", tower.intermediate_size))
    hidden[-1] = blocks.norm(x, f"{TOWER}.post_layernorm")
    merged, name = Input("in", width * merge**2), "model.connector.modality_projection.proj"
    connector = blocks.linear(merged, name, model.hidden[0].width, bias=False)
    tiling = partial(processor.tiling, (side // patch // merge) ** 2, token)
    return replace(model, vision=Vision(tuple(hidden), connector, scratch, side, patch, merge, token, tiling))


def _embedded(checkpoint: Checkpoint, tower: Tower, processor: Processor, pixels: Op) -> Op:
    """The convolution's patches do not overlap, so it is a product."""
    name, patch, width = f"{TOWER}.embeddings", tower.patch_size, tower.hidden_size
    mean, deviation = (np.repeat(each, patch * patch) for each in (processor.image_mean, processor.image_std))
    x = pixels * Weight.of("scale", processor.rescale_factor / deviation) - Weight.of("mean", mean / deviation)
    kernel = checkpoint.weight(f"{name}.patch_embedding.weight", width, 3, patch, patch)
    x = Linear(x, replace(kernel, shape=(width, x.width), read=lambda: kernel.read().reshape(width, -1)))
    places = checkpoint.weight(f"{name}.position_embedding.weight", (tower.image_size // patch) ** 2, width)
    return x + checkpoint.weight(f"{name}.patch_embedding.bias", width) + Embed(places, by="position")
