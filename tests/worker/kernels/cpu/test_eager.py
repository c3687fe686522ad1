import pytest
import torch

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.model_files.watched import ModelFiles
from kvmesh.worker.distributed.axes import Axes
from kvmesh.worker.distributed.placement import RankPlacement
from kvmesh.worker.rank.assembly import assemble
from tests.support.checkpoints import tiny_checkpoint
from tests.support.cpu import CpuKernels


@pytest.mark.parametrize("eager", [False, True])
def test_enforce_eager_keeps_the_tuned_kernels_and_turns_replay_off(eager):
    config = ServeConfig(model=str(tiny_checkpoint()), kv_cache_tokens=256, enforce_eager=eager)
    placement = RankPlacement("group", 0, 1, "node", "127.0.0.1", "cpu", threads=1)
    assembly = assemble(
        config, ModelFiles(config), placement, torch.device("cpu"), 1, Axes(), lambda _: None
    )
    assert isinstance(assembly.kernels, CpuKernels)
    assert hasattr(assembly.forward, "replays") is not eager
