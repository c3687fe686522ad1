"""Settles which of a GPU's tuned kernels a group uses: those that work on all its ranks.

Ranks must not differ. They would pad their steps to other sizes, or choose other experts.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import msgspec

from kvmesh.worker.distributed.consensus import Consensus
from kvmesh.worker.kernels.faults import disagreement, fault_of
from kvmesh.worker.kernels.interface import Checked, Kernels, Sized
from kvmesh.worker.rank.trial_steps import TrialSteps

log = logging.getLogger("kvmesh.group")

Faults = Mapping[str, str]  # why plain torch takes the place of each of these kernels
_SAMPLING, _GRAPHS = "sampling", "graphs"
_REPLAY_TOLERANCE = 0.05  # cuBLAS and NCCL may add in another order in a recording


@dataclass(frozen=True)
class Verdict:
    faults: Faults
    fused_sampling: bool
    replays: bool
    description: str
    plain_attention: bool


def find_faults(
    kernels: Kernels,
    new_trial: Callable[[], TrialSteps],
    consensus: Consensus,
    eager: bool,
    progress: Callable[[str], None],
) -> Faults:
    """Collective."""
    if not isinstance(kernels, Checked):
        return {}
    trial = new_trial()

    def tell(name: str) -> None:  # a compiler that crashes leaves no other trace of the kernel
        progress(f"compiling and checking the kernel {name}")

    def shared(own: Mapping[str, str | None]) -> dict[str, str]:
        texts = consensus.texts(msgspec.json.encode(own).decode())
        found: dict[str, str] = {}
        for rank, text in enumerate(texts):
            for name, fault in msgspec.json.decode(text).items():
                if fault:
                    found.setdefault(name, f"on rank {rank} {fault}")
        return found

    limits, device = trial.limits, kernels.device
    own = kernels.find_faults(trial.smallest, limits.step_tokens, limits.max_model_len, tell)
    faults = shared(own)
    recordable = kernels.fall_back(faults)
    tell(_SAMPLING)
    faults |= shared({_SAMPLING: fault_of(_SAMPLING, device, partial(_sample, kernels, trial))})
    if eager or not recordable:
        return faults
    tell(_GRAPHS)
    (step, change), replays = trial.standing(), list[Sized]()

    def record() -> None:
        replays.append(kernels.record(lambda _: step().flatten()[None], 1))

    def compare() -> str | None:
        change()
        expected = step().flatten()[None].clone()
        return disagreement(replays[0](1), expected, _REPLAY_TOLERANCE)

    # A replay waits for every rank's, so all must first have their recordings.
    failed = shared({_GRAPHS: fault_of(_GRAPHS, device, record)})
    return faults | (failed or shared({_GRAPHS: fault_of(_GRAPHS, device, compare)}))


def _sample(kernels: Kernels, trial: TrialSteps) -> str | None:
    from kvmesh.worker.sampling.self_check import compare_samples  # it needs Triton

    if not trial.topology.predicts:
        return None
    sizes = trial.model.vocab_size, trial.topology.tensor.size
    return compare_samples(*sizes, kernels.activation_dtype, kernels.device)


def apply_faults(kernels: Kernels, faults: Faults, eager: bool) -> Verdict:
    if not isinstance(kernels, Checked):
        return Verdict(faults, False, not eager, kernels.description, True)
    recordable = kernels.fall_back(faults.keys() - {_SAMPLING, _GRAPHS})
    replays = recordable and not eager and _GRAPHS not in faults
    words = kernels.description + (", with CUDA graphs for decode" if replays else ", no graphs")
    plain_attention = bool(faults.keys() & {"attention", "latent_attention"})
    if faults:
        words += f" (failed the self-check: {', '.join(faults)})"
    return Verdict(faults, _SAMPLING not in faults, replays, words, plain_attention)


def warn_of(faults: Faults) -> None:
    for name, fault in faults.items():
        if name == _GRAPHS:
            log.warning("steps run without CUDA graphs, and so more slowly: %s", fault)
        else:
            log.warning("plain torch, which is slower, replaces the kernel %s: %s", name, fault)
