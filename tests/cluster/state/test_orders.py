import random

import pytest
from msgspec.structs import replace

from kvmesh.cluster.protocol.messages import GroupState
from kvmesh.cluster.state.directory import GroupListing
from kvmesh.cluster.state.orders import Orders, Standing, Weights, has_turn, is_behind


@pytest.mark.parametrize(("count", "at_once"), [(1, 1), (2, 1), (7, 1), (12, 3)])
def test_groups_take_turns_in_whatever_order_they_look(count, at_once):
    chance, orders, most = random.Random(count), Orders(Weights("new")), 0
    groups = [GroupListing(f"g{n}", GroupState.READY, 0) for n in range(count)]
    for _ in range(100 * count):
        own = groups[place := chance.randrange(count)]
        if own.standing.turning and chance.random() < 0.2:
            groups[place] = replace(own, state=GroupState.READY, standing=Standing("new"))
        elif (
            is_behind(own, orders)
            and own.state is GroupState.READY
            and has_turn(own, groups, orders)
        ):
            groups[place] = replace(own, state=GroupState.DRAINING, standing=Standing(turning=True))
        most = max(most, sum(group.standing.turning for group in groups))
    assert most == at_once and not any(is_behind(group, orders) for group in groups)
