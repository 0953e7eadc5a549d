"""Receipts, replays and decisions with an adapter or a steering profile."""

import json

import pytest
from peft import PeftModel
from transformers import AutoTokenizer

from support.adapters import save_adapter, torch_model
from support.agents import CHAT
from support.chat_models import chat_model
from support.decisions import ASKED, PATH, assert_logits_match, decided
from support.receipts import answered, changed_fields, replayed
from support.servers import command, serving
from support.text_models import TEMPLATE, user

TALK = {"model": "base", "messages": user("the cat"), "max_tokens": 12, "temperature": 1.0, "logprobs": True}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = chat_model(tmp_path_factory.mktemp("base"), "llama", dtype="float32")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def adapters(base, tmp_path_factory):
    return [save_adapter(tmp_path_factory.mktemp("lora"), base, seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def profile(base, tmp_path_factory):
    file = tmp_path_factory.mktemp("steering") / "profile.json"
    done = command("calibrate", base, "--backend", "cpu_amx", "--steer", "0:3:2", "-o", file)
    assert done.returncode == 0, done.stderr
    return file


@pytest.fixture(scope="module")
def server(base, adapters, profile):
    variants = "--alias", "base", "--lora", f"tuned={adapters[0]}", "--steering", f"default={profile}"
    with serving(base, "--backend", "cpu_amx", "--draft", "off", *variants) as running:
        yield running


def test_a_receipt_names_the_variant_that_ran(server, profile):
    plain, steered, tuned = (
        answered(server, CHAT, TALK | more) for more in ({"steering": None}, {}, {"model": "tuned"})
    )
    assert (plain["adapterHash"], plain["profileHash"], steered["adapterHash"], tuned["profileHash"]) == (None,) * 4
    assert steered["profileHash"] == json.loads(profile.read_bytes())["contentHash"] and tuned["adapterHash"]
    assert len({each["cacheNamespace"] for each in (plain, steered, tuned)}) == 3


def test_a_steered_reply_replays(server, tmp_path):
    done = replayed(tmp_path, answered(server, CHAT, TALK), TALK, "--json")
    assert (done.returncode, changed_fields(done)) == (0, [])


def test_an_adapters_reply_replays_with_that_adapter_only(server, adapters, tmp_path):
    receipt = answered(server, CHAT, body := TALK | {"model": "tuned"})
    assert replayed(tmp_path, receipt, body).returncode == 0
    done = replayed(tmp_path, receipt, body, "--lora", adapters[1])
    assert done.returncode == 1 and done.stderr.endswith(". What changed: the adapter.\n")


def test_a_decision_with_an_adapter_matches_peft(server, base, adapters):
    result = decided(server, model="tuned")
    tuned = PeftModel.from_pretrained(torch_model(base), adapters[0])
    assert_logits_match(result, tuned, AutoTokenizer.from_pretrained(base), 1e-3)
    assert result["artifact"]["contentHash"] == answered(server, PATH, ASKED | {"model": "tuned"})["adapterHash"]


def test_a_decision_is_steered_unless_it_says_not(server, base, profile):
    steered, plain = decided(server, model="base"), decided(server, model="base", steering=None)
    assert_logits_match(plain, torch_model(base), AutoTokenizer.from_pretrained(base), 1e-3)
    assert (steered["profileHash"], plain["profileHash"]) == (json.loads(profile.read_bytes())["contentHash"], None)
    assert steered["distributions"] != plain["distributions"]
