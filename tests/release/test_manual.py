"""The programs in the last release's manual, as git has them, run against today's product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kvmesh.cli.serve_flags import panels
from kvmesh.cluster.config.sources import flag_name, load_config
from kvmesh.local.ports import free_port
from tests.support.gateway import scrape
from tests.support.nodes import running_nodes
from tests.support.server import running_server

pytestmark = pytest.mark.slow

RELEASE = "7c7f82e"
PAGES = "README.md docs/api.md docs/caching.md docs/configuration.md docs/deploying.md docs/gpu.md"
PAGES += " docs/operating.md docs/python.md docs/routing.md"


def released(path):
    command = ["git", "-C", Path(__file__).parent, "show", f"{RELEASE}:{path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"needs a clone that has the commit {RELEASE}")
    return done.stdout


def blocks(language, pages=PAGES):
    text = "\n".join(map(released, pages.split()))
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def lines(pattern):
    found = [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()]
    return [line.removeprefix(".venv/bin/") for line in found if re.search(pattern, line)]


def run(*command, **options):
    programs = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment = os.environ | programs | {"HF_HUB_OFFLINE": "1"} | options.pop("env", {})
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, (command, done.stdout, done.stderr)
    return done.stdout


@pytest.fixture(scope="module")
def server():
    with running_server("--kv-cache-tokens", 4096, "--max-replicas", 2) as server:
        yield server


def at(server, program):
    return re.sub(r"(http://)?(localhost|127.0.0.1):8000", server.url, program)


def test_its_examples(server):
    for name, words in (("shared_document", "1874"), ("structured_output", "Paris")):
        assert words in run(sys.executable, "-c", released(f"examples/{name}.py"), server.url)
    (sdks,) = blocks("python", "docs/api.md")
    assert len(run(sys.executable, "-c", at(server, sdks)).split()) > 2


def test_its_commands_for_a_running_server(server):
    commands = lines(r"^curl |kvmesh (status|chat)(?! --watch)")
    assert len(commands) == 12
    for command in commands:
        command = re.sub(r"(kvmesh \w+)", rf"\1 --url {server.url}", command)
        command = at(server, command).replace("curl ", "curl --fail --noproxy '*' ")
        run("sh", "-c", command, input="Hello\n", env={"KVMESH_API_KEY": "unused"})


def test_its_metrics(server):
    server.complete("Hello")
    tables = released("docs/operating.md").partition("## Metrics")[2].partition("| If you see")[0]
    cells = re.findall(r"(?m)^\| (`.*?) \|", tables)
    names, text = re.findall(r"`(\w+)`", " ".join(cells)), scrape(server.url).text
    assert len(names) > 20 and [n for n in names if f"# TYPE kvmesh_{n} " not in text] == []


def test_its_flags_and_settings(tmp_path):
    flags = re.findall(r"(?m)^\| `(--[\w-]+)`", released("docs/configuration.md"))
    names = {flag_name(name) for name in panels()}
    assert len(flags) > 30 and set(flags) <= names
    for command in ("simulate", "bench"):
        known = run("kvmesh", command, "--help", env={"COLUMNS": "300"})
        used = [word for line in lines(f"^kvmesh {command}") for word in shlex.split(line, True)]
        assert used and all(word in known for word in used if word.startswith("--"))
    (settings,) = blocks("yaml", "docs/configuration.md")
    assert load_config(yaml.safe_load(settings)).max_replicas == 3
    (application,) = yaml.safe_load(released("deploy/serve.yaml"))["applications"]
    assert load_config(application["args"]).model == application["args"]["model"]


def test_its_python_programs():
    local, application, types = blocks("python", "docs/python.md")
    assert "SmolLM2" in run(sys.executable, "-c", local)
    run(sys.executable, "-c", types)
    with running_nodes(head_cpus=2) as nodes:
        start = f"serve.start(http_options={{'port': {free_port()}}})\nserve.run("
        environment = nodes.environment | {"RAY_ADDRESS": nodes.address}
        run(sys.executable, "-c", application.replace("serve.run(", start), env=environment)
        assert nodes.status() == "RUNNING"
