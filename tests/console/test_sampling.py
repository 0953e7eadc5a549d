"""The console cuts the tail of a model that publishes no way to, and the HTTP API does not."""

from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from support.browser import tab
from support.scripted import journal
from support.servers import command, serving
from support.text_models import save_text_model, user

FIELDS = "temperature", "top_k", "top_p", "min_p"


def last_sampling(folder):
    return tuple(map(journal(folder, "admit")[-1]["sampling"].get, FIELDS))


@pytest.fixture
def folder(tmp_path):
    return save_text_model(tmp_path / "model", reply=[50])


def test_the_console_sends_llama_cpps_defaults_under_the_users_own(browser, folder):
    with serving(folder, "--named-only") as server, tab(browser, server) as page:

        def ask(replies):
            page.get_by_label("Message", exact=True).fill("hi")
            with page.expect_request("**/v1/chat/completions") as sent:
                page.keyboard.press("Enter")
            expect(page.locator("#turns").get_by_text("tokens in")).to_have_count(replies)
            return sent.value.post_data_json

        page.goto("/")
        body = ask(1)
        assert last_sampling(folder) == tuple(map(body.get, FIELDS)) == (0.8, 40, 0.95, 0.05)
        page.get_by_role("button", name="Settings").click()
        page.get_by_label("Min p").fill("0")
        page.get_by_label("Temperature").fill("1.5")
        ask(2)
        assert last_sampling(folder) == (1.5, 40, 0.95, 0)
        server.call("/v1/chat/completions", {"messages": user("hi")})
        assert last_sampling(folder) == (1, 0, 1, 0)


def test_the_console_adds_nothing_under_a_lock(folder, tmp_path):
    assert command("lock", "create", folder, "-o", tmp_path / "lock.json", "--temperature", 0.5).returncode == 0
    with serving(folder, "--lock", tmp_path / "lock.json") as server:
        assert server.call(f"/console/chat/sampling?{urlencode({'model': folder})}") == (200, {})
