"""A real headless browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

_CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
_QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)><b id=injected>"
IN_BROWSER = [pytest.mark.slow, pytest.mark.skipif(not _CHROMIUM, reason="needs chromium on PATH")]


@contextlib.contextmanager
def running_browser():
    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=_CHROMIUM, args=_QUIET)
