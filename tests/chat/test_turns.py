"""A chat's next turn reuses the last one, on each architecture and through the whole path."""

import pytest

import runtime_host
from runtime_host.spec import StateError
from support.chat_models import chat_model
from support.servers import command, serving
from support.text_models import user

CHATS = [
    ("qwen3_5", None),
    ("gemma3", None),
    ("qwen3_5", "qwen3.5"),
    ("gemma4", "gemma4"),
    ("qwen3_moe", "qwen3"),
    ("smollm3", "smollm3"),
]
SYSTEM = [{"role": "system", "content": "Mind the salt and the pepper. " * 6}]


@pytest.mark.parametrize(("architecture", "template"), CHATS)
def test_turn_two_reuses_turn_one(tmp_path, architecture, template):
    settings = {"max_tokens": 20, "seed": 1, "logprobs": 1}
    with runtime_host.load(chat_model(tmp_path, architecture, template)) as model:
        first = SYSTEM + user("The cat and the hat. " * 10)
        one = model.chat(first, **settings)
        second = [*first, {"role": "assistant", "content": "ok"}, *user("And then?")]
        two = model.chat(second, **settings)
        assert one.usage.prompt_tokens - 20 <= two.usage.cached_tokens < two.usage.prompt_tokens
        assert two.choices == model.chat(second, cache_salt="cold", **settings).choices
        assert model.chat(SYSTEM + user("Another chat"), **settings).usage.cached_tokens > 64


def test_a_server_finds_its_prefixes_on_disk_after_a_restart(tmp_path):
    folder, replies = chat_model(tmp_path / "model", "qwen3_5"), []
    for fresh in False, True:
        with serving(folder, "--cache-disk", "50MB", "--backend", "cpu_amx", fresh=fresh) as server:
            messages = SYSTEM + user(f"{tmp_path} " * 5)
            replies.append(
                server.client.chat.completions.create(model=str(folder), messages=messages, max_tokens=9, seed=1)
            )
            server.process.terminate()
            server.process.wait()
    cold, warm = (reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert cold == 0 and warm > replies[0].usage.prompt_tokens - 20
    assert replies[0].choices == replies[1].choices


@pytest.mark.parametrize("size", ["10", "0GB", "lots", "-1GB", "5 parsecs"])
def test_a_bad_size_is_refused(size):
    result = command("serve", "model", "--cache-disk", size)
    assert result.returncode and "such as 500MB" in result.stderr


def test_stages_run_from_python(tmp_path):
    with runtime_host.load(chat_model(tmp_path, "llama")) as model:
        token = model.stage([5, 6, 7], 1, hidden=model.stage([5, 6, 7], end=1))
        greedy = model.complete([5, 6, 7], max_tokens=1, temperature=0, logprobs=0).choices[0]
        assert token == greedy.logprobs[0].token
        with pytest.raises(StateError, match="layers 0 to 1"):
            model.stage([5], end=9)
        for wrong in ({"start": 0.5}, {"end": "1"}, {"start": 1, "hidden": [[1], [1, 2]]}):
            with pytest.raises((TypeError, ValueError)):
                model.stage([5], **wrong)
        assert model.stage([5, 6, 7]) == token
