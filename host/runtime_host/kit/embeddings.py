"""Rules for the `embed` hook, on a BERT of two small layers."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from runtime_host.spec import Artifact, DeviceBackend, HostError, Passage

from .rules import Breach, Inapplicable, Topic, expect, expect_equal
from .subject import NEAR, Subject
from .tiny import INNER, LAYERS, WIDTH, byte_tokenizer, save_model

EMBEDDINGS = Topic("embeddings", "embedding")
CONTEXT = 80


def save_tiny_bert(folder: Path) -> Path:
    config = {
        "model_type": "bert",
        "vocab_size": 256,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT,
    }
    layer: Mapping[str, Sequence[int]] = {
        **{f"attention.{name}": (WIDTH, WIDTH) for name in ("self.query", "self.key", "self.value", "output.dense")},
        **{f"{name}.LayerNorm": (WIDTH,) for name in ("attention.output", "output")},
        "intermediate.dense": (INNER, WIDTH),
        "output.dense": (WIDTH, INNER),
    }
    biased = {f"encoder.layer.{index}.{name}": shape for index in range(LAYERS) for name, shape in layer.items()}
    biased["embeddings.LayerNorm"] = (WIDTH,)
    tables = {"word": 256, "position": CONTEXT, "token_type": 2}
    weights = biased | {f"embeddings.{name}_embeddings": (rows, WIDTH) for name, rows in tables.items()}
    shapes = {f"{name}.weight": shape for name, shape in weights.items()}
    save_model(folder, config, shapes | {f"{name}.bias": biased[name][:1] for name in biased}, byte_tokenizer([]))
    return folder


@EMBEDDINGS.rule("Passage")
def passages(subject: Subject) -> None:
    """Passages get the reference's vectors, in order; and if the Engine is exact, the same bits in any company."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(subject.listing.backend, DeviceBackend):
            artifact = Artifact(save_tiny_bert(Path(folder)))
            driver, reference = subject.open(artifact=artifact), subject.open("reference", artifact)
        elif subject.info.vectors:
            driver = reference = subject.open()
        else:
            raise Inapplicable("The model neither embeds nor reranks.")
        info, rng = driver.info, np.random.default_rng(0)
        sizes = (min(size, info.context) for size in (33, 1, CONTEXT, 7, 32))
        asked = [Passage(rng.integers(info.vocabulary, size=size).tolist()) for size in sizes]
        driver.engine.embed(1, asked)
        driver.tick(cancels=[1])
        ended = driver.errands("embed", {2: asked[:2], 3: asked[2:]})
        together = np.concatenate([ended[2], ended[3]])
        alone = np.concatenate([reference.errands("embed", {n: [each]})[n] for n, each in enumerate(asked, 4)])
    expect_equal(together.shape, (len(asked), info.vectors and info.vectors.dimensions), "the vectors' shape")
    expect((error := abs(together - alone).max() / abs(alone).max()) < NEAR, f"a vector is off by {error:.0%}")
    for number, each in enumerate(asked if driver.can("exact") else ()):
        found = driver.errands("embed", {9 + number: [each]})[9 + number][0]
        expect(np.array_equal(found, together[number]), f"passage {number} has other bits alone")
    for what, tokens in (("too many tokens", [0] * (info.context + 1)), ("an unknown token", [info.vocabulary])):
        try:
            driver.engine.embed(20, [Passage(tokens)])
        except HostError:
            continue
        raise Breach(f"a passage with {what} was accepted")
