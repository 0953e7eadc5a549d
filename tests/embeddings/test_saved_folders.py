"""Folders as old and new versions of sentence-transformers and transformers save them."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from runtime_host.chat.vocabulary import Vocabulary, load_tokenizer
from runtime_host.executor import open_engine
from runtime_host.kit.subject import Driver
from runtime_host.models.embedding import load_embedding
from runtime_host.spec import Artifact, LoadError, Options, Passage
from runtime_host.verify.reference import ReferenceDevice
from support.embedders import save_embedder, write

TEXTS = ["green tea", "the rocket left at dawn"]
PAIRS = [("what is tea?", text) for text in TEXTS]


def results(folder, inputs):
    encodings = Vocabulary(load_tokenizer(folder).backend_tokenizer).tokenizer.encode_batch(inputs)
    engine = open_engine(ReferenceDevice(), Artifact(folder), Options())
    return Driver(engine).errands("embed", {1: [Passage(each.ids, sum(each.type_ids)) for each in encodings]})[1]


def test_folders_that_the_library_saves_today(tmp_path):
    embedder = SentenceTransformer(str(save_embedder(tmp_path / "a", "bert", "mean", "Normalize")), device="cpu")
    embedder.max_seq_length = 100
    embedder.save(str(folder := tmp_path / "embedder"))
    np.testing.assert_allclose(results(folder, TEXTS), embedder.encode(TEXTS), atol=1e-4)
    assert load_embedding(folder).context == 100
    source = save_embedder(tmp_path / "b", "bert", "score")
    reranker = CrossEncoder(str(source), device="cpu", activation_fn=torch.nn.Identity(), max_length=120)
    reranker.save(str(folder := tmp_path / "reranker"))
    np.testing.assert_allclose(results(folder, PAIRS)[:, 0], reranker.predict(PAIRS), atol=1e-4)
    assert load_embedding(folder).context == 120


@pytest.mark.parametrize(
    ("removed", "added"),
    [
        (["id2label", "label2id"], {"num_labels": 1}),
        (["architectures"], {"position_embedding_type": None}),
        ([], {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ([], {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh", "version": "4.1.0"}}),
    ],
)
def test_a_rerankers_config_of_any_age(tmp_path, removed, added):
    config = json.loads((file := save_embedder(tmp_path, "bert", "score") / "config.json").read_text())
    write(file, {name: value for name, value in config.items() if name not in removed} | added)
    wanted = CrossEncoder(str(tmp_path), device="cpu").predict(PAIRS)
    np.testing.assert_allclose(results(tmp_path, PAIRS), wanted[:, None], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("distilbert", {"max_seq_length": 50}),
        ("bert", {"max_seq_length": None, "do_lower_case": None}),
        ("bert", {"tokenizer_args": {"model_max_length": 50}}),
        ("bert", {"max_seq_length": 70, "processor_kwargs": {"model_max_length": 50}}),
    ],
)
def test_the_window_is_the_librarys_wherever_it_is_stated(tmp_path, name, content):
    write(save_embedder(tmp_path, "bert") / f"sentence_{name}_config.json", content)
    assert load_embedding(tmp_path).context == SentenceTransformer(str(tmp_path), device="cpu").max_seq_length


def test_the_first_layout_of_sentence_transformers_is_named(tmp_path):
    write(tmp_path / "config.json", {"__version__": "1.0.2"})
    write(tmp_path / "modules.json", [{"path": "0_Transformer", "type": "sentence_transformers.models.Transformer"}])
    with pytest.raises(LoadError, match="0_Transformer"):
        load_embedding(tmp_path)
