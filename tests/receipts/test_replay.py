"""`receipt replay`, on the receipts of real servers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from runtime_host.chat import Occasion, Request
from runtime_host.chat.template import Template
from runtime_host.chat.vocabulary import load_tokenizer
from support.agents import CHAT, MESSAGES, RESPONSES
from support.receipts import answered, changed_fields, replayed, sample, sealed
from support.scripted import script
from support.servers import command, serving
from support.text_models import TEMPLATE, save_text_model, spell, user

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOCK = "{{ strftime_now('%d %B %Y, %H:%M:%S.%f') }}\n"
"""It is never the same twice."""
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"), template=CLOCK + TEMPLATE, reply=[50, 51, 52])


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--alias", "m", key="open-sesame") as running:
        yield running


@pytest.fixture(scope="module")
def exchange(server):
    body = {"model": "m", "messages": user("sälta"), "temperature": 1.0, "logprobs": True}
    return answered(server, CHAT, body), body


def test_sampled_unseeded_replies_made_under_load_replay_after_a_restart(tmp_path):
    (template := tmp_path / "dated.jinja").write_text(CLOCK + CHATML)
    asked = {"model": SMOL, "temperature": 1.2, "ignore_eos": True}
    chat = asked | {"messages": user("Tell a story."), "max_tokens": 24, "n": 2, "logprobs": True, "top_logprobs": 2}
    requests = [(CHAT, chat, None)] * 6 + [
        (MESSAGES, asked | {"messages": user("Go on."), "max_tokens": 900, "stream": True}, 6)
    ]
    flags = "--backend", "cpu_amx", "--context", 1024, "--chat-template", template
    with serving(SMOL, *flags, fresh=True) as server, ThreadPoolExecutor(len(requests)) as pool:
        *whole, cut = pool.map(lambda each: answered(server, *each), requests)
    assert len({receipt["outputHash"] for receipt in whole}) == len(whole) and cut["status"] == "cancelled"
    for receipt, body in ((whole[3], chat), (cut, requests[-1][1])):
        done = replayed(tmp_path, receipt, body, "--json", "--threads", 1)
        assert (done.returncode, json.loads(done.stdout)["same_output"], changed_fields(done)) == (0, True, [])
    done = replayed(tmp_path, sealed(whole[3] | {"samplingSeed": "1"}), chat)
    assert (done.returncode, done.stderr) == (1, "Error: The output differs, though no ingredient does.\n")


def test_a_request_may_be_saved_in_any_way(exchange, tmp_path):
    receipt, body = exchange
    text = json.dumps(dict(reversed(body.items())), indent=2, ensure_ascii=False).replace("\n", "\r\n")
    done = replayed(tmp_path, receipt, text.encode("utf-16"))
    assert (done.returncode, done.stdout) == (0, f"{receipt['id']}: the output is the same (4 tokens).\n")


def test_another_request_fails_even_with_the_same_output(exchange, tmp_path):
    receipt, body = exchange
    done = replayed(tmp_path, receipt, body | {"messages": user("pepper"), "seed": 1, "top_k": 3}, "--json")
    assert done.returncode == 1 and "not the request" in done.stderr
    assert changed_fields(done) == ["requestHash", "samplingSeed", "promptHash", "settingsHash"]


def test_it_names_the_ingredients_that_differ(exchange, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    save_text_model(other, template=CLOCK + TEMPLATE, reply=[50, 53])
    (template := tmp_path / "other.jinja").write_text(TEMPLATE)
    done = replayed(tmp_path, *exchange, "--model", other, "--chat-template", template, "--quantize", "q8_0")
    changed = "the model's configuration; the chat template; --quantize; the prompt's tokens"
    assert done.returncode == 1 and done.stderr.endswith(f"Error: The output differs. What changed: {changed}.\n")
    assert '  options.quantize: null then, "q8_0" now\n' in done.stdout


def test_a_failed_reply_replays_as_far_as_it_got(server, folder, tmp_path):
    body = {"input": "x", "stream": True, "cache_salt": script(spell(folder, "the cat and é"), "fail")}
    done = replayed(tmp_path, answered(server, RESPONSES, body), body)
    assert done.returncode == 0 and "up to its failure" in done.stdout


def test_a_reply_under_a_lock_replays_under_it(folder, tmp_path):
    lock, body = tmp_path / "lock.json", {"messages": user("salt")}
    assert command("lock", "create", folder, "-o", lock, "--top-k", 7, "--date", "2020-02-03").returncode == 0
    with serving(folder, "--lock", lock) as server:
        receipt = answered(server, CHAT, body)
    assert json.loads(lock.read_bytes())["inference_id"] == f"sha256:{receipt['lockHash']}"
    moved = lock.rename(tmp_path / "moved.json")
    assert "Say where it is with --lock" in replayed(tmp_path, receipt, body).stderr
    done = replayed(tmp_path, receipt, body, "--lock", moved, "--json")
    assert (done.returncode, changed_fields(done)) == (0, [])


@pytest.mark.parametrize(
    ("receipt", "body", "cause"),
    [
        (sample() | {"status": "failed"}, {}, "contentHash: does not match the content"),
        (sample() | {"schemaVersion": "runtime-host.receipt.v2"}, {}, "is not a receipt that this host reads"),
        (sample(), b"{,", "request.json is not valid JSON"),
        (sample(), [], "should hold a request's body"),
        (sealed(sample() | {"sources": sample()["sources"] | {"model": "/no/such"}}), {}, "with --model"),
    ],
)
def test_bad_files_get_one_line(tmp_path, receipt, body, cause):
    done = replayed(tmp_path, receipt, body)
    assert done.returncode == 1 and cause in done.stderr and done.stderr.count("\n") == 1


def test_a_body_that_the_route_refuses_is_explained(exchange, tmp_path):
    done = replayed(tmp_path, exchange[0], {"prompt": "x"})
    assert done.stderr.endswith(f"Error: The request is refused at {CHAT}. The messages field is required.\n")


def test_a_template_prints_the_time_of_its_request(folder):
    time, forms = datetime(2020, 2, 3, 4, 5, 6, 7), ("%e %-d %b %%Y %%%y %H:%M 5%", "%A %f")
    template = Template(load_tokenizer(folder), f"{{{{ strftime_now({forms[0]!r}) + strftime_now(form) }}}}{TEMPLATE}")
    fields = {"messages": user("Hi"), "chat_template_kwargs": {"form": forms[1]}, "occasion": Occasion(0, time)}
    assert template.render(Request.parse(fields)).startswith(time.strftime(forms[0]) + time.strftime(forms[1]) + "<s>")
