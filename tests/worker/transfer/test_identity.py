"""A rank refuses any shard that is not its own, from wherever it comes, and computes instead."""

import pytest
from msgspec.structs import replace

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRankIdentity
from kvmesh.worker.transfer.supplier import Supplier
from kvmesh.worker.transfer.tiers.disk import piece
from kvmesh.worker.transfer.tiers.host import HostTier
from tests.support.engine import B, assert_like_transformers, tiny_config, tokens
from tests.support.groups import running_group
from tests.worker.transfer.test_disk import serve
from tests.worker.transfer.test_tiers import push_out
from tests.worker.transfer.test_transports import needs_nixl

PROMPT = tokens(0, 3 * B)
NIXL = {"kv_transport": "nixl"}


def relabelled(**changes):
    def lie(ask, rank, read):
        shipment, views = ask(rank, read)
        labels = [replace(label, **changes) for label in shipment.labels]
        return replace(shipment, labels=labels), views

    return lie


def another_head(ask, rank, read):
    """Of three ranks with a head each, the next one answers, with its own."""
    other = (rank + 1) % 3
    return ask(other, replace(read, first_head=other, stop_head=other + 1))


def one_block_for_all(ask, rank, read):
    labels = ask(rank, read)[0].labels
    shipment, views = ask(rank, replace(read, blocks=read.blocks[:1]))
    return replace(shipment, labels=labels), views


def another_type(ask, rank, read):
    shipment, views = ask(rank, read)
    return replace(shipment, parts=[("torch.int32", shape) for _, shape in shipment.parts]), views


LIES = {
    "its first_head is": another_head,
    "this rank has the heads": lambda ask, rank, read: ask((rank + 1) % 3, read),
    "its span is": lambda ask, rank, read: ask(rank, replace(read, blocks=read.blocks[::-1])),
    "its bytes have the shape": one_block_for_all,
    "torch.int32": another_type,
    "its lane is": relabelled(lane=1),
    "its layers is": relabelled(layers=(1, 0)),
    "its format is": relabelled(format=CacheFormat("another", B)),
    "are not those of": relabelled(owner=CacheRankIdentity(None, 1, None, 2)),
    "this rank has the layers": lambda ask, rank, read: ask(rank, replace(read, stop_layer=3)),
    "the layers (0, 1) are not those of": relabelled(owner=CacheRankIdentity(1, 0, None, 1)),
}


@pytest.mark.parametrize(
    ("pullers", "options"),
    [(1, {}), (2, {}), (2, {"kernels": "torch"}), pytest.param(1, NIXL, marks=needs_nixl)],
    ids=["in place", "in place to 2", "staged", "nixl"],
)
def test_a_peer_that_answers_wrongly_costs_only_time(pullers, options, monkeypatch, caplog):
    real, lie, suppliers = Supplier.supply, None, {}

    def note(self, storage, milestones, init=Supplier.__init__):
        init(self, storage, milestones)
        if storage.shard.layout.ranks == 3:
            suppliers[storage.shard.identity.tensor_parallel_rank] = self

    def supply(self, read, buffer, deadline):
        def ask(rank, read):
            return real(suppliers[rank], read, buffer, deadline)

        if lie and read.blocks[0].lane == 0:
            return lie(ask, read.first_head, read)
        return real(self, read, buffer, deadline)

    monkeypatch.setattr(Supplier, "__init__", note)
    monkeypatch.setattr(Supplier, "supply", supply)
    config = tiny_config(tensor_parallel_size=pullers, **options)
    with (
        running_group(tiny_config(tensor_parallel_size=3, **options), "a") as a,
        running_group(config) as b,
    ):
        for seed, (complaint, lie) in enumerate([*LIES.items(), ("", None)]):
            a.run(prompt := tokens(seed, 3 * B))
            caplog.clear()
            result = b.run(prompt, 2, logprobs=1, pull_from="a")
            assert result.cached_tokens == (0 if lie else len(prompt)), complaint
            assert complaint in caplog.text
            assert_like_transformers(config.model, prompt, result)


@pytest.mark.parametrize(("writers", "readers"), [(1, 1), (2, 3)])
@pytest.mark.parametrize(
    "cut", [(slice(1),), (slice(None), slice(1)), (..., slice(1), slice(None))]
)
def test_a_piece_with_less_than_its_header_says_is_replaced(
    writers, readers, cut, tmp_path, monkeypatch, caplog
):
    """Too few heads, layers or tokens, under a checksum that is right."""
    real = piece.encode

    def encode_less(metadata, parts):
        wrong = (metadata["start"], metadata["lane"], metadata["heads"][0]) == (
            str(2 * B),
            "0",
            "0",
        )
        return real(metadata, [part[cut] for part in parts] if wrong else parts)

    with monkeypatch.context() as patch:
        patch.setattr(piece, "encode", encode_less)
        serve(tmp_path, [PROMPT], tensor_parallel_size=writers)
    assert serve(tmp_path, [PROMPT], tensor_parallel_size=readers) == [2 * B]
    assert "its tensors have the shape" in caplog.text
    assert serve(tmp_path, [PROMPT], tensor_parallel_size=readers) == [len(PROMPT)]


def test_a_host_slot_that_holds_another_span_is_refused(monkeypatch, caplog):
    real = HostTier.read

    def read_next_door(self, blocks, device):
        moved = [replace(block, slot=block.slot + 1) for block in blocks]
        return real(self, moved, device)

    config = tiny_config(kv_cache_tokens=8 * B, host_cache=2**20, tensor_parallel_size=2)
    with running_group(config) as group:
        group.run(PROMPT)
        push_out(group)
        monkeypatch.setattr(HostTier, "read", read_next_door)
        result = group.run(PROMPT, 2, logprobs=1)
    assert result.cached_tokens == 0
    assert "its span is" in caplog.text
    assert_like_transformers(config.model, PROMPT, result)
