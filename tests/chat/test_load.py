import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import runtime_host
from runtime_host.chat import RequestError
from runtime_host.serving import Unavailable
from runtime_host.spec import LoadError
from support.scripted import journal, script
from support.servers import environment, eventually, gone
from support.text_models import save_text_model, spell, user
from support.workers import scripted_plugin  # noqa: F401


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    with runtime_host.load(folder, context=64) as loaded:
        yield loaded


def test_it_chats_and_completes_whole_and_streamed(model, folder):
    salt = script(spell(folder, "xy🦩"))
    reply = model.chat(user("hi"), cache_salt=salt, n=2, logprobs=1)
    assert (reply.text, reply.usage.completion_tokens, len(reply.choices[1].logprobs)) == ("xy🦩", 14, 7)
    assert "".join(piece.text for piece in model.stream_chat(user("hi"), cache_salt=salt)) == "xy🦩"
    assert model.complete("a", cache_salt=salt, stop="y").text == "x"
    assert "".join(piece.text for piece in model.stream_complete([9], cache_salt=salt, max_tokens=2)) == "xy"
    assert (model.backend, model.info.context) == ("scripted", 64)


def test_it_works_inside_a_running_event_loop(model, folder):
    async def cell():
        return model.chat(user("hi"), cache_salt=script(spell(folder, "ok"))).text

    assert asyncio.run(cell()) == "ok"


def test_threads_each_get_their_own_reply(model, folder):
    def ask(text):
        return model.complete("a", cache_salt=script(spell(folder, text), pause=0.001)).text

    texts = [f"reply {number}" for number in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, texts)) == texts


def test_the_event_loop_never_blocks_on_the_workers_socket(model):
    """It would deadlock with a worker that is itself sending."""
    worker = model._model.worker
    assert worker.wait().info == model.info
    assert not os.get_blocking(worker._link._transport.get_extra_info("socket").fileno())


def test_leaving_a_stream_frees_its_lane(model, folder):
    for piece in model.stream_complete("a", cache_salt=(salt := script(spell(folder, "x"), "wait"))):
        assert piece.text == "x"
        break
    eventually(lambda: journal(folder, "retire", salt))


@pytest.mark.parametrize(
    ("prompt", "settings", "cause"),
    [("a", {"temprature": 0}, "temprature"), ("\ud800", {}, "surrogate"), ("x" * 99, {}, "100 tokens")],
)
def test_a_bad_request_raises_with_its_cause(model, prompt, settings, cause):
    with pytest.raises(RequestError, match=cause):
        model.complete(prompt, **settings)


def test_closing_ends_the_worker_and_fails_waiting_and_later_calls(tmp_path):
    folder = save_text_model(tmp_path)
    with ThreadPoolExecutor(1) as pool, runtime_host.load(folder) as model:
        waiting = pool.submit(model.complete, "a", cache_salt=script(then="wait"))
        eventually(lambda: journal(folder, "admit"))
    for call in (waiting.result, lambda: model.complete("a")):
        with pytest.raises(Unavailable, match="shut down"):
            call()
    assert gone(journal(folder, "open")[0]["pid"])
    assert journal(folder, "close")


@pytest.mark.parametrize(("fault", "cause"), [("die", "status 9"), ("raise", "MemoryError: no room for the weights")])
def test_a_failed_load_raises_with_its_cause(tmp_path, fault, cause):
    with pytest.raises(LoadError, match=cause):
        runtime_host.load(save_text_model(tmp_path, on_open=fault))


def test_it_works_in_a_script_that_has_no_main_guard_and_never_closes_it(tmp_path):
    folder = save_text_model(tmp_path / "model")
    salt = script(spell(folder, "ok"))
    lines = [
        "import sys, runtime_host",
        "sys.modules['torch'] = None",
        f"model = runtime_host.load({str(folder)!r})",
        f"print(model.complete('a', cache_salt={salt!r}).text)",
        f"print(next(left_open := model.stream_complete('a', cache_salt={script([50], 'wait')!r})).index)",
    ]
    (tmp_path / "main.py").write_text("\n".join(lines))
    with environment() as env:
        result = subprocess.run([sys.executable, tmp_path / "main.py"], env=env, capture_output=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, b"ok\n0\n")
    assert b"Traceback" not in result.stderr


def test_it_leaves_the_callers_torch_alone(model):
    assert sys.modules.get("torch", "not imported") is not None
