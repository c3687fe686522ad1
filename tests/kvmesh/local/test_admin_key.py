"""Where a made admin key rests, who is given it, and what is printed of it."""

import io
import os
import pty
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.local.admin_key import find_key, kept, key_for
from kvmesh.local.ports import free_port
from kvmesh.local.terminal import Terminal
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import running_gateway
from tests.support.server import wait_until


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    return tmp_path / "kvmesh"


def found(url):
    return (made := find_key(url)) and (made.key, made.url)


def test_a_key_is_given_only_for_its_own_server():
    with kept(key_for("one", "127.0.0.1", 8000)), kept(key_for("two", "0.0.0.0", 8001)):
        for name in ("127.0.0.1", "localhost"):
            assert found(f"http://{name}:8000") == ("one", "http://127.0.0.1:8000")
        for name in ("127.0.0.1", "0.0.0.0"):
            assert found(f"http://{name}:8001") == ("two", "http://127.0.0.1:8001")
        others = ["127.0.0.1", "127.0.0.1:8002", "127.0.0.2:8000", "[::1]:8000", "[::1]:8001"]
        others += ["192.0.2.7:8000", "192.0.2.7:8001", "127.0.0.1:8000/proxied", "127.0.0.1:x"]
        assert [other for other in others if found(f"http://{other}")] == []
        assert found("https://127.0.0.1:8000") is None


def test_only_its_user_can_read_it_and_it_goes_with_the_server(home):
    before = os.umask(0)
    try:
        with kept(key_for("one", "127.0.0.1", 8000)):
            modes = sorted(path.stat().st_mode & 0o777 for path in home.rglob("*"))
    finally:
        os.umask(before)
    assert modes == [0o600, 0o600, 0o700]
    assert list(home.iterdir()) == [] and found("http://127.0.0.1:8000") is None


def test_it_goes_with_a_killed_server_too(home):
    code = """if True:
        from kvmesh.local.admin_key import kept, key_for
        with kept(key_for("one", "127.0.0.1", 8000)):
            input("kept\\n")"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        server.stdout.readline()
        assert found("http://127.0.0.1:8000")[0] == "one"
        server.kill()
    assert found("http://127.0.0.1:8000") is None
    wait_until(lambda: not any(home.iterdir()))


def test_a_file_that_outlived_its_server_is_not_used_and_is_swept(home):
    with kept(key_for("old", "127.0.0.1", 8000)) as page:
        stale = shutil.copytree(page.parent, home / "stale")
    assert found("http://127.0.0.1:8000") is None
    with kept(key_for("new", "127.0.0.1", 8000)):
        assert found("http://127.0.0.1:8000")[0] == "new"
        assert not stale.exists()


def test_a_key_of_another_machine_with_the_same_home_is_not_used(monkeypatch):
    with kept(key_for("theirs", "127.0.0.1", 8000)):
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        assert found("http://127.0.0.1:8000") is None


def test_only_a_terminal_is_shown_the_key(monkeypatch, tmp_path):
    link, page = key_for("sesame", "127.0.0.1", 8000).link, tmp_path / "admin.html"
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    assert Terminal().admin_link(link, page) == page.as_uri()
    assert Terminal().admin_link(link, None) is None
    keyboard, screen = pty.openpty()
    with open(keyboard), open(screen, "w") as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        assert Terminal().admin_link(link, page) == "http://127.0.0.1:8000/#key=sesame"


def test_status_prints_the_link_when_asked():
    def link(url):
        words = ["status", "--link", "--url", url]
        return CliRunner().invoke(build_cli(), words, catch_exceptions=False).output

    with kept(key_for("sesame", "0.0.0.0", 8000)):
        assert link("127.0.0.1:8000/v1") == "http://127.0.0.1:8000/#key=sesame\n"
        with pytest.raises(StartupError, match="has made a key for http://127"):
            link("127.0.0.1:8001")


@pytest.mark.slow
def test_status_sends_it_to_its_server_past_any_proxy_and_to_no_other():
    def status(url, **environment):
        environment |= {"KVMESH_API_KEY": "user", "no_proxy": None, "NO_PROXY": None}
        words = ["status", "--url", url]
        return CliRunner().invoke(build_cli(), words, env=environment, catch_exceptions=False)

    # Both would take the key, so a refusal shows that it was not sent.
    config = ServeConfig(model=str(tiny_checkpoint()), api_key="user", admin_key="sesame")
    with running_gateway(config, []) as own, running_gateway(config, []) as other:
        with kept(key_for("sesame", "127.0.0.1", int(own.rpartition(":")[2]))):
            nowhere = f"http://127.0.0.1:{free_port()}"
            assert "0 of 0 groups" in status(own, http_proxy=nowhere).output
            with pytest.raises(StartupError, match="refused the key"):
                status(other, http_proxy=None, HTTP_PROXY=None)
        with pytest.raises(StartupError, match="refused the key"):
            status(own, http_proxy=None, HTTP_PROXY=None)
