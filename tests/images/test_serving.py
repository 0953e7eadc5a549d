"""Images through every interface, on a tiny SmolVLM and on the published one."""

import json
import socket
from contextlib import closing
from functools import partial

import anthropic
import openai
import psutil
import pytest

import runtime_host
from runtime_host.chat.images import MOST_IMAGE_BYTES, MOST_IMAGES
from runtime_host.serving import Unavailable
from support.agents import CHAT, MESSAGES, RESPONSES
from support.receipts import answered, changed_fields, replayed
from support.servers import SHARED_DATA, command, serving
from support.terminals import terminal
from support.text_models import user
from support.vision import TEMPLATE, asking, data_url, encoded, oracle_inputs, parts, picture, saved, vision_model

SMOL = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY = {"model": "m", "temperature": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--alias", "m", "--backend", "cpu_amx", "--draft", "off") as running:
        yield running


@pytest.fixture(scope="module")
def claude(server):
    with anthropic.Anthropic(base_url=f"http://127.0.0.1:{server.port}", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def local(folder):
    with runtime_host.load(folder, backend="cpu_amx", draft="off", max_lanes=1) as model:
        yield model


def chat(server, messages, salt="", **options):
    options = GREEDY | {"max_tokens": 12, "logprobs": True} | options
    return server.client.chat.completions.create(messages=messages, extra_body={"cache_salt": salt}, **options)


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def item(image):
    return {"type": "input_image", "image_url": data_url(image), "detail": "auto"}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def answers(server, claude, chats, items, turns):
    """The text and the prompt's length, by each protocol."""
    first = chat(server, chats)
    second = server.client.responses.create(input=items, max_output_tokens=12, **GREEDY)
    third = claude.messages.create(messages=turns, max_tokens=12, model="m", extra_body=GREEDY)
    counted = claude.messages.count_tokens(model="m", messages=turns).input_tokens
    assert counted == third.usage.input_tokens + third.usage.cache_read_input_tokens
    found = first.choices[0].message.content, first.usage.prompt_tokens
    assert found == (second.output_text, second.usage.input_tokens) == (third.content[0].text, counted)
    return found


def test_every_interface_gives_one_reply(server, claude, local, folder, tmp_path):
    one, other = picture(1), picture(2, (30, 70))
    items, turns = [item(one), item(other), text("Both?", "input_text")], [block(one), block(other), text("Both?")]
    reply, length = answers(server, claude, asking(one, other, "Both?"), user(items), user(turns))
    wanted = oracle_inputs(folder, [one, other, "Both?"])["input_ids"][0].tolist()
    assert length == len(wanted)
    assert server.call("/tokenize", {"model": "m", "messages": asking(one, other, "Both?")})[1]["tokens"] == wanted

    files = tmp_path / "one.png", tmp_path / "the other.bmp"
    one.save(files[0]), other.save(files[1])
    for given in files, (one, saved(other)):
        content = [*({"type": "image", "image": each} for each in given), text("Both?")]
        assert local.chat(user(content), temperature=0, max_tokens=12).text == reply
    flags = "--image", files[0], "--image", files[1], "--temperature", 0, "--max-tokens", 12, "--backend", "cpu_amx"
    assert command("run", folder, "Both?", *flags).stdout.splitlines() == f"{reply}\n".splitlines()


def test_a_chat_shows_an_image_once_and_saves_it(folder, tmp_path):
    picture().save(file := tmp_path / "a photo.png")
    with terminal("run", folder, "--backend", "cpu_amx", "--draft", "off", "--max-tokens", 1, "--no-history") as typed:
        for line, shown in (f"/image {file}", "next"), ("One", "cut"), ("Two", "cut"), (f"/save {file}.json", "Wrote"):
            typed.expect("\x1b[?2004h")
            typed.type(f"{line}\r")
            typed.expect(shown)
    first, _, second, _ = json.loads((tmp_path / "a photo.png.json").read_text())["messages"]
    assert first["content"] == [{"type": "image_url", "image_url": {"url": data_url(picture())}}, text("One")]
    assert second["content"] == "Two"


def test_a_tools_result_may_hold_an_image(server, claude):
    def answer(image):
        call = {"name": "look", "arguments": "{}"}
        chats = [
            {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
            {"role": "tool", "tool_call_id": "c", "content": parts("Here", image)},
        ]
        items = [
            {"type": "function_call", "call_id": "c", **call},
            {"type": "function_call_output", "call_id": "c", "output": [text("Here", "input_text"), item(image)]},
        ]
        turns = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            *user([{"type": "tool_result", "tool_use_id": "c", "content": [text("Here"), block(image)]}]),
        ]
        return answers(server, claude, *([*user("Go"), *each] for each in (chats, items, turns)))

    assert answer(picture(1))[0] != answer(picture(2))[0]


def test_the_pixels_are_part_of_the_prefix_key(server):
    one, other = picture(3), picture(3)
    other.putpixel((0, 0), (255, 0, 255))
    first, unlike, again = (chat(server, asking(each, "What?"), "key") for each in (one, other, saved(one, "BMP")))
    assert unlike.usage.prompt_tokens_details.cached_tokens < 16
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1
    assert first.choices == again.choices != unlike.choices == chat(server, asking(other, "What?"), "cold").choices


def test_low_detail_is_one_tile(server, folder):
    wanted = oracle_inputs(folder, [picture()], do_image_splitting=False)["input_ids"]
    assert chat(server, asking(picture(), detail="low")).usage.prompt_tokens == wanted.shape[1]


def test_text_that_spells_the_image_token_stays_text(server):
    def length(words):
        return chat(
            server, [{"role": "system", "content": words}, *asking(words, picture(), words)]
        ).usage.prompt_tokens

    assert length("<image>") == length("[image]")


def test_a_reply_goes_on_with_the_same_bits_after_its_worker_dies(server):
    ask = partial(chat, server, asking(picture(4)), n=8, max_tokens=300, seed=1, temperature=1, logit_bias={256: -100})
    wanted, found = ask("whole"), [[] for _ in range(8)]
    [worker] = psutil.Process(server.process.pid).children()
    for chunk in ask("broken", stream=True):
        if worker and any(found):
            worker = worker.kill()
        for choice in chunk.choices:
            found[choice.index] += choice.logprobs.content if choice.logprobs else []
    assert found == [choice.logprobs.content for choice in wanted.choices] and "has died" in server.log


def test_a_receipt_replays_with_its_image_and_no_other(server, tmp_path):
    body = {"model": "m", "messages": asking(picture(5), "What?"), "temperature": 1, "max_tokens": 9, "logprobs": True}
    receipt = answered(server, CHAT, body)
    assert changed_fields(replayed(tmp_path, receipt, body, "--json")) == []
    other = answered(server, CHAT, body | {"messages": asking(picture(6), "What?")})
    assert other["promptHash"] != receipt["promptHash"]


def test_no_url_is_fetched_and_no_path_opened(server, tmp_path):
    picture().save(file := tmp_path / "private.png")
    with closing(socket.create_server(("127.0.0.1", 0))) as listener:
        for url in f"http://127.0.0.1:{listener.getsockname()[1]}/a.png", file.as_uri(), str(file):
            for path, field, part in (
                (CHAT, "messages", {"type": "image_url", "image_url": {"url": url}}),
                (CHAT, "messages", {"type": "image", "image": url}),
                (RESPONSES, "input", {"type": "input_image", "image_url": url}),
                (MESSAGES, "messages", {"type": "image", "source": {"type": "url", "url": url}}),
            ):
                status, reply = server.call(path, {"model": "m", field: user([part]), "max_tokens": 1})
                assert status == 400 and "fetches no URL" in reply["error"]["message"]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_images_and_too_many_are_refused(server):
    for messages, cause in (
        (asking(picture(), b"not one"), "Image 2 cannot be read: it is none of"),
        (user([{"type": "image_url", "image_url": "data:;base64,A"}]), "not valid base64"),
        (asking(picture(), detail="huge"), "detail should be one of"),
        (asking(*[picture()] * (MOST_IMAGES + 1)), "at most 100 images"),
        (asking(*[picture()] * 9, b"never read"), "context holds 512"),
        ([{"role": "system", "content": parts(picture())}], "only a user's message or a tool's result"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(server, messages)


def test_a_large_file_passes_the_limit_on_text_but_not_its_own(server):
    def sent(size):
        content = json.dumps({"model": "m", "messages": asking(saved(picture(), "BMP").ljust(size)), "max_tokens": 1})
        return server.call(CHAT, content.encode())

    assert sent(MOST_IMAGE_BYTES)[0] == 200
    assert "at most 32 MiB" in sent(MOST_IMAGE_BYTES + 9)[1]["error"]["message"]


def test_waiting_tiles_are_bounded(local, monkeypatch):
    monkeypatch.setattr("runtime_host.chat.gallery.QUEUED_BYTES", 1)
    with closing(local.stream_chat(asking(picture(7)), n=128, ignore_eos=True)) as running:
        next(running)
        with pytest.raises(Unavailable, match="Too many images"):
            local.chat(asking(picture(8)))
    assert local.chat(asking(picture(8)), max_tokens=1).usage.completion_tokens == 1


def test_run_names_a_bad_file_before_it_loads_the_model(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    for name, cause in ("config.json", "none of JPEG"), ("absent.png", "No such file"):
        done = command("run", tmp_path, "Hi", "--image", tmp_path / name)
        assert done.returncode == 1 and name in done.stderr and cause in done.stderr


@pytest.mark.skipif(not (SHARED_DATA / "images").is_dir(), reason="the photographs are not beside the repository")
def test_the_published_model_names_the_cat_and_the_rocket():
    with runtime_host.load(SMOL, backend="cpu_amx", draft="off", context=512) as model:
        for name, subject in ("chelsea.png", "cat"), ("rocket.jpg", "rocket"):
            content = (SHARED_DATA / "images" / name).read_bytes()
            reply = model.chat(asking(content, "What is in this image?", detail="low"), temperature=0, max_tokens=16)
            assert subject in reply.text.split() or f"{subject}." in reply.text.split()


def test_a_turn_is_continued_straight_after_an_image(tmp_path, folder):
    (template := tmp_path / "short.jinja").write_text(TEMPLATE.replace("{{ message.role }}:", ""))
    messages = [*asking(picture()), {"role": "assistant", "content": "A"}]
    with serving(folder, "--alias", "m", "--backend", "cpu_amx", "--threads", 1, "--chat-template", template) as server:
        assert chat(server, messages, max_tokens=2).usage.completion_tokens
