import pytest

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.errors import StartupError
from kvmesh.serve.resources import Capacity, Resources, bundles_of, fit


def fixed(cpus, gpus, free_gpus=None, serving=False):
    free = Resources(cpus, gpus if free_gpus is None else free_gpus)
    return Capacity(Resources(cpus, gpus), free, serving=serving)


def test_the_device_follows_the_cluster():
    assert fit(ServeConfig(), fixed(2, 0)).device == "cpu"
    assert fit(ServeConfig(), fixed(2, 1)).device == "cuda"
    assert fit(ServeConfig(device="cpu"), fixed(2, 1)).rank.gpus == 0


def test_cpu_ranks_share_a_fixed_cluster_and_make_a_growing_one_grow():
    config = ServeConfig(replicas=2, tensor_parallel_size=2)
    assert 4 * fit(config, fixed(2, 0)).rank.cpus < 1
    assert fit(config, Capacity(Resources(2), Resources(2), grows=True)).rank.cpus == 1


def test_a_growing_cluster_is_trusted_to_add_gpus():
    head_only = Capacity(Resources(), Resources(), grows=True)
    assert fit(ServeConfig(device="cuda"), head_only).rank.gpus == 1


@pytest.mark.parametrize(
    ("settings", "capacity", "words"),
    [
        ({"device": "cuda"}, fixed(2, 0), "GPUs.* need 1 × 1, .* can give 0"),
        (
            {"replicas": 3, "tensor_parallel_size": 2},
            fixed(8, 4),
            "GPUs.* need 6 × 1, .* can give 4",
        ),
        ({"replicas": 3, "gpus_per_rank": 0.6}, fixed(8, 2), "GPUs"),
        ({"tensor_parallel_size": 2}, fixed(8, 2, free_gpus=1), "can give 1"),
        ({"tensor_parallel_size": 2, "gpus_per_rank": 0.5}, fixed(8, 2), "a GPU each"),
        ({"prefill_replicas": 2, "prefill_tensor_parallel_size": 2}, fixed(8, 4), "need 5 × 1"),
        (
            {"prefill_replicas": 1, "prefill_tensor_parallel_size": 2, "gpus_per_rank": 0.5},
            fixed(8, 2),
            "a GPU each",
        ),
        ({"cpus_per_rank": 4}, fixed(2, 0), "CPUs.* need 1 × 4, .* can give 2"),
    ],
)
def test_groups_that_could_never_be_placed_are_refused(settings, capacity, words):
    with pytest.raises(StartupError, match=words):
        fit(ServeConfig(**settings), capacity)


def test_a_stage_is_one_bundle_and_must_fit_a_node():
    config, rank = ServeConfig(tensor_parallel_size=3, pipeline_parallel_size=2), Resources(1, 0.6)
    assert bundles_of(config, rank) == [{"CPU": 3, "GPU": 3}] * 2
    assert bundles_of(ServeConfig(tensor_parallel_size=3), rank) == [{"CPU": 1, "GPU": 0.6}] * 3
    all_gpus = Resources(24, 6)
    assert fit(config, Capacity(all_gpus, all_gpus, nodes=(Resources(12, 3),) * 2))
    with pytest.raises(StartupError, match=r"on one node.* from 1 to 2"):
        fit(config, Capacity(all_gpus, all_gpus, nodes=(Resources(8, 2),) * 3))


def test_fractions_of_a_gpu_fit():
    assert fit(ServeConfig(replicas=10, gpus_per_rank=0.1), fixed(8, 1)).rank.gpus == 0.1


def test_an_update_overlaps_groups_only_where_there_is_room():
    config = ServeConfig(tensor_parallel_size=2)
    assert fit(config, fixed(8, 4, free_gpus=2)).spare_group
    assert not fit(config, fixed(8, 4, free_gpus=1, serving=True)).spare_group
