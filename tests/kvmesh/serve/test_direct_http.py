"""A client that stops reading loses its own reply, and holds up neither others nor a drain."""

import asyncio
import socket

import pytest

from kvmesh.serve import direct_http
from kvmesh.serve.direct_http import DirectHttp


class Endless:
    def __init__(self):
        self.left = asyncio.Queue()

    async def __call__(self, scope, receive, send):
        async def write():
            await send({"type": "http.response.start", "status": 200})
            while True:
                await send({"type": "http.response.body", "body": bytes(2**14), "more_body": True})
                await asyncio.sleep(0)

        writing = asyncio.create_task(write())
        while (await receive())["type"] != "http.disconnect":
            pass
        writing.cancel()
        self.left.put_nowait(scope["path"])


@pytest.mark.parametrize("draining", [False, True])
async def test_only_the_stalled_reader_is_dropped(monkeypatch, caplog, draining):
    monkeypatch.setattr(direct_http, "STALL_SECONDS", 1000 if draining else 1)
    monkeypatch.setattr(direct_http, "_LAST_WORDS_SECONDS", 1000)
    app, listener = Endless(), socket.create_server(("127.0.0.1", 0))
    server, clients = DirectHttp(app, listener, 1 if draining else 1000), {}
    for name in ("stalled", "reading"):
        reader, writer = clients[name] = await asyncio.open_connection(*listener.getsockname())
        writer.write(f"GET /{name} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        await reader.readline()
    drain = asyncio.create_task(server.drain()) if draining else None
    async with asyncio.timeout(60):
        while app.left.empty():
            assert await reader.read(2**20)
        assert await app.left.get() == "/stalled" and app.left.empty()
        for _, writer in clients.values():
            writer.transport.abort()
        await (drain or server.drain())
    assert caplog.text.count("had read nothing") == 1
