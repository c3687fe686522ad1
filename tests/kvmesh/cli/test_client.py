"""`kvmesh status` and `kvmesh chat`, against a real gateway and group."""

import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gateway import StaticDirectory, running_gateway
from tests.support.groups import running_group

pytestmark = pytest.mark.slow

NAME = "société/[bold]" + "a-long-name-" * 8
KEYS = {"KVMESH_API_KEY": "user", "KVMESH_ADMIN_KEY": "operator"}


@pytest.fixture(scope="module")
def url():
    config = ServeConfig(
        model=str(tiny_checkpoint()),
        served_model_name=NAME,
        kv_cache_tokens=1024,
        api_key="user",
        admin_key="operator",
    )
    with running_group(config, "first") as group:
        directory = StaticDirectory([group], holding=2)
        directory.announce("second")
        with running_gateway(config, directory) as url:
            yield url


def kvmesh(*words, env=KEYS, stdin=None):
    env = dict.fromkeys(KEYS) | env
    return CliRunner().invoke(build_cli(), words, stdin, env, catch_exceptions=False)


def start(*words, **options):
    command = [sys.executable, "-m", "kvmesh", *words]
    return subprocess.Popen(command, env=os.environ | KEYS, stdout=subprocess.PIPE, **options)


def test_status_shows_the_whole_name_and_a_row_for_each_group(url):
    lines = kvmesh("status", "--url", url).stdout.splitlines()
    assert lines[:2] == [NAME, "1 of 2 groups ready, held at 2, ngram speculation"]
    assert lines[-2].split()[:5] == ["first", "ready", "1", "0", "0"]
    assert lines[-1].split()[:3] == ["second", "starting", "-"]


def test_what_the_locale_cannot_show_is_escaped(url, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    output, _ = start("status", "--url", url).communicate()
    assert output.startswith(rb"soci\xe9t\xe9/")


def test_status_as_json_takes_the_url_as_people_write_it(url):
    for written in (f"{url}/", f"{url}/v1", url.removeprefix("http://")):
        result = kvmesh("status", "--url", written, "--api-key", "operator", "--json", env={})
        assert [group["id"] for group in json.loads(result.stdout)["groups"]] == ["first", "second"]


def test_watching_goes_on_until_interrupted(url):
    with start("status", "--url", url, "--watch", "--json") as watcher:
        models = [json.loads(watcher.stdout.readline())["model"] for _ in range(2)]
        watcher.send_signal(signal.SIGINT)
        assert (models, watcher.wait(60)) == ([NAME, NAME], 0)


def test_failures_name_their_cause(url):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(StartupError, match=r"cannot reach .* pass --url"):
            kvmesh("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(StartupError, match="refused the key; pass its admin key with --admin-key"):
        kvmesh("status", "--url", url, "--api-key", "user")
    with pytest.raises(StartupError, match="needs a key; pass its API key"):
        kvmesh("chat", "Hello", "--url", url, env={})
    with pytest.raises(StartupError, match="1024"):
        kvmesh("chat", "word " * 2000, "--url", url)


def test_a_message_piped_or_given_gets_the_same_reply_alone_on_stdout(url):
    options = ("--url", url, "--max-tokens", "8", "--temperature", "0")
    with pytest.raises(StartupError, match="the input is not UTF-8, at byte 1"):
        kvmesh("chat", *options, stdin="Héllo".encode("cp1252"))
    given, piped = kvmesh("chat", "Héllo", *options), kvmesh("chat", *options, stdin="Héllo\r\n")
    assert given.stdout.strip() and given.stdout == piped.stdout
    assert re.match(r"\[first, (\d+) of \1 prompt tokens reused, first token", piped.stderr)


def test_a_conversation_keeps_its_history_until_cleared(url):
    keyboard, terminal = pty.openpty()
    words = ("chat", "--url", url, "--max-tokens", "4")
    with start(*words, stdin=terminal, stderr=subprocess.PIPE, text=True) as chat:
        os.write(keyboard, b"One\nTwo\n/clear\nOne\n/exit\n")
        notes = chat.communicate(timeout=120)[1]
    os.close(keyboard)
    os.close(terminal)
    turns = [tuple(map(int, found)) for found in re.findall(r"(\d+) of (\d+) prompt", notes)]
    (_, opening), (reused, longer), again = turns
    assert opening <= reused < longer
    assert (again, chat.returncode) == ((opening, opening), 0)
