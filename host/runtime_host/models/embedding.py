"""Models that make a vector of a text, or a score of a pair: encoders, and decoders that come with a modules.json."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from runtime_host.spec import Format, Graph, Input, LoadError, Op, StateSpace, Vectors

from . import ARCHITECTURES, Identity, bert, read_folder
from .checkpoint import read_json
from .mpnet import MPNet
from .recipe import MODULES, Pooling, Recipe, activated, read_recipe

POOLED = "pooled"
"""The head's Input."""


@dataclass(frozen=True)
class Embedding:
    body: Graph
    """Its one output has the picked rows of the last hidden state."""
    pooling: Pooling
    head: Graph
    """From a row of pooled vectors, side by side, to the result."""
    spaces: tuple[StateSpace, ...]
    causal: bool
    scores: bool
    """Whether it is a cross-encoder, whose result is one number."""
    vectors: Vectors
    vocabulary: int
    context: int
    precision: Format


class _Task(BaseModel):
    architectures: list[str] | None = None
    id2label: dict[str, object] | None = None
    num_labels: int = 2
    sentence_transformers: dict[str, object] = {}
    sbert_ce_default_activation_function: str | None = None

    @property
    def labels(self) -> int:
        return len(self.id2label) if self.id2label else self.num_labels


class _Causal(BaseModel):
    is_causal: Literal[True] = True


def embeds(path: Path) -> bool:
    return path.is_dir() and (
        (path / MODULES).exists() or read_json(path / "config.json", Identity).model_type in bert.FAMILIES
    )


def load_embedding(folder: Path, context: int | None = None) -> Embedding:
    """Describe the model, or raise LoadError. A `context` may pass the limit in its files, but not its positions."""
    recipe, checkpoint = read_recipe(folder), read_folder(folder, [*bert.FAMILIES, *ARCHITECTURES])
    kind, task = checkpoint.config(Identity).model_type, checkpoint.config(_Task)
    causal, scores = kind not in bert.FAMILIES, False
    if causal:
        checkpoint.config(_Causal)
        checkpoint = checkpoint.renamed(_decoder_name, tie_word_embeddings=True)
        decoder = ARCHITECTURES[kind](checkpoint, context)
        hidden = next(op for op in decoder.decoder.ops if decoder.hidden[-1] in op.sources)
        spaces, vocabulary, context = decoder.spaces, decoder.vocabulary, recipe.context(context, decoder.context)
    else:
        checkpoint = checkpoint.renamed(bert.plain_name)
        context = recipe.context(context, checkpoint.config(bert.Config).reach)
        encoder = (MPNet if kind == "mpnet" else bert.Bert)(checkpoint, context)
        classifies = any(name.endswith("ForSequenceClassification") for name in task.architectures or ())
        classifies |= not task.architectures and task.labels == 1 and encoder.has_classifier
        hidden = encoder.hidden(scores := classifies and not recipe.pooling)
        spaces, vocabulary = (encoder.scratch,), encoder.config.vocab_size
    if not (scores or recipe.pooling) and (folder / MODULES).exists():
        raise LoadError(f"{MODULES} has no Pooling")
    pooling = recipe.pooling or Pooling(pooling_mode=["cls" if scores else "mean"])
    pooled = Input(POOLED, hidden.width * len(pooling.pooling_mode))
    result = _score(encoder, pooled, task, recipe) if scores else recipe.finish(pooled)
    checkpoint.require_all_used()
    body, head, vectors = Graph({"hidden": hidden}), Graph({"result": result}), recipe.vectors(result.width)
    return Embedding(body, pooling, head, spaces, causal, scores, vectors, vocabulary, context, checkpoint.format)


def _score(encoder: bert.Bert, first: Op, task: _Task, recipe: Recipe) -> Op:
    if task.labels != 1:
        raise LoadError(f"a classifier with {task.labels} labels is no reranker, which has one")
    named = task.sentence_transformers.get("activation_fn") or task.sbert_ce_default_activation_function
    return activated(encoder.logit(first), str(recipe.wording.activation_fn or named or "torch.nn.Sigmoid"))


def _decoder_name(name: str) -> str:
    """Such a decoder is mostly saved without its head, and so without a prefix."""
    return f"model.{name}" if name.startswith(("embed_tokens", "layers.", "norm.")) else name
