"""Thinking budgets and min_tokens through the server: on real kernels, under locks, and on an older Engine."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.agents import CHAT, CITY, MESSAGES, RESPONSES, TEMPLATE, WEATHER, anthropic_client, save_agent_model
from support.receipts import answered, changed_fields, replayed
from support.servers import command, serving
from support.streams import listen, whole
from support.text_models import END, save_text_model, spell, user
from support.tiny_models import save_tiny_model

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
OPENING = TEMPLATE.replace("\n{% if enable_thinking is false", "\n<think>\n{% if enable_thinking is false")
ASK = {"messages": user("hi"), "seed": 1, "max_tokens": 40, "ignore_eos": True}


def tiny(folder, added):
    save_text_model(folder, template=OPENING, added=added)
    (folder / "generation_config.json").rename(kept := folder / "kept")
    size = json.loads((folder / "config.json").read_bytes())["vocab_size"]
    save_tiny_model(folder, vocab_size=size, max_position_embeddings=4096)
    kept.replace(folder / "generation_config.json")
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Each prompt opens a thought. The second model spells its markers with several tokens."""
    root = tmp_path_factory.mktemp("thinkers")
    return {"tokens": tiny(root / "tokens", MARKERS), "text": tiny(root / "text", ())}


@pytest.fixture(scope="module")
def thinker(models):
    aliases = [f"--alias={name}={folder}" for name, folder in models.items()]
    with serving(*models.values(), *aliases, "--backend=cpu_amx", "--threads=1", "--draft=lookup") as running:
        yield running


def unending(models, model="tokens"):
    """The fields that keep a random model from closing its own thought."""
    return ASK | {"model": model, "logit_bias": {str(token): -100 for token in spell(models[model], "</think>")}}


@pytest.mark.parametrize("model", ["tokens", "text"])
@pytest.mark.parametrize(("budget", "message"), [(0, ""), (9, ""), (9, " Time is up.")])
def test_the_thought_ends_at_its_budget_and_the_answer_follows(thinker, models, model, budget, message):
    body = unending(models, model) | {"logprobs": True, "max_tokens": 60}
    capped = body | {"thinking_token_budget": budget, "reasoning_budget_message": message}
    free, [choice] = thinker.call(CHAT, body)[1]["choices"][0], thinker.call(CHAT, capped)[1]["choices"]
    entries = choice["logprobs"]["content"]
    assert entries[:budget] == free["logprobs"]["content"][:budget]
    assert bytes(byte for entry in entries[budget:] for byte in entry["bytes"]).startswith(
        f"{message}</think>\n\n".encode()
    )
    assert choice["message"].get("reasoning_content", "").endswith(message)
    assert (bool(free["message"]["content"]), bool(choice["message"]["content"])) == (False, True)


def test_every_protocol_enforces_it_and_none_invents_it(thinker, models):
    body = unending(models)
    ask = {name: body.pop(name) for name in ("model", "messages", "max_tokens")}
    with anthropic_client(thinker) as client:
        capped, free = (
            client.messages.create(**ask, thinking={"type": "enabled"} | budget, extra_body=body)
            for budget in ({"budget_tokens": 9}, {})
        )
    assert [[block.type for block in reply.content] for reply in (capped, free)] == [["thinking", "text"], ["thinking"]]
    assert capped.usage.output_tokens_details.thinking_tokens == 9 + 1
    reply = thinker.call(RESPONSES, ask | body | {"input": "hi", "thinking_token_budget": 9})[1]
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] == 9 + 1


def test_a_thought_that_the_model_opens_is_counted_from_there(thinker, models):
    body = unending(models) | {"add_generation_prompt": False, "thinking_token_budget": 4}
    [opening] = spell(models["tokens"], "<think>")
    body["logit_bias"][str(opening)] = 100
    assert thinker.call(CHAT, body)[1]["usage"]["completion_tokens_details"]["reasoning_tokens"] == 1 + 4 + 1


@pytest.mark.parametrize("model", ["tokens", "text"])
@pytest.mark.parametrize("seed", range(3))
def test_a_schema_or_a_call_follows_a_closed_thought(thinker, models, model, seed):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    body = unending(models, model) | {"thinking_token_budget": 9, "seed": seed, "max_tokens": 200}
    tools = {"tools": [{"function": WEATHER | {"parameters": schema}}], "tool_choice": "required"}
    tools["logit_bias"] = body["logit_bias"] | {str(spell(models[model], "<tool_call>")[0]): -100}
    answer, called = (
        thinker.call(CHAT, body | fields)[1]["choices"][0]["message"]
        for fields in ({"guided_json": schema}, tools | {"parallel_tool_calls": False})
    )
    assert (
        json.loads(answer["content"])
        == json.loads(called["tool_calls"][0]["function"]["arguments"])
        == {"city": "Oslo"}
    )


def test_min_tokens_holds_back_the_end(thinker):
    body = {"model": "tokens", "prompt": "hi", "logit_bias": {str(END): 100}}
    counts = [
        thinker.call("/v1/completions", body | {"min_tokens": n})[1]["usage"]["completion_tokens"] for n in (0, 7)
    ]
    assert counts == [1, 8]


def test_a_receipt_records_the_budget_and_replays(thinker, models, tmp_path):
    body = unending(models) | {"thinking_token_budget": 9, "seed": -1}
    receipt = answered(thinker, CHAT, body)
    done = replayed(tmp_path, receipt, body, "--json")
    assert (done.returncode, changed_fields(done)) == (0, [])
    changes = [{"thinking_token_budget": 8}, {"min_tokens": 1}, {"bad_words": ["a"]}, {"allowed_token_ids": [9]}]
    changes += [{"repeat_last_n": 3}, {"stop_token_ids": [9]}, {"skip_special_tokens": False}, {"n_indent": 1}, {}]
    assert len({answered(thinker, CHAT, body | fields)["settingsHash"] for fields in changes}) == len(changes)


def test_a_reply_is_the_same_after_its_worker_is_killed(models):
    body = unending(models) | {"model": None, "thinking_token_budget": 1500, "max_tokens": 1520, "logprobs": True}
    body |= {"bad_words": ["cat"], "repeat_last_n": 9, "presence_penalty": 1}
    calm, struck = [], []
    with serving(models["tokens"], "--backend=cpu_amx", "--threads=1") as server, ThreadPoolExecutor(1) as pool:
        listen(server, body, calm)
        [worker] = psutil.Process(server.process.pid).children()
        worker.suspend()
        running = pool.submit(listen, server, body, struck)
        while len(struck) < 2:
            worker.resume()
            time.sleep(0.001)
            worker.suspend()
            time.sleep(0.02)
        assert not whole(struck)[0]
        worker.kill()
        running.result()
    assert whole(calm)[0] and whole(struck) == whole(calm)


def test_an_older_engine_refuses_what_it_cannot_do(tmp_path):
    asks = [{"min_tokens": 1}, {"bad_words": ["a"]}, {"logit_bias": {"5": False}}, {"allowed_token_ids": [5]}]
    asks += [{"thinking_token_budget": 9}, {"repeat_last_n": 4, "presence_penalty": 1}]
    with serving(save_agent_model(tmp_path, reply=[50])) as server:
        for fields in asks:
            status, reply = server.call(CHAT, {"messages": user("hi")} | fields)
            assert (status, reply["error"]["param"]) == (400, next(iter(fields)))
        out_of_reach = {"messages": user("hi"), "max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 9}}
        assert server.call(MESSAGES, out_of_reach)[0] == 200


def test_a_lock_holds_the_new_fields_and_its_seed_of_minus_one_stays_fixed(models, tmp_path):
    lock, folder = tmp_path / "lock.json", models["tokens"]
    flags = "--backend=cpu_amx", "--threads=1"
    made = command("lock", "create", folder, "-o", lock, "--seed=-1", "--temperature=1", *flags)
    assert made.returncode == 0, made.stderr
    with serving(folder, "--lock", lock) as server:
        body = {"messages": user("hi"), "max_tokens": 4}
        assert {answered(server, CHAT, body | seed)["samplingSeed"] for seed in ({}, {"seed": -1})} == {str(2**64 - 1)}
        for name, value in {"repeat_penalty": 2, "min_tokens": 1, "stop_token_ids": [9], "thinking_budget": 2}.items():
            error = server.call(CHAT, body | {name: value})[1]["error"]
            assert (error["code"], error["param"]) == ("inference_parameter_conflict", name)


def test_a_lock_that_thinks_takes_a_budget_and_any_lock_takes_a_repeated_default(models, tmp_path):
    lock, folder = tmp_path / "lock.json", models["tokens"]
    made = command("lock", "create", folder, "-o", lock, "--reasoning-effort=low", "--backend=cpu_amx", "--threads=1")
    assert made.returncode == 0, made.stderr
    with serving(folder, "--lock", lock) as server:
        body = {"messages": user("hi"), "max_tokens": 8}
        status, reply = server.call(MESSAGES, body | {"thinking": {"type": "enabled", "budget_tokens": 2}})
        assert (status, reply["usage"]["output_tokens_details"]["thinking_tokens"]) == (200, 2 + 1)
        for path, ask, usual in ((CHAT, body, False), ("/v1/completions", {"prompt": "hi", "max_tokens": 1}, True)):
            assert server.call(path, ask | {"add_special_tokens": usual})[0] == 200
            assert (
                server.call(path, ask | {"add_special_tokens": not usual})[1]["error"]["param"] == "add_special_tokens"
            )
