"""The mesh page, in a real browser."""

import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from test.support.probe import ask, deployment
from test.support.server import Server

MARKUP = "<img src=x onerror=\"document.title='taken'\">"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1100, "height": 900}) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []


def test_the_page_follows_the_server_behind_a_key_and_keeps_text_as_text(page, tmp_path):
    loaded = tmp_path / "loaded"
    config = deployment(model_kwargs={"on_load": {"do": "wait", "rank": 2, "until": str(loaded)}})
    with Server(config, tmp_path, api_key="clé", healthy=False) as server:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(server.url)
        expect(page.locator("#state")).to_have_text("starting")
        expect(page.locator("#details")).to_be_hidden()
        page.fill("#key", "wrong")
        page.click("text=Unlock")
        expect(page.locator("#reason")).to_have_text("That key was refused.")
        page.fill("#key", "clé")
        page.click("text=Unlock")
        expect(page.locator(".mesh").first.locator(".rank.loading")).to_have_count(4)

        loaded.touch()
        expect(page.locator(".mesh").first.locator(".rank.ready")).to_have_count(4)
        expect(page.locator(".track")).to_have_count(4)

        assert ask(server, misdeed={"do": "raise", "rank": 1, "message": MARKUP}).status_code == 500
        expect(page.locator("#fault")).to_have_text(f"rank 1 raised RuntimeError in core.add: {MARKUP}")
        server.wait_healthy(1)
        page.select_option("#modality", "text")
        page.fill("#prompt", MARKUP)
        page.click("#go")
        expect(page.locator("#answer pre")).to_contain_text("<img src=x")
        assert (page.title(), page.locator("img").count()) == ("mstar", 0)
        assert all(url.startswith(server.url) for url in fetched)
    expect(page.locator("#state")).to_have_text("unreachable")


def test_the_default_server_shows_an_image_and_plays_a_video(page, tmp_path):
    with Server("cosmos3_tiny_tp2_sp2", tmp_path) as server:
        os.kill(server.pids()[2], signal.SIGKILL)
        server.wait_healthy(1)
        page.goto(server.url)
        expect(page.locator("#fault")).to_have_text("rank 2 was killed by SIGKILL while idle")
        page.fill("#prompt", "a red fox in the snow")
        page.select_option("#modality", "video")
        page.click("#go")
        expect(page.locator("#answer video")).to_have_js_property("videoWidth", 128)
        expect(page.locator("#answer video")).not_to_have_js_property("currentTime", 0)
        page.select_option("#modality", "image")
        page.click("#go")
        expect(page.locator("#answer img")).to_have_js_property("naturalWidth", 128)
        page.screenshot(path=tmp_path / "page.png", full_page=True)
