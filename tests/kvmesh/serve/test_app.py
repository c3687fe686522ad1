"""What the Serve application hands to its groups."""

from ray import cloudpickle

from kvmesh.cluster.config.group import GroupSettings
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.serve.app import bind
from kvmesh.serve.resources import Capacity, Resources


def test_groups_get_their_own_settings_and_no_others(monkeypatch):
    config = ServeConfig(
        api_key="the-api-key",
        admin_key="the-admin-key",
        host="the.host",
        routing_policy="lmetric",
        allowed_origins=["https://the.origin"],
        max_replicas=3,
        dtype="bf16",
        hf_overrides={"rope_theta": 1e6},
        disk_cache="/the/cache",
    )
    bound = []
    monkeypatch.setattr("ray.serve.Deployment.bind", lambda _, *args: bound.append(args))
    bind(config, Capacity(Resources(4), Resources(4)))
    (spec,), for_gateways = bound

    assert type(spec.config) is GroupSettings
    assert dict(spec.config).items() <= dict(config).items()
    assert spec.most_groups == 3
    for word in (b"the-api-key", b"the-admin-key", b"the.host", b"lmetric", b"the.origin"):
        assert word in cloudpickle.dumps(for_gateways)
        assert word not in cloudpickle.dumps(spec)


def test_prefill_groups_have_their_own_shape_and_share_the_nodes_with_the_others(monkeypatch):
    config = ServeConfig(replicas=2, max_prefill_replicas=3, prefill_tensor_parallel_size=2)
    bound = {}
    monkeypatch.setattr(
        "ray.serve.Deployment.bind", lambda own, *args: bound.setdefault(own.name, args)
    )
    bind(config, Capacity(Resources(4), Resources(4)))
    (plain,), (prefill,) = bound["Group"], bound["PrefillGroup"]

    assert (plain.role, plain.config.group_size, plain.most_groups) == ("both", 1, 8)
    assert (prefill.role, prefill.config.group_size, prefill.most_groups) == ("prefill", 2, 4)
