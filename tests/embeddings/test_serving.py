"""The routes, through OpenAI's client and on the wire, and the same from Python."""

import base64
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

import runtime_host
from runtime_host.chat import RequestError
from runtime_host.routing import resolve
from runtime_host.routing.resolve import _has_settings
from runtime_host.serving import Unavailable
from runtime_host.serving.worker import Limits
from support.chat_models import chat_model
from support.embedders import MINILM, RERANKER, mixed_texts, save_embedder, write
from support.openapi import needs_specification, problems
from support.servers import serving

TEXTS, LONG = mixed_texts(64, 40), "tea and rockets " * 300
QUERY = "What is tea?"
DOCUMENTS = ["The rocket left at dawn.", "Tea is a drink made from leaves.", "", "Tea is grown on hills."]


@pytest.fixture(scope="module")
def server():
    with serving(MINILM, RERANKER, "--backend", "cpu_amx", "--draft", "lookup") as server:
        yield server


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer(str(resolve(MINILM).path), device="cpu")


def vectors(server, inputs, **fields):
    reply = server.client.embeddings.create(model=MINILM, input=inputs, extra_body=fields)
    assert [each.index for each in reply.data] == [*range(len(reply.data))]
    return np.array([each.embedding for each in reply.data], np.float32)


def ranked(server, query=QUERY, documents=DOCUMENTS, **fields):
    status, reply = server.call("/v1/rerank", {"model": RERANKER, "query": query, "documents": documents, **fields})
    assert status == 200, reply
    return reply["results"]


def test_a_vector_is_the_same_alone_in_a_batch_and_among_other_requests(server, oracle):
    together = vectors(server, TEXTS)
    np.testing.assert_allclose(together[::4], oracle.encode(TEXTS[::4]), atol=1e-5)
    with ThreadPoolExecutor(8) as pool:
        assert (np.concatenate([*pool.map(lambda text: vectors(server, text), TEXTS[::3])]) == together[::3]).all()


def test_tokens_are_counted(server):
    def counted():
        with closing(server.send("/metrics")) as connection:
            text = connection.getresponse().read().decode()
        return float(re.search(rf'prompt_tokens_total{{model="{MINILM}"}} (.*)', text)[1])

    before = counted()
    vectors(server, ["tea", "green tea"])
    assert counted() == before + 7


def test_base64_is_the_floats_in_little_endian(server):
    body = {"model": MINILM, "input": "tea"}
    plain, coded = (server.call("/v1/embeddings", body | {"encoding_format": each})[1] for each in (None, "base64"))
    floats = np.frombuffer(base64.b64decode(coded["data"][0]["embedding"]), "<f4")
    assert floats.tolist() == plain["data"][0]["embedding"] and len(floats) == 384
    assert plain["usage"] == {"prompt_tokens": 3, "total_tokens": 3}


@needs_specification
def test_the_reply_matches_the_specification(server):
    assert problems("CreateEmbeddingResponse", server.call("/v1/embeddings", {"model": MINILM, "input": "a"})[1]) == []


def test_dimensions_and_token_ids(server, oracle):
    wanted = oracle.encode(TEXTS[:3], truncate_dim=48, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(server, TEXTS[:3], dimensions=48), wanted, atol=1e-5)
    ids = oracle.tokenizer(TEXTS[:3])["input_ids"]
    assert (vectors(server, ids, model_token_ids=True) == vectors(server, TEXTS[:3])).all()
    assert (vectors(server, ids[0], model_token_ids=True) == vectors(server, TEXTS[0])).all()


def test_a_long_text_is_cut_only_on_request(server, oracle):
    np.testing.assert_allclose(vectors(server, [LONG * 100, ""], truncate=True), oracle.encode([LONG, ""]), atol=1e-5)
    assert (vectors(server, LONG, truncate_prompt_tokens=4) == vectors(server, "tea and")).all()


def test_a_long_text_is_the_mean_of_its_windows_by_length(server, oracle):
    words = ["tea"] * 254 + ["salt"] * 254 + ["rocket"] * 100
    windows = oracle.encode([" ".join(words[at : at + 254]) for at in (0, 254, 508)])
    wanted = np.average(windows, 0, [254, 254, 100])
    short, long, last = vectors(server, ["tea", text := " ".join(words), "salt"])
    np.testing.assert_allclose(long, wanted / np.linalg.norm(wanted), atol=1e-5)
    assert (vectors(server, ["tea", "salt"]) == [short, last]).all() and (vectors(server, text) == long).all()
    assert (vectors(server, oracle.tokenizer(text)["input_ids"], model_token_ids=True) == long).all()
    [shortened] = vectors(server, text, dimensions=48)
    np.testing.assert_allclose(shortened, wanted[:48] / np.linalg.norm(wanted[:48]), atol=1e-5)


def test_a_text_that_is_tokenised_in_pieces_loses_no_word(server):
    spaced = (" " * 997).join(words := ["unbelievably", "tea", "rockets"] * 150)
    assert (vectors(server, spaced) == vectors(server, " ".join(words))).all()


@pytest.mark.parametrize("ids", [[9906, 1917], [[64]], [[101, 7592, 102]], [[15339], [100_255]]])
def test_token_ids_get_no_vector_unless_they_are_declared_to_be_the_models(server, ids):
    status, reply = server.call("/v1/embeddings", {"model": MINILM, "input": ids})
    message = reply["error"]["message"]
    assert status == 400 and "check_embedding_ctx_length=False" in message and "model_token_ids" in message


def test_other_servers_spellings_of_embedding_fields(server):
    start, end = "tea " * 254, "salt " * 254
    for fields, same in (
        ({"truncate": "END"}, start),
        ({"truncation": True}, start),
        ({"truncate": "START"}, end),
        ({"truncate": True, "truncation_direction": "Left"}, end),
        ({"truncate_prompt_tokens": -1, "truncation_side": "left"}, end),
        ({"max_tokens": 3}, "tea"),
    ):
        assert (vectors(server, start + end, **fields) == vectors(server, same)).all(), fields
    usual = {"embd_normalize": 2, "normalized": True, "task": "retrieval.query", "input_type": "search_query"}
    assert (vectors(server, "tea", output_dimension=8, **usual) == vectors(server, "tea", dimensions=8)).all()


def test_a_long_document_scores_as_its_best_window(server):
    oracle, filler = CrossEncoder(str(resolve(RERANKER).path), device="cpu"), "the rocket left at dawn . " * 90
    words = (answered := filler + DOCUMENTS[1]).split()  # The query leaves 505 tokens, and windows overlap by 63.
    wanted = oracle.predict([(QUERY, " ".join(window)) for window in (words[:505], words[442:])])
    best, other = ranked(server, documents=[filler, answered])
    assert best["index"] == 1 and best["relevance_score"] == pytest.approx(wanted.max(), abs=1e-3)
    assert other["relevance_score"] < best["relevance_score"] and wanted.argmax() == 1
    [first] = ranked(server, documents=[answered], max_chunks_per_doc=1)
    assert first["relevance_score"] == pytest.approx(wanted[0], abs=1e-3)


def test_every_window_of_a_long_query_counts(server):
    oracle, start = CrossEncoder(str(resolve(RERANKER).path), device="cpu"), "the rocket left at dawn . " * 86
    words, [found] = (start + QUERY).split(), ranked(server, start + QUERY, DOCUMENTS[1:2])
    scores = oracle.predict([(" ".join(window), DOCUMENTS[1]) for window in (words[:501], words[501:])])
    assert found["relevance_score"] == pytest.approx(np.average(scores, weights=[501, 19]), abs=1e-3)
    assert ranked(server, f"{QUERY} {start}", max_tokens_per_query=4, max_tokens_per_doc=0) == ranked(server)


def test_rerank_at_the_paths_and_in_the_shapes_of_other_servers(server):
    body, wanted = {"model": RERANKER, "query": QUERY}, ranked(server, top_n=2)
    for path in "/rerank", "/v2/rerank", "/reranking", "/v1/reranking":
        assert server.call(path, body | {"documents": DOCUMENTS, "top_k": 2})[1]["results"] == wanted
    tei = {"texts": DOCUMENTS, "raw_scores": False, "truncation_direction": "Right", "return_text": True, "top_n": 1}
    assert server.call("/rerank", body | tei)[1] == [
        {"index": 1, "score": wanted[0]["relevance_score"], "text": DOCUMENTS[1]}
    ]


def test_every_window_has_the_prompt_and_a_model_may_leave_normalising_to_the_request(tmp_path):
    save_embedder(tmp_path, "bert", "mean", include_prompt=False)
    write(tmp_path / "config_sentence_transformers.json", {"prompts": {"query": "Ask: "}})
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 27})
    text = "A token is a byte, so twenty fit in each window."
    windows = SentenceTransformer(str(tmp_path), device="cpu").encode_query([text[:20], text[20:40], text[40:]])
    wanted = np.average(windows, 0, [20, 20, 8])
    with runtime_host.load(tmp_path, backend="reference") as model:
        np.testing.assert_allclose(model.embed(text, input_type="query"), wanted, atol=1e-4)
        unit = model.embed(text, input_type="query", normalize=True)
        np.testing.assert_allclose(unit, wanted / np.linalg.norm(wanted), atol=1e-4)
        assert (model.embed([[256, 97, 257]]) == model.embed([[256, 97, 257]], model_token_ids=True)).all()


def test_reranking(server):
    oracle = CrossEncoder(str(resolve(RERANKER).path), device="cpu")
    results, wanted = ranked(server), oracle.rank(QUERY, DOCUMENTS)
    assert [each["index"] for each in results] == [each["corpus_id"] for each in wanted]
    assert [each["relevance_score"] for each in results] == pytest.approx([each["score"] for each in wanted], abs=1e-3)
    best = ranked(server, documents=[{"text": text} for text in DOCUMENTS], top_n=1, return_documents=True)
    assert best == [results[0] | {"document": {"text": DOCUMENTS[1]}}] and ranked(server, documents=[]) == []
    for pair in (QUERY, LONG), (LONG, "salt " * 700):
        [cut] = ranked(server, pair[0], pair[1:], truncate=True)
        assert cut["relevance_score"] == pytest.approx(oracle.predict(pair), abs=1e-3)
    assert ranked(server, documents=[LONG], max_tokens_per_doc=2) == ranked(server, documents=["tea and"])


@pytest.mark.parametrize(
    ("route", "fields", "param", "message"),
    [
        ("embeddings", {"input": ["a", "tea " * 255], "truncate": False}, "input[1]", "257 tokens.* reads 256.*trunc"),
        ("embeddings", {"input": "tea " * 10**6, "truncate": False}, "input[0]", "over 512 tokens"),
        ("embeddings", {"input": []}, "input", "1 to 16384 inputs"),
        ("embeddings", {"input": ["a"] * 16385}, "input", "1 to 16384 inputs"),
        ("embeddings", {"input": ["a", [1]]}, "input", "a string, a list of token ids"),
        ("embeddings", {"input": [[1], []], "model_token_ids": True}, "input[1]", "no tokens"),
        ("embeddings", {"input": [30522], "model_token_ids": True}, "input[0]", "from 0 to 30521"),
        ("embeddings", {"dimensions": 385}, "dimensions", "384"),
        ("embeddings", {"encoding_format": "hex"}, "encoding_format", "base64"),
        ("embeddings", {"prompt_name": "query"}, "prompt_name", "has: none"),
        ("embeddings", {"truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "no room"),
        ("embeddings", {"output_dtype": "int8"}, "output_dtype", "can only be"),
        ("embeddings", {"model": RERANKER}, "model", "only for /v1/rerank"),
        ("rerank", {}, "model", "only for /v1/embeddings"),
        ("rerank", {"model": RERANKER, "documents": ["a", LONG], "truncate": False}, "documents[1]", "With the query"),
        ("rerank", {"model": RERANKER, "documents": [3]}, "documents[0]", "string"),
        ("embeddings", {"truncate": "NONE", "input": LONG}, "input[0]", "the model reads 256"),
        ("embeddings", {"truncate": False, "max_tokens": 9, "input": LONG}, "input[0]", "the model reads 9"),
        ("embeddings", {"truncate": "middle"}, "truncate", "can only be true or false or"),
        ("embeddings", {"truncate": True, "truncation": False}, "truncation", "contradicts truncate"),
        ("embeddings", {"embd_normalize": 1}, "embd_normalize", "can only be 2 or -1"),
        ("embeddings", {"embd_normalize": -1}, "embd_normalize", "always normalises"),
        ("embeddings", {"use_activation": False}, "use_activation", "always normalises"),
        ("embeddings", {"output_dimension": 999}, "output_dimension", "384"),
        ("embeddings", {"task": "separation"}, "task", "retrieval.query"),
        ("embeddings", {"input_type": ["query"]}, "input_type", "search_query"),
        ("embeddings", {"embedding_type": "binary"}, "embedding_type", "base64"),
        ("embeddings", {"embedding_types": ["int8"]}, "embedding_types", "can only be"),
        ("embeddings", {"endianness": "big"}, "endianness", "little"),
        ("embeddings", {"padding": "max_length"}, "padding", "do_not_pad"),
        ("embeddings", {"return_multivector": True}, "return_multivector", "false"),
        ("embeddings", {"chat_template": "x"}, "chat_template", "does not support chat_template"),
        ("rerank", {"model": RERANKER, "raw_scores": True}, "raw_scores", "false"),
        ("rerank", {"model": RERANKER, "use_activation": False}, "use_activation", "true"),
        ("rerank", {"model": RERANKER, "documents": None, "texts": [3]}, "texts[0]", "string"),
        ("rerank", {"model": RERANKER, "query": "a " * 10**5, "documents": ["b " * 10**5]}, "documents", "in all"),
        ("completions", {"prompt": "a"}, "model", "only for /v1/embeddings"),
    ],
)
def test_refusals(server, route, fields, param, message):
    usual = {"embeddings": {"input": "tea"}, "rerank": {"query": QUERY, "documents": DOCUMENTS}}.get(route, {})
    status, reply = server.call(f"/v1/{route}", {"model": MINILM} | usual | fields)
    assert (status, reply["error"]["param"]) == (400, param) and re.search(message, reply["error"]["message"])


def test_prompts_and_the_rest_of_the_wording_from_python(tmp_path):
    save_embedder(tmp_path, "bert", "mean", "Normalize", include_prompt=False)
    prompts = {"query": "Ask: ", "document": "Tell: ", "other": "Sort this: "}
    write(tmp_path / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": "other"})
    write(tmp_path / "sentence_bert_config.json", {"max_seq_length": 64, "do_lower_case": True})
    oracle, texts = SentenceTransformer(str(tmp_path), device="cpu"), TEXTS[:6]
    with runtime_host.load(tmp_path, backend="reference") as model:
        for settings, wanted in (
            ({}, oracle.encode(texts)),
            ({"prompt_name": "query"}, oracle.encode_query(texts)),
            ({"input_type": "document"}, oracle.encode_document(texts)),
        ):
            np.testing.assert_allclose(model.embed(iter(texts), truncate=True, **settings), wanted, atol=1e-4)
        model._model.worker.limits = Limits(request_seconds=0.05)
        with pytest.raises(Unavailable, match="--request-timeout"):
            model.embed(["tea " * 10] * 2000)
        model._model.worker.limits = Limits()
        assert model.embed("tea").shape == (64,) and model.embed([]).shape == (0, 64)
        for call, message in (
            (lambda: model.embed("tea", dimension=3), "dimension"),
            (lambda: model.embed("\ud800"), "surrogate|unicode"),
            (lambda: model.rerank("tea", ["salt"]), "only for /v1/embeddings"),
        ):
            with pytest.raises(RequestError, match=message):
                call()


def test_a_cache_that_lacks_the_pooling_files_is_not_taken_as_whole(tmp_path):
    folder = shutil.copytree(resolve(MINILM).path, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert _has_settings(folder) and _has_settings(resolve(RERANKER).path)
    shutil.rmtree(folder / "1_Pooling")
    assert not _has_settings(folder)
    (folder / "modules.json").unlink()
    assert not _has_settings(folder)


def test_beside_a_chat_model_the_sizes_are_for_that_alone(tmp_path):
    chat = chat_model(tmp_path, "llama")
    with serving(chat, MINILM, "--backend", "cpu_amx", "--context", 1024, "--kv-tokens", 2048) as server:
        contexts = {model.id: model.max_model_len for model in server.client.models.list() if model.loaded}
    assert contexts == {str(chat): 1024, MINILM: 256}
