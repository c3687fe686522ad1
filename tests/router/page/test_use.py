"""The page as people really use it: on a phone, by keyboard, in haste, and through faults."""

import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.executor.executor import Executor
from tests.support.browser import IN_BROWSER, MARKUP, running_browser
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import StaticDirectory, eventually, running_gateway
from tests.support.groups import running_group
from tests.support.tenants import key_of, write_tenants

pytestmark = IN_BROWSER

OVERFLOWING = """() => [...document.querySelectorAll("main *, #charts *")]
    .filter((node) => node.clientWidth && node.scrollWidth > node.clientWidth + 1)
    .filter((node) => !node.closest("svg") && getComputedStyle(node).overflowX === "visible")
    .map((node) => node.outerHTML.slice(0, 120))"""
CONTRASTS = """(nodes) => nodes.map((node) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const paint = (colour) => {
        canvas.fillStyle = colour;
        canvas.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) => byte / 255)
            .map((c) => (c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const back = (each) => (each.parentElement && back(each.parentElement),
        paint(getComputedStyle(each).backgroundColor));
    const ratio = back(node) / paint(getComputedStyle(node).color);
    return Math.max(ratio, 1 / ratio);
})"""


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    tenants = {"a": {"requests_per_minute": 1000}, MARKUP: {"api_keys": ["b-key"], "weight": 2}}
    return ServeConfig(
        model=str(tiny_checkpoint()),
        kv_cache_tokens=2048,
        host_cache=2**20,
        disk_cache=str(folder / "disk"),
        gateways=2,
        tenants=write_tenants(folder / "tenants.yaml", **tenants),
        admin_key="admin-key",
        speculative_config={"num_speculative_tokens": 0},
    )


@pytest.fixture(scope="module")
def groups(config):
    with running_group(config, "first") as first, running_group(config, "second") as second:
        yield [first, second]


@pytest.fixture
def served(config, groups, browser):
    directory, errors = StaticDirectory(groups), []
    with running_gateway(config, directory) as url, browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url}/#key=admin-key")
        expect(page.locator("#status")).to_have_text("2 groups ready")
        yield SimpleNamespace(page=page, url=url, directory=directory)
        assert errors == [] and page.locator("#injected").count() == 0


@pytest.fixture
def slow(monkeypatch):
    forward = Executor.forward
    monkeypatch.setattr(Executor, "forward", lambda *args: time.sleep(0.05) or forward(*args))


def complete(url, tenant, prompt):
    body = {"prompt": prompt, "max_tokens": 2}
    reply = httpx.post(f"{url}/v1/completions", json=body, headers=key_of(tenant), timeout=120)
    reply.raise_for_status()


def write(page, max_tokens, text="Hello"):
    page.fill("#max-tokens", str(max_tokens))
    page.fill("#prompt", text)


def test_an_outage_is_told_wherever_the_page_is_scrolled_and_leaves_no_trace(served):
    page = served.page
    page.set_viewport_size({"width": 360, "height": 600})
    page.context.set_offline(True)
    page.click("#scale-up")
    expect(page.locator("#scale-error")).to_have_text("The server did not answer.")
    page.locator("#prefixes").scroll_into_view_if_needed()
    expect(page.locator("#status")).not_to_be_in_viewport()
    expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
    page.context.set_offline(False)
    expect(page.locator("#offline")).to_be_hidden()
    expect(page.locator("#scale-error")).to_be_hidden()


def test_the_playgrounds_buttons_do_what_they_say_and_keep_the_focus(served, slow):
    page = served.page
    write(page, 20)
    page.dblclick("#send")
    expect(page.locator(".receipt")).to_have_count(1)
    for limit in ("", "999"):
        page.fill("#max-tokens", limit)
        page.press("#again", "Enter")
        expect(page.locator("#send")).to_have_text("Stop")
        expect(page.locator("#again")).to_be_focused()
        page.fill("#max-tokens", "0")  # with which the form cannot be sent
        page.click("#send")
        expect(page.locator(".turn").last).to_contain_text("Stopped")
    page.press("#again", "Enter")
    assert page.locator(".turn.user").count() == 3
    page.press("#new-chat", "Enter")
    expect(page.locator(".turn")).to_have_count(0)
    expect(page.locator("#prompt")).to_be_focused()


def test_markup_in_a_streamed_reply_stays_text(served):
    def insist(route):
        body = route.request.post_data_json | {"structured_outputs": {"choice": [MARKUP]}}
        route.continue_(post_data=body)

    served.page.route("**/v1/chat/completions", insist)
    write(served.page, 100)
    served.page.click("#send")
    expect(served.page.locator(".turn.assistant p").nth(1)).to_have_text(MARKUP)
    expect(served.page.locator(".receipt")).to_be_visible()


def test_a_receipt_names_the_group_that_took_over_and_a_row_counts_the_wait_for_it(
    config, groups, browser, slow
):
    directory = StaticDirectory()
    with running_gateway(config, directory) as url, browser.new_page() as page, ExitStack() as life:
        doomed = life.enter_context(running_group(config, "doomed"))
        page.goto(f"{url}/#key=admin-key")
        write(page, 80)
        page.click("#send")
        eventually(lambda: page.wait_for_timeout(10) or directory.wakes)
        time.sleep(2)
        directory.add(doomed)
        expect(page.locator(".turn.assistant p").nth(1)).not_to_be_empty()
        life.close()
        directory.add(groups[0])
        expect(page.locator(".receipt .id")).to_have_text("doomed → first")
        expect(page.locator(".routing:not(.labels)")).to_have_count(2)
        shown = re.search(r"reused, ([\d.]+) s", page.locator(".routing").last.inner_text())
        assert float(shown[1]) >= 2


def test_routing_explains_itself_and_pause_says_what_it_does(served):
    page, rows = served.page, served.page.locator(".routing:not(.labels)")
    complete(served.url, "a", "Nobody holds this.")
    expect(rows).to_have_count(1)
    page.click("#legend summary")
    for words in ("In a tie", "“0+”", "More can be reused than was held"):
        expect(page.get_by_text(words)).to_be_visible()
    page.get_by_role("button", name="Pause").click()
    complete(served.url, "a", "Nor this.")
    expect(page.locator(".tenant .used").first).to_contain_text("2 served")
    assert rows.count() == 1
    page.get_by_role("button", name="Resume").click()
    expect(rows).to_have_count(2)


@pytest.mark.parametrize("width", [320, 900, 1200])
def test_traffic_through_two_gateways_moves_nothing_and_overprints_nothing(served, config, width):
    page = served.page
    page.set_viewport_size({"width": width, "height": 800})
    height = page.locator("#charts").bounding_box()["height"]
    with running_gateway(config, served.directory) as other:
        for n in range(12):
            complete((served.url, other)[n % 2], "ab"[n % 2], f"{n} {width} words " * 60)
        expect(page.locator("#policy")).to_contain_text("2 gateways")
        expect(page.locator(".routing:not(.labels)")).to_have_count(12)
        expect(page.locator(".tenant .used")).to_contain_text(["6 served"] * 2)
        expect(page.locator(".reading b").nth(2)).to_contain_text("s")
    assert set(page.locator(".tenant b").all_inner_texts()) == {"a", MARKUP}
    for tier in ("on the host", "on disk"):
        expect(page.locator("#groups")).to_contain_text(tier)
    page.click("#legend summary")
    assert page.locator("#charts").bounding_box()["height"] == height
    assert page.evaluate(OVERFLOWING) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    sizes = [button.bounding_box() for button in page.locator("button:visible").all()]
    assert width > 320 or min(min(size["width"], size["height"]) for size in sizes) >= 44


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_small_text_has_the_contrast_that_wcag_asks_for(served, scheme):
    page = served.page
    page.emulate_media(color_scheme=scheme)
    served.directory.announce("third")
    expect(page.locator(".pill.starting")).to_be_visible()
    small = page.locator(".pill:visible, .aside:visible, button.primary:visible")
    assert min(small.evaluate_all(CONTRASTS)) >= 4.5
