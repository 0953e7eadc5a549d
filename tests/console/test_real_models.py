"""The console's images, audio and verification records, which need real kernels."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from support.browser import sign_in, tab
from support.keys import admin_headers
from support.servers import command, serving
from support.sounds import SPEECH, WHISPER, encoded, needs_speech, tone
from support.vision import asking, picture, saved, vision_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision_model(tmp_path_factory.mktemp("vision") / "model")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, WHISPER, "--backend", "cpu_amx", "--draft", "off", "--named-only") as running:
        yield running


@pytest.fixture(scope="module")
def page(browser, server):
    with tab(browser, server, permissions=["clipboard-read", "clipboard-write"]) as opened:
        sign_in(opened, server, "Chat")
        yield opened


def copied(page, within):
    within.get_by_role("button", name="Copy").click()
    expect(within.get_by_role("button", name="Copied")).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def test_each_view_offers_the_models_of_its_kind(page):
    expect(page.locator("#chat-model option")).to_have_text(["model"])
    expect(page.locator("#audio-model option")).to_have_text(["whisper-tiny"])


def test_a_dropped_image_reaches_the_model(page, server, folder):
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Most tokens").fill("8")
    holding = """bytes => {
        const held = new DataTransfer();
        held.items.add(new File([new Uint8Array(bytes)], "a.png", {type: "image/png"}));
        return held;
    }"""
    page.dispatch_event("#draft", "drop", {"dataTransfer": page.evaluate_handle(holding, list(saved(picture())))})
    expect(page.get_by_role("img", name="Image 1")).to_be_visible()
    page.get_by_label("Message", exact=True).fill("What is it?")
    page.get_by_role("button", name="Send").click()
    reply = server.client.chat.completions.create(
        model=str(folder), messages=asking(picture(), "What is it?"), temperature=0, max_tokens=8
    )
    expect(page.locator(".assistant footer")).to_contain_text(f"{reply.usage.prompt_tokens:,} tokens in")
    assert copied(page, page.locator(".assistant footer")) == reply.choices[0].message.content
    expect(page.get_by_role("img", name="An attached image")).to_have_js_property("naturalWidth", picture().width)


def transcribe(page, name, data):
    page.get_by_role("link", name="Audio").click()
    page.locator("#audio-file").set_input_files({"name": name, "mimeType": "audio/wav", "buffer": data})
    page.get_by_role("button", name="Start").click()


def test_a_file_that_is_no_audio_is_refused_and_the_next_is_heard(page):
    transcribe(page, "<b>.wav", b"not audio")
    expect(page.get_by_role("alert")).to_contain_text("audio")
    expect(page.locator("#audio-name")).to_have_text("<b>.wav")
    transcribe(page, "tone.wav", encoded(tone(2)))
    expect(page.locator("#transcript-facts")).to_contain_text("0:02 of audio")
    expect(page.get_by_role("alert")).to_have_count(0)


@needs_speech
def test_speech_becomes_text_and_subtitles(page, server):
    transcribe(page, "talk.flac", data := (SPEECH / "jfk.flac").read_bytes())
    with page.expect_download() as saving:
        page.get_by_role("link", name="Save subtitles").click()
    expect(page.locator("#segments")).to_contain_text("ask not what your country can do for you")
    assert "ask not what your country" in copied(page, page.locator("#transcript"))
    subtitles = server.client.audio.transcriptions.create(model=WHISPER, file=data, response_format="srt")
    assert (saving.value.suggested_filename, saving.value.path().read_text()) == ("talk.srt", subtitles)


def test_the_backends_show_the_record_that_serves(page, server, folder):
    rows = server.call("/admin/backends", headers=admin_headers())[1]["data"]
    records = {row["name"]: row.pop("records") for row in rows}
    assert rows == json.loads(command("plugins", "--json").stdout)
    record = records["cpu_amx"][0]
    assert str(folder) in record["models"]
    assert record["checks"].items() <= json.loads(Path(record["path"]).read_text())["checks"].items()
    page.get_by_role("link", name="Backends").click()
    details = page.get_by_role("article").filter(has_text="cpu_amx").locator("details").first
    details.get_by_text(f"serving {record['models'][0]}").click()
    expect(details).to_contain_text(record["arithmetic_id"])
    assert set(record["checks"]) <= set(details.locator("tbody code").all_text_contents())
