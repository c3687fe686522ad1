"""Keys, and what protects a server that has none. Requests go straight into the application."""

import logging

import pytest

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.logs import JsonFormatter
from kvmesh.router.http.access import admin_is_closed
from tests.support.stage import HttpStage

COMPLETION = {"model": "tiny", "prompt": [271, 282, 293], "max_tokens": 2}
APP = "https://chat.example"  # only ever a header
LAN = "192.0.2.7"  # only ever a value in the ASGI scope


async def status_of(client, path, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return (await client.get(path, headers=headers)).status_code


async def test_a_key_guards_every_route_but_health_and_the_pages_files():
    async with HttpStage(api_key="sesame", admin_key="operator") as stage:
        opened = set()
        for path in {route.path for route in stage.gateway.app.routes} | {"/page/x", "/unknown"}:
            for method in ("GET", "POST"):
                if (await stage.client.request(method, path)).status_code != 401:
                    opened.add(path)
        files = {path for path in opened if path.endswith((".js", ".css", ".svg"))}
        assert opened - files == {"/", "/health"}
        assert "/page/main.js" in files


@pytest.mark.parametrize(
    ("key", "path"), [("api_key", "/v1/models"), ("admin_key", "/admin/cluster")]
)
async def test_either_header_carries_the_key(key, path):
    async with HttpStage(**{key: "sesame"}) as stage:
        for status, headers in [
            (200, {"authorization": "Bearer sesame"}),
            (200, {"authorization": "bearer  sesame"}),
            (200, {"x_api_key": "sesame"}),
            (200, {"x_api_key": "sesame", "authorization": "Bearer placeholder"}),
            (401, {"authorization": "sesame"}),
            (401, {"authorization": "Basic sesame"}),
            (401, {"authorization": "Bearer sesam"}),
            (401, {"authorization": "Bearer sesame2"}),
            (401, {"x_api_key": "sésame".encode()}),
            (401, {"x_api_key": ""}),
        ]:
            assert await status_of(stage.client, path, **headers) == status, headers


async def test_a_refusal_has_the_dialects_shape():
    async with HttpStage(api_key="sesame") as stage:
        openai = await stage.client.post("/v1/chat/completions")
        anthropic = (await stage.client.post("/v1/messages")).json()
    assert openai.json()["error"]["code"] == "invalid_api_key"
    assert openai.headers["www-authenticate"] == "Bearer"
    assert (anthropic["type"], anthropic["error"]["type"]) == ("error", "authentication_error")


@pytest.mark.parametrize("prefix", ["", "/llm"])
async def test_the_api_key_does_not_open_admin(prefix):
    async with HttpStage(api_key="user", admin_key="operator") as stage:
        client = stage.client_from(LAN, root_path=prefix)
        assert await status_of(client, f"{prefix}/admin/cluster", x_api_key="user") == 401
        assert await status_of(client, f"{prefix}/%61dmin/cluster", x_api_key="user") == 401
        assert await status_of(client, f"{prefix}/admin/cluster", x_api_key="operator") == 200
        for key in ("user", "operator"):
            assert await status_of(client, f"{prefix}/metrics", x_api_key=key) == 200


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
async def test_with_only_an_api_key_no_admin_route_is_open(host):
    async with HttpStage(host=host, api_key="user") as stage:
        routes = [route for route in stage.gateway.app.routes if route.path.startswith("/admin")]
        assert len(routes) >= 6
        for route in routes:
            for headers in ({"x-api-key": "user"}, {}):
                method, body = min(route.methods), {"replicas": 0}
                reply = await stage.client.request(method, route.path, json=body, headers=headers)
                assert reply.status_code == 403, route.path
                assert "KVMESH_ADMIN_KEY" in reply.text
        assert stage.directory.holding is None
        assert await status_of(stage.client, "/metrics", x_api_key="user") == 200


async def test_a_reverse_proxy_does_not_make_its_clients_admins():
    async with HttpStage() as stage:
        for status, headers in [
            (403, {"x_forwarded_for": LAN}),
            (403, {"x_forwarded_for": f"127.0.0.1, {LAN}"}),
            (403, {"x_real_ip": LAN}),
            (403, {"forwarded": f"for={LAN}"}),
            (200, {"x_forwarded_for": "127.0.0.1, ::1"}),
        ]:
            assert await status_of(stage.client, "/admin/cluster", **headers) == status, headers
            assert await status_of(stage.client, "/v1/models", **headers) == 200


async def test_an_admin_key_alone_leaves_the_api_open():
    async with HttpStage(host="0.0.0.0", admin_key="operator") as stage:
        client = stage.client_from(LAN)
        assert await status_of(client, "/v1/models") == 200
        assert await status_of(client, "/admin/cluster") == 401
        assert await status_of(client, "/admin/cluster", x_api_key="operator") == 200


async def test_off_loopback_with_no_key_admin_is_closed():
    async with HttpStage(host="0.0.0.0") as stage:
        assert admin_is_closed(stage.fleet.config)
        for client in (stage.client, stage.client_from(LAN)):
            assert await status_of(client, "/admin/cluster") == 403
            assert await status_of(client, "/v1/models", host="llm.example.com") == 200
    async with HttpStage() as stage:  # as when Serve listens more widely than `host` says
        assert await status_of(stage.client_from(LAN), "/admin/cluster") == 403
    for settings in ({}, {"host": "localhost"}, {"host": "::1"}, {"host": "::", "admin_key": "k"}):
        assert not admin_is_closed(ServeConfig(**settings))


async def test_another_origin_cannot_drive_a_keyless_server():
    async with HttpStage() as stage:
        for status, headers in [
            (200, {"content-type": "application/x-www-form-urlencoded"}),  # curl -d
            (200, {"origin": "http://127.0.0.1:8000"}),
            (200, {"origin": "https://proxy.example", "sec-fetch-site": "same-origin"}),
            (200, {"host": "localhost:9000"}),
            (200, {"host": "[::1]:8000"}),
            (200, {"host": "host.docker.internal:8000"}),
            (403, {"origin": "https://other.example", "content-type": "text/plain"}),
            (403, {"origin": "http://127.0.0.1:3000"}),
            (403, {"origin": "null"}),
            (403, {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}),  # a form
            (403, {"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}),
            (403, {"host": "localhost.rebound.example"}),
            (403, {"host": "[::1"}),
        ]:
            stage.directory.holding = None
            reply = await stage.client.post("/admin/scale", json={"replicas": 2}, headers=headers)
            assert reply.status_code == status, headers
            assert stage.directory.holding == (2 if status == 200 else None)
            reply = await stage.client.post("/v1/completions", json={}, headers=headers)
            assert reply.status_code == (400 if status == 200 else 403), headers
        link = {"sec_fetch_site": "cross-site", "sec_fetch_dest": "document"}
        assert await status_of(stage.client, "/metrics", **link) == 200


def preflight(origin):
    asked = {"method": "POST", "headers": "authorization,x-stainless-os"}
    return {"origin": origin} | {f"access-control-request-{k}": v for k, v in asked.items()}


@pytest.mark.parametrize("keys", [{}, {"api_key": "user"}])
async def test_a_preflight_needs_no_key_and_is_answered_for_the_allowed_origins_only(keys):
    async def allowed(stage, origin):
        reply = await stage.client.options("/v1/chat/completions", headers=preflight(origin))
        assert reply.is_success == (reply.headers.get("access-control-allow-origin") == origin)
        return reply.is_success

    async with HttpStage(allowed_origins=["HTTPS://Chat.example:443/"], **keys) as stage:
        assert await allowed(stage, APP)
        for other in ("http://chat.example", f"{APP}:8443", f"{APP}.other.example", "null"):
            assert not await allowed(stage, other)
    async with HttpStage(**keys) as stage:
        assert not await allowed(stage, APP)


async def test_a_page_may_delete_a_stored_response():
    async with HttpStage(allowed_origins=[APP], api_key="user") as stage:
        asked = preflight(APP) | {"access-control-request-method": "DELETE"}
        reply = await stage.client.options("/v1/responses/resp_1", headers=asked)
        assert reply.is_success and "DELETE" in reply.headers["access-control-allow-methods"]


async def test_an_allowed_origin_can_read_every_error():
    async with HttpStage(allowed_origins=[APP], api_key="user") as stage:
        stage.gateway.app.add_api_route("/broken", lambda: 1 / 0)
        for status, path, key in [
            (401, "/v1/models", ""),
            (404, "/x", "user"),
            (500, "/broken", "user"),
        ]:
            reply = await stage.client.get(path, headers={"origin": APP, "x-api-key": key})
            assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
                status,
                APP,
            )
            assert "x-kvmesh-request-id" in reply.headers["access-control-expose-headers"]
            assert reply.headers["x-kvmesh-request-id"]


@pytest.mark.parametrize("origins", [[APP], ["*"]])
async def test_an_allowed_origin_gets_the_keyless_api_but_not_admin(origins):
    async with HttpStage(allowed_origins=origins) as stage:
        page = {"origin": APP, "sec_fetch_site": "cross-site"}
        assert await status_of(stage.client, "/v1/models", **page) == 200
        assert await status_of(stage.client, "/admin/cluster", **page) == 403
        other = await status_of(stage.client, "/v1/models", origin="https://other.example")
        assert other == (200 if origins == ["*"] else 403)


async def test_logs_name_the_request_but_neither_its_prompt_nor_any_key(caplog):
    caplog.set_level(logging.DEBUG, "kvmesh.router")
    caplog.handler.setFormatter(JsonFormatter())
    async with HttpStage(api_key="sesame", admin_key="simsim") as stage:
        group = await stage.add("a")
        group.keep_stepping()
        post, body = stage.client.post, COMPLETION | {"cache_salt": "pepper"}
        served = await post("/v1/completions", json=body, headers={"x-api-key": "sesame"})
        refused = await post("/v1/completions?key=sesame", headers={"x-api-key": "sesame-typo"})
        await stage.client.get("/v1/responses/resp_unguessable")
        shown = await stage.client.get("/admin/overview", headers={"x-api-key": "simsim"})
    assert (served.status_code, refused.status_code, shown.status_code) == (200, 401, 200)
    for reply, words in ((served, '"finish_reason": "length"'), (refused, "/v1/completions 401")):
        request_id = reply.headers["x-kvmesh-request-id"]
        assert any(request_id in line and words in line for line in caplog.text.splitlines())
    assert "/v1/responses/{id} 401" in caplog.text
    for secret in (
        "sesame",
        "simsim",
        "pepper",
        "unguessable",
        "271, 282",
        "271,282",
        group.info.secret,
    ):
        assert secret not in caplog.text + shown.text
