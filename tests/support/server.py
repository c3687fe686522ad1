"""A real `kvmesh serve`, on a private local Ray unless it is given --address.

A start costs about 15 s on idle cores. Prefer `running_gateway` where Ray is not the point.
"""

import contextlib
import json
import os
import time
from dataclasses import dataclass

import httpx
import psutil

from kvmesh.local.child import LocalCluster, child_server
from kvmesh.local.ports import free_port

PATIENCE = 240  # seconds; generous, since a wait ends when its condition holds


def wait_until(condition, timeout=PATIENCE, interval=0.25):
    """The condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def pids_of(group):
    return [group["pid"], *(rank["pid"] for rank in group["ranks"])]


@dataclass(frozen=True)
class Reply:
    text: str
    group: str
    cached_tokens: int
    completion_tokens: int
    longest_pause: float = 0.0


class Client:
    """The HTTP calls that tests of a whole cluster keep making."""

    def __init__(self, url):
        self.url = url
        self.http = httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)

    def get(self, path):
        return self.http.get(path).raise_for_status().json()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def groups(self, state=None):
        return [g for g in self.get("/admin/cluster")["groups"] if state in (None, g["state"])]

    def wait_for_groups(self, count, without=()):
        """Until exactly `count` groups are listed, all ready and none with an id in `without`."""

        def settled():
            groups[:] = self.groups()
            fine = [g for g in groups if g["state"] == "ready" and g["id"] not in without]
            return len(fine) == len(groups) == count

        groups = []
        wait_until(settled)
        return groups

    def scale(self, replicas):
        self.post("/admin/scale", replicas=replicas)

    def hold(self, replicas):
        self.scale(replicas)
        return self.wait_for_groups(replicas)

    def matches(self, prompt):
        """How many of the prompt's tokens each group holds, as far as the gateway knows."""
        found = self.post("/admin/match", prompt=prompt)["matches"]
        return {match["group"]: match["matched_len"] for match in found if match["matched_len"]}

    def complete(self, prompt, on_chunk=None, **options):
        """A streamed completion. `on_chunk(number, group id)` is called as each chunk arrives."""
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, **options}
        parts, usage, pause, last = [], None, 0.0, None
        with self.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200, response.read()
            group = response.headers["x-kvmesh-group"]
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk, now = json.loads(line[6:]), time.monotonic()
                assert "error" not in chunk, chunk
                pause, last = max(pause, now - (last or now)), now
                usage = chunk.get("usage") or usage
                parts += [choice["text"] for choice in chunk["choices"]]
                if on_chunk:
                    on_chunk(len(parts), group)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return Reply("".join(parts), group, cached, usage["completion_tokens"], pause)


class Server(Client):
    def __init__(self, cluster: LocalCluster):
        super().__init__(cluster.url)
        self.process = cluster.process
        self.output = cluster.output

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]


@contextlib.contextmanager
def running_server(*flags, cwd=None, env=None):
    """Models must be on disk already: the server is told not to ask the hub."""
    flags = ["--port", str(free_port()), *map(str, flags)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", **(env or {})}
    with child_server(flags, environment, PATIENCE, cwd) as cluster:
        server = Server(cluster)
        with server.http:
            yield server
