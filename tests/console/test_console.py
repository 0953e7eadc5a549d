"""The console in a real browser, with scripted replies."""

import base64
import json
import re
import time
from contextlib import closing
from importlib.resources import files
from io import BytesIO
from types import SimpleNamespace

import pytest
from PIL import Image
from playwright.sync_api import expect

from runtime_host.api import passes
from support.browser import WINDOW, sign_in, tab
from support.formats import OWN, WEATHER
from support.keys import admin_headers, bearing
from support.scripted import journal, script
from support.servers import command, eventually, serving
from support.terminals import terminal
from support.text_models import save_text_model, spell, user

KEY = "open-sesame"
SESSION = "/admin/console/session"
MARKUP = "<img src=x onerror=alert(1)>"
MARKERS = {"special": ["<tool_call>", "</tool_call>"], "added": ["<think>", "</think>"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("agent") / MARKUP, template=OWN["hermes"], **MARKERS)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--context", 2048, "--named-only", key=KEY) as running:
        yield running


@pytest.fixture(scope="module")
def window(browser, server):
    with tab(browser, server) as page:
        page.goto("/")
        for key in ("wrong", KEY):
            page.get_by_role("textbox", name="API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text("does not know that key")).to_be_visible(visible=key != KEY)
        yield page


class Chat:
    """Someone at the chat, and a model that says what it is told to."""

    def __init__(self, page, folder):
        self.page, self.folder, self.sent = page, folder, []
        self.draft, self.reply = page.get_by_label("Message", exact=True), page.locator(".assistant").last
        page.route("**/v1/chat/completions", self._add_script)

    def _add_script(self, route):
        self.sent.append(body := route.request.post_data_json)
        route.continue_(post_data=json.dumps(body | {"cache_salt": self.script}))

    def will_say(self, reply, **how):
        self.script = script(spell(self.folder, reply), **how)

    def ask(self, question, reply="ok", **how):
        self.will_say(reply, **how)
        self.draft.fill(question)
        self.draft.press("Enter")

    def wait(self):
        expect(self.page.get_by_role("button", name="Send", exact=True)).to_be_visible()

    def set(self, **fields):
        self.page.get_by_role("button", name="Settings").click()
        for label, value in fields.items():
            self.page.get_by_role("form", name="Settings").get_by_label(label.replace("_", " ")).fill(value)
        self.page.get_by_role("button", name="Settings").click()


@pytest.fixture
def chat(window, folder):
    yield Chat(window, folder)
    window.unroute_all()
    window.evaluate("for (const id of ['settings', 'composer']) document.getElementById(id).reset()")
    window.get_by_role("link", name="Chat").click()
    window.get_by_role("button", name="New chat").click()


def test_only_the_static_files_need_no_key(server):
    names = [file.name for file in (files("runtime_host.api") / "static").iterdir()]
    for path in ["/", *(f"/console/{name}" for name in names)]:
        with closing(server.send(path, headers={})) as connection:
            response = connection.getresponse()
        assert response.status == 200
        assert response.headers["content-security-policy"].startswith("default-src 'none';")
        assert "unsafe" not in response.headers["content-security-policy"]
    assert server.call("/console/absent.js", headers={})[0] == 404
    for path in ("/console/../v1/models", "/console/..%2fconsole.py", "/v1/models", "/admin/backends"):
        assert server.call(path, headers={})[0] == 401
    assert server.call("/admin/console/links", {})[0] == server.call(SESSION, {})[0] == 401


def test_a_link_works_once_and_a_session_opens_only_what_the_console_needs(server):
    def call(token, path, body=None, method=None):
        with closing(server.send(path, body, bearing(token), method)) as connection:
            return connection.getresponse().status

    link = command("console", "--port", server.port).stdout.strip()
    address, token = link.split("#link=")
    assert address == f"http://127.0.0.1:{server.port}/"
    assert call(token, "/admin/stats") == 401
    session = server.call(SESSION, {}, bearing(token))[1]["token"]
    assert call(token, SESSION, {}) == call(session, SESSION, {}) == call(session, "/admin/console/links", {}) == 401
    assert [call(session, path) for path in ("/admin/stats", "/admin/adapters", "/v1/models")] == [200, 401, 401]
    assert (call(session, SESSION, method="DELETE"), call(session, "/admin/stats")) == (204, 401)
    assert not any(secret in server.log for secret in (token, session, "#link"))


def test_passes_end_with_time_and_with_the_admin_key(monkeypatch):
    keys, now = ["first"], time.time()
    issued = passes.Passes(lambda: keys[-1])
    link, session = issued.issue("link"), issued.issue("session")
    for minutes, key, works in ((16, "first", True), (16, "second", False), (24 * 60 + 1, "first", False)):
        monkeypatch.setattr(passes.time, "time", lambda minutes=minutes: now + 60 * minutes)
        keys.append(key)
        assert not issued.admit(link, "POST", SESSION)
        assert issued.admit(session, "GET", "/admin/stats") == works


def test_serve_shows_a_terminal_a_link_that_signs_in_once(browser, folder):
    with terminal("serve", folder, "--port", 0) as screen:
        link = re.search(r"http://127.0.0.1:(\d+)/#link=\S+", screen.expect("Serving on"))
        with tab(browser, SimpleNamespace(port=link[1])) as page:
            page.goto("/#activity")
            expect(page.get_by_role("main")).to_contain_text(
                f"runtime-host console --port {link[1]}", use_inner_text=True
            )
            page.goto(link[0])
            expect(page.get_by_role("heading", name="Throughput")).to_be_visible()
            assert page.url.endswith("/#activity")
            page.get_by_role("button", name="Sign out").click()
            expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
            page.goto(link[0])
            expect(page.get_by_role("alert")).to_contain_text("That link has been used")
            screen.process.kill()
            page.get_by_role("link", name="Chat").click()
            expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_a_reply_streams_and_stop_ends_it_on_the_server(chat, folder):
    chat.ask("hi", "<think>\nHmm.", then="wait")
    expect(chat.reply.get_by_text("Hmm.")).to_be_visible()
    assert not journal(folder, "retire", chat.script)
    chat.page.get_by_role("button", name="Stop").click()
    expect(chat.reply).to_contain_text("Stopped")
    eventually(lambda: journal(folder, "retire", chat.script))
    chat.will_say("<think>\nSo.\n</think>\n\nHello.")
    chat.page.get_by_role("button", name="Retry").click()
    expect(chat.page.locator(".prose")).to_have_text(["Hello."])
    expect(chat.reply.locator("details:not([open]) p")).to_have_text("So.")
    assert chat.sent[1]["messages"] == user("hi")


def test_text_stays_text_and_lasts_through_a_reload(chat, folder):
    link = "![a](/health) [b](javascript:c) 2**3**4"
    chat.ask(
        f"**{MARKUP}**", f"<think>\n<b>\n</think>\n\n{MARKUP} **{link[:4]}**\n{link}\n```<i>\n</code>\n\n```\n`<u>`"
    )
    chat.wait()
    for _ in range(2):
        expect(chat.page.locator(".user p")).to_have_text(f"**{MARKUP}**")
        expect(chat.reply.locator("p")).to_have_text(["<b>", f"{MARKUP} ![a]", link, "<u>"])
        expect(chat.reply.locator("h2, figcaption span")).to_have_text([str(folder), "<i>"])
        assert chat.reply.locator("code").all_text_contents() == ["</code>\n\n", "<u>"]
        assert chat.page.locator("#turns :is(img, a, b, i, u)").count() == 0
        chat.page.reload()
    refusal = "(() => { try { document.body.innerHTML = '' } catch (error) { return error.name } })()"
    with chat.page.context.new_page() as other:
        other.goto("/")
        assert other.evaluate(refusal) == "TypeError"


def test_tool_calls_are_shown_and_their_results_go_back(chat):
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
    chat.page.get_by_role("button", name="Offer a tool").click()
    chat.set(Tools=json.dumps([WEATHER]), System_message="Be brief.", Temperature="0", Seed="7")
    chat.ask("Weather?", f"{call % '<b>,'}\n{call % 'Lima'}", burst=3)
    chat.wait()
    shown = [json.dumps({"city": city}, indent=2) for city in ("<b>,", "Lima")]
    assert chat.reply.locator("code").all_text_contents() == shown
    for number, result in enumerate(["rain", MARKUP], 1):
        chat.page.get_by_label(f"Result of call {number}, weather").fill(result)
    chat.will_say("Wet.")
    chat.page.get_by_role("button", name="Send results").click()
    expect(chat.reply.locator(".prose")).to_have_text("Wet.")
    expect(chat.page.locator(".tool p")).to_have_text(["rain", MARKUP])
    system, _, reply, *results = (request := chat.sent[1])["messages"]
    assert (system["content"], request["temperature"], request["seed"]) == ("Be brief.", 0, 7)
    assert [each.get("tool_choice") for each in chat.sent] == ["required", None]
    assert request["tools"] == [{"type": "function", "function": WEATHER}]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in reply["tool_calls"]]


def test_a_schema_is_sent_and_its_reply_is_indented_with_every_digit(chat, folder):
    value = {"n": 12345678901234567891, "s": 'a, "b": {', "e": [], "l": [1, {}]}
    chat.set(Reply_schema='{"type": "object"}')
    chat.ask("JSON", json.dumps(value), pause=0.01)
    chat.wait()
    assert chat.reply.locator("code").text_content() == json.dumps(value, indent=2)
    assert journal(folder, "admit", chat.script)[0]["grammar"]


def test_a_refusal_says_why_and_gives_the_message_back(chat):
    Image.new("RGB", (9, 7), "red").save(picture := BytesIO(), "PNG")
    chosen = [{"name": "a.png", "mimeType": "image/png", "buffer": picture.getvalue()}]
    with chat.page.expect_file_chooser() as chooser:
        chat.page.get_by_role("button", name="Add image").click()
    chooser.value.set_files([*chosen, {"name": "b.txt", "mimeType": "text/plain", "buffer": b"b"}])
    expect(chat.page.get_by_role("alert")).to_contain_text("b.txt was not attached")
    chat.ask("What is this?")
    expect(chat.page.get_by_role("alert")).to_contain_text(re.compile("only text|images"))
    expect(chat.draft).to_have_value("What is this?")
    expect(chat.page.locator("#turns article")).to_have_count(0)
    image, text = chat.sent[0]["messages"][0]["content"]
    assert image["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    assert text == {"type": "text", "text": "What is this?"}
    chat.page.get_by_role("button", name="Remove image 1").click()
    chat.set(Reply_schema="{")
    chat.draft.press("Enter")
    expect(chat.page.get_by_role("alert")).to_contain_text("Reply schema: This is not JSON")
    expect(chat.draft).to_have_value("What is this?")
    chat.page.get_by_role("button", name="Settings").click()
    assert len(chat.sent) == 1


def test_a_reply_that_fails_or_is_cut_keeps_its_text_and_says_so(chat):
    chat.ask("hi", "Salt and", then="fail")
    expect(chat.page.get_by_role("alert")).to_contain_text("not finite")
    expect(chat.reply).to_contain_text(re.compile("Salt and.*Broken off"))
    chat.set(Most_tokens="2")
    chat.ask("again", "Salt and pepper")
    expect(chat.reply).to_contain_text("Cut at the token limit")


def test_the_plots_follow_the_server(chat, server):
    page = chat.page
    sign_in(page, server, "Activity")
    expect(page.get_by_text(re.compile("^Running"))).to_have_text("Running 0")
    page.get_by_role("link", name="Chat").click()
    chat.ask("hi", "Salt and pepper", then="wait")
    page.get_by_role("link", name="Activity").click()
    expect(page.get_by_text(re.compile("^Running"))).to_have_text("Running 1")
    [figures] = server.call("/admin/stats", headers=admin_headers())[1]["models"].values()
    expect(page.locator("#totals div", has_text="Tokens out").locator("dd")).to_have_text(
        f"{figures['completion_tokens']:,}"
    )
    for name in ("Throughput", "Latency to the first token", "Lanes"):
        expect(page.get_by_role("img", name=name)).to_have_accessible_name(re.compile(r"peaked at [\d,.]*[1-9]"))
    assert not [path for path in page.locator(".plot path").all() if "NaN" in (path.get_attribute("d") or "")]


def test_a_model_is_stopped_and_loaded(chat, server, folder):
    page, opened = chat.page, len(journal(folder, "open"))
    sign_in(page, server, "Models")
    card = page.get_by_role("article").filter(has=page.get_by_role("heading", name=str(folder)))
    card.get_by_role("button", name="Stop").click()
    expect(card.locator(".chip")).to_have_text("stopped")
    assert server.call("/v1/completions", {"model": str(folder), "prompt": "a"})[0] == 503
    page.keyboard.press("Enter")  # The button has kept the focus.
    expect(card.locator(".chip")).to_have_text("active")
    assert len(journal(folder, "open")) == opened + 1


def test_no_view_spills_over_a_narrow_window(chat, server):
    page = chat.page
    chat.ask("x" * 200, f"```\n{'x' * 60}")
    chat.wait()
    sign_in(page, server, "Chat")
    page.set_viewport_size({"width": 320, "height": 640})
    spilling = (
        "[...document.querySelectorAll('html, .bar, .page, #scroller')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    for view in ("Chat", "Audio", "Models", "Activity"):
        page.get_by_role("link", name=view).click()
        expect(page).to_have_title(f"{view} · runtime-host")
        assert page.evaluate(f"{spilling}.length") == 0, view
    page.set_viewport_size(WINDOW)
