"""Headless Chromium, which reaches nothing but the server under test."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from .keys import admin_headers
from .servers import PATIENCE

expect.set_options(timeout=PATIENCE * 1000)

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
WINDOW = {"width": 800, "height": 600}
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS) as browser:
        yield browser


@contextmanager
def tab(browser, server, **options):
    """It fails on an error in a script, a breach of the page's policy, a dialog, or a request to anywhere else."""
    origin, faults = f"http://127.0.0.1:{server.port}", []
    with browser.new_context(base_url=origin, viewport=WINDOW, reduced_motion="reduce", **options) as context:
        page = context.new_page()
        own = (f"{origin}/", f"blob:{origin}/", "data:")
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        yield page
    assert not faults


def sign_in(page, server, view):
    """Open a fresh link, and then one of the views."""
    token = server.call("/admin/console/links", {}, admin_headers())[1]["token"]
    page.goto(f"/#link={token}")
    expect(page.locator("#sign-out")).to_have_js_property("hidden", False)
    page.get_by_role("link", name=view).click()
