"""A rank's place gives its layers and its identity, as the index and the model know them."""

from types import SimpleNamespace

import pytest

from kvmesh.cluster.cache.format import CacheFormat
from kvmesh.cluster.cache.identity import CacheRankIdentity
from kvmesh.cluster.cache.layout import CacheLayout
from kvmesh.worker.distributed.topology import Topology
from tests.support.models import on_ranks


def axis(rank, size):
    return SimpleNamespace(rank=rank, size=size)


@pytest.mark.parametrize("size", [1, 3])
def test_tensor_ranks_hold_every_layer_under_the_identities_that_the_index_derives(size):
    topologies = on_ranks(size, lambda tensor: Topology(5, tensor))
    layout = CacheLayout(CacheFormat("weights", 16), (), size)
    assert [each.identity for each in topologies] == [layout.rank_identity(r) for r in range(size)]
    assert all(each.layers == range(5) for each in topologies)
    assert [unit for each in topologies for unit in each.share(10)] == list(range(10))


def test_stages_divide_the_layers_and_name_their_coordinates():
    stages = [Topology(5, axis(1, 2), axis(stage, 2), axis(1, 2), (3,)) for stage in range(2)]
    assert [each.layers for each in stages] == [range(3), range(3, 5)]
    assert [(each.embeds, each.predicts) for each in stages] == [(True, False), (False, True)]
    assert stages[1].identity == CacheRankIdentity(1, 1, 1, 2)
    layout = CacheLayout(CacheFormat("weights", 16), (), 4, (3,), expert_parallel=True)
    assert [each.identity for each in stages] == [layout.rank_identity(rank) for rank in (3, 1)]
