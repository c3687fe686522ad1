"""One port, held by the command and served by whichever gateways have taken it."""

import asyncio
import socket

import httpx
import pytest
from starlette.responses import StreamingResponse

from kvmesh.cluster.errors import StartupError
from kvmesh.local.ports import free_port
from kvmesh.local.private_ray import short_temp_folder
from kvmesh.serve.direct_http import DirectHttp
from kvmesh.serve.shared_port import SharedPort, take


@pytest.fixture
def offer():
    folders, ports = [], []

    def offer(number):
        folders.append(short_temp_folder())
        ports.append(SharedPort("127.0.0.1", number))
        ports[-1].offer(folders[-1])
        return ports[-1]

    yield offer
    for folder, port in zip(folders, ports, strict=True):
        port.close()
        port.offered_at.unlink()
        folder.rmdir()


def test_connections_are_refused_at_first_and_then_outlast_any_one_gateway(offer):
    address = "127.0.0.1", free_port()
    port = offer(address[1])
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    take(port.offered_at).close()
    with socket.create_connection(address) as client, take(port.offered_at) as successor:
        assert not successor.get_inheritable()
        with successor.accept()[0] as accepted:
            assert accepted.getpeername() == client.getsockname()


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_a_second_server_is_told_at_once_while_the_first_is_loading(offer, host):
    number = free_port()
    first = offer(number)
    with pytest.raises(StartupError, match=f"port {number} is in use"):
        SharedPort(host, number)
    with take(first.offered_at), pytest.raises(StartupError, match=f"port {number} is in use"):
        SharedPort(host, number)


def test_a_server_restarts_on_a_port_whose_connections_are_still_closing(offer):
    with socket.create_server(("127.0.0.1", 0)) as earlier:
        address = earlier.getsockname()
        with socket.create_connection(address):
            earlier.accept()[0].close()
    with take(offer(address[1]).offered_at):
        socket.create_connection(address).close()


def test_an_address_of_another_machine_is_named():
    with pytest.raises(StartupError, match=r"cannot listen on 192\.0\.2\.1:8000: Can"):
        SharedPort("192.0.2.1", 8000)


async def test_a_drain_finishes_the_streams_and_closes_the_port(offer):
    go_on = asyncio.Event()

    async def words():
        yield "first "
        await go_on.wait()
        yield "last"

    number = free_port()
    port = offer(number)
    server = DirectHttp(StreamingResponse(words()), take(port.offered_at), drain_seconds=60)
    client = httpx.AsyncClient(trust_env=False, verify=False)
    async with client, client.stream("GET", f"http://127.0.0.1:{number}") as response:
        assert response.headers["x-request-id"]
        server.check()
        port.close()
        drain = asyncio.create_task(server.drain())
        assert not (await asyncio.wait([drain], timeout=0.7))[0]
        go_on.set()
        assert await response.aread() == b"first last"
    await drain
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", number))
    with pytest.raises(RuntimeError, match="has ended"):
        server.check()
