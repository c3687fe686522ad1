"""The rules by which groups join, and one version takes over from another."""

import pytest
from msgspec.structs import replace

from kvmesh.cluster.config.roles import Role
from kvmesh.cluster.model_files.served_model import ServedModel
from kvmesh.cluster.protocol.messages import GroupInfo, GroupState
from kvmesh.cluster.state import rollout
from kvmesh.cluster.state.directory import GroupListing
from tests.support.spans import layout_of

TEXT = (("config.json", "1"), ("tokenizer.json", "1"))


def group(name, weights, deployment="first", state=GroupState.READY, text=TEXT, **fields):
    layout = layout_of(block_size=16, fingerprint=weights)
    model = ServedModel.of("model", weights, text)
    info = GroupInfo(name, "", 0, "", model, layout, (), 1, 1, 1, 1, 1, "cpu", "float32", "")
    return GroupListing(name, state, 0, info, deployment, **fields)


def test_only_another_version_of_the_same_deployment_is_a_rival():
    own, old = group("b", "new", state=GroupState.STARTING), group("z", "old")
    others = [
        group("twin", "new"),
        group("earlier deployment", "old", "zeroth"),
        group("leaving", "old", state=GroupState.DRAINING),
        group("kept out", "third", state=GroupState.STARTING, refusal="it differs"),
        GroupListing("loading", GroupState.STARTING, 0, deployment="first"),
    ]
    assert rollout.rivals(own, [*others, old]) == [old]
    assert rollout.prevails(old, own)
    starting = replace(old, state=GroupState.STARTING)
    assert rollout.prevails(own, starting) and not rollout.prevails(starting, own)


def test_a_refusal_names_what_differs():
    served = group("a", "old").info
    assert "differs in the weights from" in rollout.refusal(group("b", "new").info, served)
    other = group("b", "old", text=(TEXT[0], ("tokenizer.json", "2"))).info
    assert f"{other.model.version}, which differs in tokenizer.json" in rollout.refusal(
        other, served
    )


@pytest.mark.parametrize("surge", [True, False])
@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_an_update_and_its_rollback_switch_once_each_with_half_the_groups(count, surge):
    groups, now = [group(f"g{n}", "old") for n in range(count)], 100.0
    for weights in ("new", "old"):
        served = []
        for number in range(count):
            if not surge:
                groups.pop(0)
            joining = group(f"{weights}{number}", weights, weights)
            since, before = rollout.takeover_time(joining, groups, now), list(groups)
            groups.append(replace(joining, serves_from=since))
            if before:  # nothing changes until every gateway has heard
                assert rollout.serving(groups, now + 2) == rollout.serving(before, now)
            now += 10
            if surge:
                groups.pop(0)
            served.append(rollout.serving(groups, now))
            assert sum(g.version == served[-1] for g in groups) >= count // 2
        switch = served.index(joining.version)
        assert served[switch:] == [joining.version] * (count - switch)


def test_prefill_groups_neither_bring_a_takeover_about_nor_delay_it():
    own, old = group("n", "new", "second", GroupState.STARTING), group("a", "old")
    prefill = {"role": Role.PREFILL, "serves_from": None}
    assert rollout.takeover_time(own, [old, group("p", "old", **prefill)], 100.0) > 100
    two_old = [old, group("b", "old"), group("q", "new", "second", **prefill)]
    assert rollout.takeover_time(own, two_old, 100.0) is None
