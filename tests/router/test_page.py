"""The live page in a real headless browser, before a real gateway and groups."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from cluster.config import ServeConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import StaticDirectory, running_gateway
from tests.support.groups import running_group

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)><b id=injected>"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH"),
]


def test_an_operator_gives_the_key_sees_reuse_and_adds_a_group():
    config = ServeConfig(
        model=str(tiny_checkpoint()),
        served_model_name=MARKUP,
        kv_cache_tokens=2048,
        max_replicas=2,
        api_key="sesame",
    )
    expect.set_options(timeout=90_000)
    directory = StaticDirectory()
    with (
        running_group(config, "first") as first,
        running_gateway(config, directory) as url,
        sync_playwright() as playwright,
    ):
        directory.add(first)
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page()
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)

        for key, prompt in (("wrong", "needs a key"), ("sesame", "does not open")):
            expect(page.locator("#key-form")).to_contain_text(prompt)
            expect(page.locator("#groups")).to_be_hidden()
            page.fill("#key", key)
            page.press("#key", "Enter")
        expect(page.locator("#status")).to_have_text("1 group ready")
        expect(page.locator("#model")).to_have_text(MARKUP)

        page.fill("#max-tokens", "6")
        page.fill("#prompt", f"My own words {MARKUP}")
        page.press("#prompt", "Enter")
        expect(page.locator(".reuse")).to_have_text([re.compile(r"^0 of \d+ ")])
        page.click("#again")
        expect(page.locator(".reuse").nth(1)).to_have_text(re.compile(r"^(\d+) of \1 "))
        expect(page.locator(".receipt .id")).to_have_text(["first", "first"])
        expect(page.locator(".turn.user").first).to_have_text(f"My own words {MARKUP}")
        expect(page.locator(".prefix .keys")).to_have_text("first")
        expect(page.locator(".candidate.chosen")).to_have_count(2)

        page.click("#scale-up")
        expect(page.locator("#scaling")).to_have_text("held at 2")
        assert directory.holding == 2
        directory.announce("second")
        expect(page.locator(".group .pill")).to_have_text(["ready", "starting"])
        with running_group(config, "second") as second:
            directory.add(second)
            expect(page.locator(".group .pill")).to_have_text(["ready", "ready"])
            expect(page.locator("#events")).to_contain_text("group second joined")
            page.click("#scale-up")
            expect(page.locator("#scale-error")).to_contain_text("above max_replicas 2")

            page.set_viewport_size({"width": 340, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 340
            assert page.locator("#injected").count() == 0

            page.reload()  # now it is as any other client's
            expect(page.locator(".candidate.chosen")).to_have_count(2)
            assert "My own words" not in page.content()
        assert errors == []
        assert all(address.startswith(url) for address in fetched)
