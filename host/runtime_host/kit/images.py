"""Rules for the media hooks, on the kit's own model with a small tower before it."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from runtime_host.spec import Artifact, DeviceBackend, Emit, Media, Obstacle, Prefill, Refusal, TickPlan

from .rules import Breach, Inapplicable, Topic, expect, expect_equal, refused
from .subject import Driver, Subject
from .tiny import END, INNER, LAYERS, WIDTH, byte_tokenizer, save_model, save_tiny_model

IMAGES = Topic("images", "images")
SIDE, PATCH, MERGE = 32, 4, 2
MARKS = ["<image>", "<fake_token_around_image>", "<global-img>"]
MOST_TICKS = 1000


def save_tiny_vision_model(folder: Path, model_type: str = "idefics3") -> Path:
    """It cuts an image into as many as three tiles by three."""
    save_tiny_model(folder)
    text, words = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    tokenizer = byte_tokenizer([END, *MARKS, *(f"<row_{y}_col_{x}>" for y in (1, 2, 3) for x in (1, 2, 3))])
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
    config = {
        "model_type": model_type,
        "image_token_id": tokenizer.token_to_id(MARKS[0]),
        "scale_factor": MERGE,
        "text_config": text | {"vocab_size": (vocabulary := tokenizer.get_vocab_size()), "pad_token_id": None},
        "vision_config": sizes | {"image_size": SIDE, "patch_size": PATCH},
        "pad_token_id": None,
    }
    layer = {"layer_norm1": (WIDTH,), "layer_norm2": (WIDTH,), "mlp.fc1": (INNER, WIDTH), "mlp.fc2": (WIDTH, INNER)}
    layer |= {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    tower = {f"encoder.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    tower |= {"embeddings.patch_embedding": (WIDTH, 3, PATCH, PATCH), "post_layernorm": (WIDTH,)}
    decoder = load_file(folder / "model.safetensors")
    shapes = {
        **{name.replace("model.", "model.text_model."): tensor.shape for name, tensor in decoder.items()},
        **dict.fromkeys(["model.text_model.embed_tokens.weight", "lm_head.weight"], (vocabulary, WIDTH)),
        **{f"model.vision_model.{name}.weight": shape for name, shape in tower.items()},
        **{f"model.vision_model.{name}.bias": shape[:1] for name, shape in tower.items()},
        "model.vision_model.embeddings.position_embedding.weight": ((SIDE // PATCH) ** 2, WIDTH),
        "model.connector.modality_projection.proj.weight": (WIDTH, WIDTH * MERGE**2),
    }
    save_model(folder, config, shapes, tokenizer)
    (folder / "tokenizer_config.json").write_text(json.dumps(words))
    processor = {"size": {"longest_edge": 3 * SIDE}, "max_image_size": {"longest_edge": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


@contextmanager
def _sighted(subject: Subject) -> Iterator[tuple[Driver, Artifact | None]]:
    """An Engine that reads images, and its model if the reference can run that too."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(subject.listing.backend, DeviceBackend) or subject.own_model:
            artifact = Artifact(save_tiny_vision_model(Path(folder)))
            driver = subject.open(artifact=artifact)
        else:
            driver, artifact = subject.open(), None
        if (verdict := driver.info.capability("images")) is not True:
            raise Inapplicable(verdict)
        yield driver, artifact


def _tile(driver: Driver, seed: int) -> Media:
    _, size, rows = driver.engine.media_probe((640, 480), True).tiles[0]
    return Media(size, np.random.default_rng(seed).bytes(3 * size[0] * size[1]), rows)


def _encoded(driver: Driver, tiles: Sequence[Media]) -> list[int]:
    """Open an errand for each, and tick until all have ended."""
    errands, handles = [next(driver.lanes) for _ in tiles], dict[int, int]()
    for errand, tile in zip(errands, tiles, strict=True):
        driver.engine.media_encode(errand, tile, "")
    for _ in range(MOST_TICKS):
        driver.sequence += 1
        plan = TickPlan(driver.sequence, errands=[errand for errand in errands if errand not in handles])
        for errand, handle in driver.engine.tick(plan).outcomes:
            if not isinstance(handle, int):
                raise Breach(f"a tile's errand ended with: {handle}")
            handles[errand] = handle
        if len(handles) == len(errands):
            return [handles[errand] for errand in errands]
    raise Breach("a tile's errand never ended")


def _reply(subject: Subject, driver: Driver, tile: Media, handle: int, chunk: int) -> Emit:
    lane = driver.admit(prompt := [1, 2, *tile.stand_ins, 3], subject.greedy())
    driver.engine.media_bind(lane, handle)
    driver.engine.media_release(handle)
    driver.prefill(lane, 0, len(prompt), chunk)
    return driver.finish(lane)


@IMAGES.rule("MediaHooks.media_encode")
def encodings(subject: Subject) -> None:
    """A tile is read as the reference reads it, in any company and chunks, and another tile is read otherwise."""
    with _sighted(subject) as (driver, artifact):
        tile, other = _tile(driver, 0), _tile(driver, 1)
        driver.engine.media_encode(errand := next(driver.lanes), tile, "")
        driver.tick(cancels=[errand])
        handles = _encoded(driver, [other, tile])
        unlike, found = (_reply(subject, driver, *each, 5) for each in zip((other, tile), handles, strict=True))
        expect(found.tokens != unlike.tokens, "two tiles get the same reply")
        alone = subject.open(artifact=artifact)
        driver.expect_same(found, _reply(subject, alone, tile, _encoded(alone, [tile])[0], 99), "the reply")
        if artifact:
            reference = subject.open("reference", artifact)
            wanted = _reply(subject, reference, tile, _encoded(reference, [tile])[0], 99)
            driver.expect_same(found, wanted, "the reply, beside the reference's,", exactly=False)


@IMAGES.rule("MediaHooks")
def bindings(subject: Subject) -> None:
    """A stand-in runs only once its tile is bound, a released handle binds no more, and seeds tell tiles apart."""
    with _sighted(subject) as (driver, _):
        tile, other = _tile(driver, 0), _tile(driver, 1)
        handle, wrong = _encoded(driver, [tile, other])
        lane = driver.admit(prompt := [1, 2, *tile.stand_ins, 3], subject.greedy())
        driver.engine.media_bind(lane, wrong)
        with refused(Refusal.ILLEGAL_COMBINATION, "prefilling a tile that is not bound"):
            driver.tick(prefills=[Prefill(lane, 0, 3)])
        driver.engine.media_bind(lane, handle)
        for _ in range(2):
            driver.engine.media_release(handle)
        with refused(Obstacle.UNKNOWN_HANDLE, "binding a released handle"):
            driver.engine.media_bind(lane, handle)
        driver.prefill(lane, 0, len(prompt))
        driver.finish(lane)
        if driver.can("seeds"):
            shared = driver.engine.space_match([1, 2, *other.stand_ins, 3], "", "lossless")
            expect_equal(max(shared, 2), 2, "the match of a prompt with another tile")
        driver.expect_idle("once its lane is retired")
