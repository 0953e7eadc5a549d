"""`/v1/decisions`, against transformers with prompts that are built here."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from runtime_host.spec import PAGE_TOKENS
from support.chat_models import chat_model
from support.decisions import ASKED, PATH, assert_logits_match, decided, prompts, question
from support.documents import GONE, changed
from support.receipts import changed_fields, digest, fetch, replayed, sealed
from support.servers import command, serving
from support.text_models import TEMPLATE, save_text_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Qwen3.5, whose recurrent state can be shared only where it was kept."""
    folder = chat_model(tmp_path_factory.mktemp("model"), "qwen3_5_text", dtype="float32")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--alias", "m", "--backend", "cpu_amx", "--draft", "off", "--max-lanes", 2) as running:
        yield running


def assert_prefix_ran_once(result, tokenizer):
    rows, usage = list(prompts(tokenizer)), result["usage"]
    shared = next(at for at, column in enumerate(zip(*rows, strict=False)) if len(set(column)) > 1)
    least = (len(rows) - 1) * (shared // PAGE_TOKENS * PAGE_TOKENS)
    assert 0 < least <= usage["prompt_tokens_details"]["cached_tokens"] <= (len(rows) - 1) * shared
    assert usage["completion_tokens"] == 0


def test_a_recurrent_model_matches_transformers_and_computes_the_prefix_once(server, folder):
    result, tokenizer = decided(server, cache_salt="cold"), AutoTokenizer.from_pretrained(folder)
    assert_logits_match(result, AutoModelForCausalLM.from_pretrained(folder), tokenizer, 1e-3)
    assert_prefix_ran_once(result, tokenizer)


def test_a_published_model_matches_transformers_and_computes_the_prefix_once():
    with serving(SMOL, "--backend", "cpu_amx", "--context", 1024, "--draft", "off") as server:
        result, tokenizer = decided(server), AutoTokenizer.from_pretrained(SMOL)
    assert_logits_match(result, AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), tokenizer, 0.15)
    assert_prefix_ran_once(result, tokenizer)


def test_the_arithmetic_follows_from_the_logits(server):
    result = decided(server)
    assert result == sealed(result) and (result["temperature"], result["artifact"]) == (1, None)
    for asked, answer in zip(ASKED["questions"], result["distributions"], strict=True):
        values = [each["value"] for each in asked["choices"]]
        chances = torch.tensor([each["logit"] for each in answer["candidates"]], dtype=torch.float64).softmax(0)
        assert (answer["questionId"], [each["value"] for each in answer["candidates"]]) == (asked["id"], values)
        assert [each["probability"] for each in answer["candidates"]] == pytest.approx(chances.tolist(), abs=1e-12)
        assert answer["prediction"] == values[chances.argmax()]
        level = (chances * torch.tensor(values)).sum().item() if asked["id"] == "rank" else None
        assert answer["expectedLevel"] == pytest.approx(level, abs=1e-12)


def test_the_bits_are_the_same_alone_cached_and_beside_other_work(server):
    alone = decided(server, cache_salt="alone")["distributions"]
    with ThreadPoolExecutor() as pool:
        talk = pool.submit(server.call, "/v1/completions", {"prompt": "the", "max_tokens": 200, "ignore_eos": True})
        results = pool.map(lambda salt: decided(server, cache_salt=salt)["distributions"], ["alone", "a", "b"])
        assert list(results) == [alone] * 3 and talk.result()[0] == 200


def test_openponds_envelope_is_read_too(server):
    plain = decided(server)
    envelope = {"schemaVersion": "openpond.decisionModelScoreRequest.v1", "teamId": "t", "requestId": "r"}
    result = decided(server, envelope, input=ASKED, versionHash=plain["modelHash"])
    assert (result["distributions"], result["requestHash"]) == (plain["distributions"], plain["requestHash"])
    assert server.call(PATH, envelope | {"input": ASKED, "versionHash": "0" * 64})[0] == 409


def test_a_decision_has_a_receipt_that_replays(server, tmp_path):
    result = decided(server)
    receipt = fetch(server, result["id"])
    assert (receipt["outputHash"], receipt["promptHash"]) == (
        digest(result["distributions"]),
        result["preparedRowsHash"],
    )
    done = replayed(tmp_path, receipt, ASKED, "--json")
    assert (done.returncode, changed_fields(done)) == (0, [])


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"state": GONE}, "state"),
        ({"state": "text"}, "state"),
        ({"state.paid": float("inf")}, "state"),
        ({"state.ticket": "x" * 66_000}, "state"),
        ({"state.ticket": "x" * 2000}, "limits.maximumPromptTokens"),
        ({"limits": {"maximumPromptTokens": 100}}, "limits.maximumPromptTokens"),
        ({"limits": {"maximumPromptTokens": 2049}}, "limits.maximumPromptTokens"),
        ({"limits": {"maximumForwardTokenWork": 1500}}, "limits.maximumForwardTokenWork"),
        ({"temperature": 0.5}, "temperature"),
        ({"input": ASKED}, "state"),
        ({"questions": []}, "questions"),
        ({"questions": [question(f"q{n}", "boolean", False, True) for n in range(9)]}, "questions"),
        ({"questions.1.id": "team"}, "questions"),
        ({"questions.1.id": "prototype"}, "questions[1]"),
        ({"questions.1.id": "a\n"}, "questions[1].id"),
        ({"questions.0.description": ""}, "questions[0].description"),
        ({"questions.0": question("a", "choice", "x")}, "questions[0].choices"),
        ({"questions.0": question("a", "integer_levels", *range(27))}, "questions[0].choices"),
        ({"questions.0": question("a", "choice", "x", "x")}, "questions[0]"),
        ({"questions.0": question("a", "choice", "x", ["y"])}, "questions[0]"),
        ({"questions.0": question("a", "choice", "x", "y" * 257)}, "questions[0]"),
        ({"questions.0": question("a", "boolean", True, False)}, "questions[0]"),
        ({"questions.0": question("a", "boolean", 0, 1)}, "questions[0]"),
        ({"questions.0": question("a", "integer_levels", 1, 1)}, "questions[0]"),
        ({"questions.0": question("a", "integer_levels", False, True)}, "questions[0]"),
        ({"questions.0": question("a", "integer_levels", 0, 10**6 + 1)}, "questions[0]"),
    ],
)
def test_what_is_outside_the_contract_is_refused(server, changes, param):
    status, answer = server.call(PATH, changed(ASKED, changes))
    assert (status, answer["error"]["param"]) == (400, param), answer


def test_the_limits_on_size_and_time_refuse(server):
    assert server.call(PATH, ASKED | {"teamId": "x" * 2**17})[0] == 413
    status, answer = server.call(PATH, ASKED | {"limits": {"maximumDurationSeconds": 1e-6}, "cache_salt": "late"})
    assert (status, answer["error"]["code"]) == (408, "decision_timeout")


def test_models_that_cannot_score_say_why(tmp_path):
    plain, lock = save_text_model(tmp_path / "plain"), tmp_path / "lock.json"
    merging = save_text_model(tmp_path / "merging", template=TEMPLATE + "=", added=["=B"])
    with serving(plain, merging, "--context", 2048) as server:
        causes = [server.call(PATH, ASKED | {"model": str(each)})[1]["error"] for each in (plain, merging)]
    assert causes[0]["code"] == "unsupported_parameter" and "B is not one token" in causes[1]["message"]
    assert command("lock", "create", plain, "-o", lock).returncode == 0
    with serving(plain, "--lock", lock) as server:
        assert server.call(PATH, ASKED)[1]["error"]["code"] == "inference_parameter_conflict"
