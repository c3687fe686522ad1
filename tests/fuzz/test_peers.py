"""A group goes on serving, with its cache whole, whatever a peer or a gateway sends it."""

import logging
import socket
import time
from contextlib import closing, suppress

import msgspec
import pytest

from kvmesh.cluster.protocol.messages import Cancel, Submit, ToGroup
from kvmesh.cluster.protocol.wire import FrameReader, WireError, frame
from kvmesh.worker.transfer.peers.protocol import Adopt, Borrow, GiveBack, ListOffers, Loan, Offer
from kvmesh.worker.transfer.transport.channel import Channel, Refused
from kvmesh.worker.transfer.transport.messages import Call, Message, Read, Stage
from tests.support.engine import B, tiny_config, tokens
from tests.support.groups import find_group, request, running_group
from tests.support.mutations import edited, outcomes, spliced

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

PROMPT = tokens(1, 3 * B + 2)
encode = msgspec.msgpack.encode


def variants(message, count):
    yield from spliced(encode(message), count)
    for tree in edited(msgspec.msgpack.decode(encode(message)), count):
        with suppress(OverflowError, UnicodeError):
            yield encode(tree)


@pytest.fixture
def group(caplog):
    with running_group(tiny_config(host_cache=2**22), "fuzzed") as group:
        before = group.run(PROMPT, 4)
        yield group
        after = group.run(PROMPT, 4)
        assert (after.tokens, after.cached_tokens) == (before.tokens, len(PROMPT))
        assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def ask(body, patience=20):
    """As a peer that knows the secret, on a connection of its own."""
    found, sock = find_group("fuzzed"), socket.socket()
    with closing(channel := Channel(sock)):
        sock.connect(tuple(found.ranks[0]))
        channel.greet(found.secret, True, deadline := time.monotonic() + patience)
        sock.sendall(len(body).to_bytes(4, "little") + body)
        return channel.receive(Message, deadline)


def call(message, answer):
    return msgspec.msgpack.decode(ask(encode(Call(encode(message)))).body, type=answer)


def test_calls(group):
    form = group.info.layout.format
    offers = call(ListOffers(form), list[Offer])
    spans = [(offer.hash, offer.lanes) for offer in offers]
    for message in (
        Borrow(form, 0.01, offers[0].parent, PROMPT[: B + 1], 0),
        Borrow(form, 0.01, spans=spans),
        GiveBack(1),
        ListOffers(form),
        Adopt(form, "gone", [Offer(bytes(16), offers[0].parent, 0, 9, 0.0, 1)], True, 0.05),
    ):
        calls = (encode(Call(body)) for body in variants(message, 100))
        assert outcomes(ask, calls, Refused)


def test_reads(group):
    form = group.info.layout.format
    spans = [(offer.hash, offer.lanes) for offer in call(ListOffers(form), list[Offer])]
    loan = call(Borrow(form, 60, spans=spans), Loan)
    for message in (Read(loan.milestone, loan.blocks[:2], 0, 3, 0, 1, 0.01), Stage(0.01)):
        assert outcomes(ask, variants(message, 250), (Refused, ConnectionError))


def test_a_gateways_frames():
    def read(data):
        reader = FrameReader(ToGroup)
        reader.feed(data)
        return [*iter(reader.next, None)]

    sound = frame(Submit(request(PROMPT, 2, logit_bias=((5, 1.0),)))) + frame(Cancel("é", 0))
    assert any(outcomes(read, spliced(sound, 3000), WireError))
