"""A prefill deployment beside the plain one, on a real Ray."""

import pytest
from typer.testing import CliRunner

from kvmesh.cli.commands import build_cli
from tests.support.checkpoints import tiny_checkpoint
from tests.support.server import running_server, wait_until

pytestmark = pytest.mark.slow


def test_a_prefill_group_hands_over_and_is_scaled_by_itself():
    flags = ["--prefill-replicas", "1", "--dtype", "float32", "--kv-cache-tokens", "4096"]
    flags += ["--max-num-batched-tokens", "256"]
    with running_server(tiny_checkpoint(), *flags) as server:
        roles = {group["role"]: group["id"] for group in server.wait_for_groups(2)}
        # A prompt of eight full steps is never short, whatever speeds the warm-up found.
        body = {"prompt": list(range(1000, 3000)), "max_tokens": 4, "ignore_eos": True}
        reply = server.http.post("/v1/completions", json=body).raise_for_status()
        assert reply.headers["x-kvmesh-prefill-group"] == roles["prefill"]
        assert reply.headers["x-kvmesh-group"] == roles["both"]
        status = CliRunner().invoke(build_cli(), ["status", "--url", server.url]).stdout
        assert "1 of 1 prefill groups ready, held at 1, 2,000 tokens handed over" in status

        server.post("/admin/scale", prefill_replicas=0)
        (left,) = server.wait_for_groups(1)
        assert left["id"] == roles["both"]
        wait_until(lambda: server.groups()[0]["blocks"]["leased"] == 0)
        assert server.complete(body["prompt"]).cached_tokens == 2000
