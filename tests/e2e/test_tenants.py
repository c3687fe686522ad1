"""A real server for several teams: keys change under load, and a failover leaves one trace."""

import json
import os
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.groups import in_thread
from tests.support.server import Client, running_server, wait_until
from tests.support.tenants import key_of, write_tenants

pytestmark = pytest.mark.slow

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
PROMPT = "Words that no trace may hold. " * 8


class Receiver(BaseHTTPRequestHandler):
    """OTLP over HTTP."""

    def do_POST(self):
        assert self.path == "/v1/traces"
        body = self.rfile.read(int(self.headers["content-length"]))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()


@pytest.fixture(scope="module")
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        receiver.spans = []
        in_thread(receiver.serve_forever)
        yield receiver
        receiver.shutdown()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return Path(write_tenants(tmp_path_factory.mktemp("teams") / "tenants.yaml", a={}))


@pytest.fixture(scope="module")
def server(receiver, file):
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{receiver.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "200",
        "KVMESH_ADMIN_KEY": "admin-key",
        "KVMESH_API_KEY": "own-key, spare-key",
    }
    flags = "--replicas 2 --gateways 2 --kv-cache-tokens 4096 --log-format json --tenants"
    flags = [tiny_checkpoint(), "--first-token-ms", 60_000, *flags.split(), file.name]
    with running_server(*flags, cwd=file.parent, env=env) as server:
        server.http.headers.update(key_of("admin"))
        server.wait_for_groups(2)
        yield server


def test_a_key_is_rotated_under_load(server, file):
    pids, key, done = [group["pid"] for group in server.groups()], ["a"], threading.Event()

    def statuses(name):
        headers = key_of(name) | {"connection": "close"}  # so that both gateways are asked
        return {server.http.get("/v1/models", headers=headers).status_code for _ in range(20)}

    def user():
        answered = []
        while not done.is_set():
            name = key[0]
            with openai.OpenAI(
                base_url=f"{server.url}/v1", api_key=f"{name}-key", max_retries=0
            ) as c:
                usage = c.completions.create(model="", prompt=PROMPT, max_tokens=16).usage
            answered.append((name, usage.prompt_tokens_details.cached_tokens))
            using[threading.get_ident()] = name
        return answered

    assert statuses("own") == statuses("spare") == {200}
    using, users = {}, [in_thread(user) for _ in range(3)]
    try:
        wait_until(lambda: len(using) == 3)
        write_tenants(file, a={"api_keys": ["a-key", "next-key"]})
        wait_until(lambda: statuses("next") == {200})
        key[0] = "next"
        wait_until(lambda: set(using.values()) == {"next"} or any(u.done() for u in users))
        write_tenants(file, a={"api_keys": ["next-key"]})
        wait_until(lambda: statuses("a") == {401})
    finally:
        done.set()
    answered = [each for future in users for each in future.result(120)]
    assert any(hit for name, hit in answered if name == "next")
    assert [group["pid"] for group in server.groups()] == pids
    wait_until(
        lambda: server.get("/admin/usage")["tenants"][1]["requests"]["served"] == len(answered)
    )


def test_one_trace_spans_a_failover_under_the_clients_id(server, receiver):
    groups, client = {group["id"]: group for group in server.groups()}, Client(server.url)
    client.http.headers.update(key_of("own") | {"traceparent": f"00-{TRACE}-{PARENT}-01"})

    def kill(number, group):
        if number == 1:
            os.kill(groups[group]["ranks"][0]["pid"], signal.SIGKILL)

    first = client.complete(PROMPT, kill, max_tokens=1500).group
    (second,) = groups.keys() - {first}

    def ours():
        return [span for span in receiver.spans if span.trace_id.hex() == TRACE]

    (whole,) = wait_until(lambda: [span for span in ours() if span.parent_span_id.hex() == PARENT])
    facts = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in whole.attributes}
    assert (facts["gen_ai.operation.name"], facts["kvmesh.tenant"]) == (
        "text_completion",
        "default",
    )
    assert facts["gen_ai.usage.output_tokens"] == 1500
    parts = [span for span in ours() if span.parent_span_id == whole.span_id]
    seen = {(span.name, *(a.value.string_value for a in span.attributes)) for span in parts}
    work = {(name, group) for name in ("queue", "prefill", "decode") for group in (first, second)}
    assert seen >= {("failover",), *work} and "routing" in {span.name for span in parts}
    for span in parts:
        assert whole.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.end_time_unix_nano <= whole.end_time_unix_nano
    assert "no trace may" not in str(receiver.spans)

    logs = Path(server.processes()[0].cwd()).glob("**/session_latest/logs/serve/kvmesh_*.log")
    (line,) = [json.loads(x) for log in logs for x in log.read_text().splitlines() if TRACE in x]
    assert (line["group"], line["request_id"]) == (second, facts["kvmesh.request_id"])
