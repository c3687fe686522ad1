"""The live page in a real headless browser, before a real gateway and groups."""

import re

import pytest
from playwright.sync_api import expect

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.state.directory import ModelListing
from kvmesh.local.admin_key import kept, key_for
from tests.support.adapters import peft_adapter
from tests.support.browser import IN_BROWSER, MARKUP, running_browser
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import StaticDirectory, running_gateway
from tests.support.groups import running_group

pytestmark = IN_BROWSER


def test_an_operator_gives_the_key_sees_reuse_and_adds_a_group():
    config = ServeConfig(
        model=str(tiny_checkpoint()),
        served_model_name=MARKUP,
        kv_cache_tokens=2048,
        max_replicas=2,
        api_key="user",
        admin_key="sesame",
        speculative_config={"method": "suffix"},
    )
    directory = StaticDirectory()
    with (
        running_group(config, "first") as first,
        running_gateway(config, directory) as url,
        running_browser() as browser,
    ):
        directory.add(first)
        page = browser.new_page()
        errors, fetched = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)

        for key, prompt in (("user", "needs a key"), ("sesame", "does not open")):
            expect(page.locator("#key-form")).to_contain_text(prompt)
            expect(page.locator("#groups")).to_be_hidden()
            page.fill("#key", key)
            page.press("#key", "Enter")
        expect(page.locator("#status")).to_have_text("1 group ready")
        expect(page.locator("#model")).to_have_text(MARKUP)

        expect(page.locator(".drafts")).to_have_text("Drafts by suffix: none yet")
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
        expect(page.locator(".group .pill")).to_have_text(["ready", "on its way"])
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


def test_an_operator_picks_a_model_and_chats_with_its_adapter():
    base = tiny_checkpoint()
    config = ServeConfig(
        model=str(base), kv_cache_tokens=2048, lora_modules={MARKUP: str(peft_adapter(base))}
    )
    broken = ServeConfig(model=str(base), served_model_name="broken")
    with running_group(config, "first") as group, running_browser() as browser:
        directory = StaticDirectory()
        directory.listed_models = [
            ModelListing("a", broken, "", StaticDirectory(), failure=MARKUP),
            second := ModelListing("b", config, "", StaticDirectory([group])),
        ]
        with running_gateway(ServeConfig(models=[]), directory) as url:
            page = browser.new_page()
            page.goto(url)
            expect(page.locator("#models .pill")).to_have_text(["failed", "ready"])
            expect(page.locator("#hints")).to_have_text(f"broken has failed: {MARKUP}.")
            expect(page.locator("#adapters-panel")).to_be_hidden()
            page.locator("#models button").nth(1).click()
            expect(page.locator(".group .id")).to_have_text("first")
            expect(page.locator("#models button").nth(1)).to_be_focused()
            expect(page.locator(".adapter .keys")).to_have_text("in no slot")

            page.select_option("#chat-model", MARKUP)
            page.fill("#max-tokens", "4")
            page.fill("#prompt", "Hello")
            page.press("#prompt", "Enter")
            expect(page.locator(".adapter .keys")).to_have_text("first")
            page.click("#scale-up")
            expect(page.locator("#scaling")).to_have_text("held at 2")
            assert second.directory.holding == 2
            page.set_viewport_size({"width": 320, "height": 700})
            assert page.evaluate("document.documentElement.scrollWidth") <= 320
            assert page.locator("#injected").count() == 0


def test_the_printed_link_opens_the_page_and_leaves_no_key_in_any_address(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    config = ServeConfig(model=str(tiny_checkpoint()), api_key="user", admin_key="sesame")
    with running_gateway(config, []) as url, running_browser() as browser:
        made = key_for("sesame", "127.0.0.1", int(url.rpartition(":")[2]))
        with kept(made) as forwarder:
            for links in ([made.link], [forwarder.as_uri()], [url, made.link]):
                page, sent = browser.new_page(), []
                page.on("request", lambda request, sent=sent: sent.append(request))
                for link in links:
                    page.goto(link)
                    expect(page.locator("#status")).not_to_have_text("connecting")
                expect(page.locator("#status")).to_have_text("0 groups ready")
                page.reload()
                expect(page.locator("#status")).to_have_text("0 groups ready")
                history = page.context.new_cdp_session(page).send("Page.getNavigationHistory")
                addresses = [entry["url"] for entry in history["entries"]]
                addresses += [f"{each.url} {each.headers.get('referer')}" for each in sent]
                assert page.url == f"{url}/" and "sesame" not in str(addresses)


FETCH = """async ([url, key, path, body]) => {
    const headers = { authorization: `Bearer ${key}`, "content-type": "application/json" };
    try {
        const options = { method: "POST", headers, body: JSON.stringify(body) };
        const reply = await fetch(url + path, options);
        return [reply.status, Object.fromEntries(reply.headers), await reply.text()];
    } catch (error) {
        return [error.name];
    }
}"""


@pytest.mark.parametrize("key", [None, "user"])
def test_a_page_of_an_allowed_origin_streams_from_the_api_and_no_other_does(key):
    config = ServeConfig(model=str(tiny_checkpoint()), kv_cache_tokens=1024)
    body = {"prompt": "Hello", "max_tokens": 4, "stream": True}
    # One server under two names is two origins, and its /health an empty enough page.
    with running_gateway(config, []) as allowed, running_group(config, "first") as group:
        other = allowed.replace("127.0.0.1", "localhost")
        config = ServeConfig(model=config.model, allowed_origins=[allowed], api_key=key)
        directory = StaticDirectory([group])
        with running_gateway(config, directory) as url, running_browser() as browser:
            page = browser.new_page()
            page.goto(f"{allowed}/health")
            status, headers, text = page.evaluate(FETCH, [url, key, "/v1/completions", body])
            assert (status, headers["x-kvmesh-group"]) == (200, "first")
            assert headers["x-kvmesh-request-id"] and text.endswith("data: [DONE]\n\n")
            assert page.evaluate(FETCH, [url, key, "/v1/completions", {}])[0] == 400
            assert page.evaluate(FETCH, [url, key, "/admin/scale", {"replicas": 0}])[0] == 403
            assert directory.holding is None
            page.goto(f"{other}/health")
            assert page.evaluate(FETCH, [url, key, "/v1/completions", body]) == ["TypeError"]
