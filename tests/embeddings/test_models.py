"""The models and their Engine, against sentence-transformers."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from runtime_host.chat.vocabulary import Vocabulary, load_tokenizer
from runtime_host.executor import open_engine
from runtime_host.kit.subject import Driver
from runtime_host.models.embedding import load_embedding
from runtime_host.models.mpnet import buckets
from runtime_host.routing import resolve
from runtime_host.spec import Artifact, LoadError, Options, Passage, TickPlan
from runtime_host.verify.reference import ReferenceDevice
from runtime_host_cpu_amx.device import CpuDevice
from runtime_host_metal_mlx.device import MlxDevice
from support.embedders import ENCODERS, MINILM, mixed_texts, save_embedder, write
from support.interpreter import cuda_device
from support.tiny_models import edit_config

TEXTS = mixed_texts(6, 24)


def passages(folder, inputs):
    encodings = Vocabulary(load_tokenizer(folder).backend_tokenizer).tokenizer.encode_batch(inputs)
    return [Passage(each.ids, sum(each.type_ids)) for each in encodings]


def opened(folder, device=None, **options):
    return closing(open_engine(device or ReferenceDevice(), Artifact(folder), Options(**options)))


def embedded(folder, inputs, device=None, **options):
    with opened(folder, device, **options) as engine:
        return Driver(engine).errands("embed", {1: passages(folder, inputs)})[1]


def expect_oracle(folder, texts=TEXTS, device=None):
    wanted = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    np.testing.assert_allclose(embedded(folder, texts, device), wanted, atol=2e-4)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_with_no_other_files_is_averaged(tmp_path, family):
    expect_oracle(save_embedder(tmp_path, family, None))


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "distilbert", "mpnet"])
def test_cross_encoders(tmp_path, family):
    pairs = [(TEXTS[1][:20], text[:100]) for text in TEXTS]
    wanted = CrossEncoder(str(save_embedder(tmp_path, family, "score")), device="cpu").predict(pairs, batch_size=1)
    np.testing.assert_allclose(embedded(tmp_path, pairs)[:, 0], wanted, atol=1e-4)


@pytest.mark.parametrize("opening", [cuda_device, MlxDevice])
def test_other_devices_need_only_the_lowerings(tmp_path, opening):
    folder, texts = save_embedder(tmp_path, "mpnet", "mean", "Normalize", positions=34), ["tea", "the cat"]
    found, wanted = (embedded(folder, texts, device, quantize="q8_0") for device in (opening(), None))
    assert (found * wanted).sum(1).min() > 0.999


def test_mpnet_has_the_buckets_of_transformers():
    places = torch.arange(512)
    assert (buckets(512) == MPNetEncoder.relative_position_bucket(places - places[:, None]).numpy()).all()


@pytest.mark.parametrize(
    "recipe",
    [
        ("bert", "cls", "Normalize"),
        ("bert", ["weightedmean", "max", "lasttoken", "mean_sqrt_len_tokens", "cls"]),
        ("bert", "mean", Dense(64, 40), LayerNorm(40), Dense(40, 24, False, torch.nn.Identity()), "Normalize"),
        ("qwen3", "lasttoken", "Normalize"),
        ("qwen3_5_text", "lasttoken"),
    ],
    ids=["cls", "joined", "dense", "decoder", "recurrent"],
)
def test_the_models_own_modules_are_followed(tmp_path, recipe):
    expect_oracle(save_embedder(tmp_path, *recipe))


def test_older_pooling_files_with_a_byte_order_mark(tmp_path):
    switches = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    file = save_embedder(tmp_path, "bert") / "1_Pooling/config.json"
    write(file, {"word_embedding_dimension": 64, **switches})
    expect_oracle(tmp_path)
    plain = embedded(tmp_path, TEXTS)
    file.write_text(json.dumps(switches, indent=1), "utf-8-sig", newline="\r\n")
    assert plain.shape == (6, 128) and (embedded(tmp_path, TEXTS) == plain).all()


@pytest.mark.parametrize(("family", "pooling"), [("gemma3_text", "weightedmean"), ("qwen3_5_text", "lasttoken")])
def test_a_decoders_long_passages_take_several_steps_beside_short_ones(tmp_path, family, pooling):
    texts = ["tea " * 150, "salt", "the cat " * 70, "and pepper"]
    expect_oracle(save_embedder(tmp_path, family, pooling, positions=700), texts)


def test_a_short_errand_passes_a_long_one_and_cancelling_frees_its_pages(tmp_path):
    long, short = passages(save_embedder(tmp_path, "qwen3", "mean", positions=700), ["tea " * 150, "salt"])
    with opened(tmp_path) as engine:
        engine.embed(1, [long])
        engine.embed(2, [short])
        assert [errand for errand, _ in engine.tick(TickPlan(1, errands=[2, 1])).outcomes] == [2]
        (driver := Driver(engine)).sequence = 1
        driver.tick(cancels=[1])
        np.testing.assert_allclose(driver.errands("embed", {3: [long]})[3], embedded(tmp_path, ["tea " * 150]))


@pytest.mark.parametrize(
    ("recipe", "quantize"), [(("mpnet", "mean"), None), (("bert", "cls"), "q8_0"), (("qwen3", "lasttoken"), None)]
)
def test_the_bits_depend_on_neither_the_batch_nor_the_threads(tmp_path, recipe, quantize):
    folder, texts = save_embedder(tmp_path, *recipe, "Normalize"), mixed_texts(64, 24)
    together = embedded(folder, texts, CpuDevice(2), quantize=quantize)
    assert (together == embedded(folder, texts, CpuDevice(1), quantize=quantize, max_lanes=1)).all()
    assert (together[:6] * embedded(folder, texts[:6])).sum(1).min() > (0.99 if quantize else 0.999999)


@pytest.mark.parametrize(("quantize", "least"), [(None, 0.9999), ("q8_0", 0.999)])
def test_minilm(quantize, least):
    folder, texts = resolve(MINILM).path, [*mixed_texts(8, 150), *mixed_texts(24, 3), "= = History = ="]
    wanted = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    assert (embedded(folder, texts, CpuDevice(2), quantize=quantize) * wanted).sum(1).min() > least


def listing(*kinds):
    return [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("modules.json", listing(("", "Transformer")), "has no Pooling"),
        ("modules.json", listing(("", "Transformer"), ("../x", "Pooling")), "puts its Pooling at '../x'"),
        ("modules.json", listing(("", "Transformer"), ("1_Pooling", "Pooling"), ("", "LSTM")), "LSTM, where only"),
        ("modules.json", [{"path": "", "type": "custom.Transformer"}], "custom.Transformer"),
        ("modules.json", listing(("", "Transformer"), ("lost", "Pooling")), "cannot read .*lost"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "not among the prompts"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(tmp_path, file, content, message):
    write(save_embedder(tmp_path, "bert") / file, content)
    with pytest.raises(LoadError, match=message):
        load_embedding(tmp_path)


def test_settings_that_cannot_be_followed_are_refused(tmp_path):
    assert load_embedding(save_embedder(tmp_path, "bert", "score"), 160).context == 160
    for options, message in ({"context": 161}, "1 to 160"), ({"kv_tokens": 999}, "--kv-tokens"):
        with pytest.raises(LoadError, match=message):
            opened(tmp_path, **options)
    edit_config(tmp_path, id2label={"0": "no", "1": "yes"})
    with pytest.raises(LoadError, match="2 labels is no reranker"):
        load_embedding(tmp_path)
