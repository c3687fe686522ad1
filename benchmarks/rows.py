"""What drafts cost on a CPU: the time of a decode step of 1 to 32 tokens of one sequence.

    python -m benchmarks.rows [--model NAME] [--quantization int8] [--contexts 500 2000]

A step is the replayed forward pass and the output head, with no engine around them. All sizes,
contexts and instruction sets take turns, so a drifting machine treats them alike.
"""

import argparse
import time
from collections import defaultdict
from statistics import median

import torch

from benchmarks.cpu import machine
from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.distributed.collectives import SingleRank
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.batch import Batch
from kvmesh.worker.kernels.cpu import _native
from kvmesh.worker.kernels.cpu.kernels import CpuKernels
from kvmesh.worker.models import inspect_model, load_model
from kvmesh.worker.serve.cores import usable_cores

ROWS = (1, 2, 4, 8, 16, 32)
CHUNK = 512


class Sequence:
    """A model, and one sequence of `length` random tokens in its cache."""

    def __init__(self, config: ServeConfig, isa: str, threads: int, length: int) -> None:
        spec = inspect_model(config)
        kernels = CpuKernels(spec.dtype, threads, isa)
        topology = Topology(spec.family.num_hidden_layers, SingleRank())
        self.model = model = load_model(config, spec, kernels, topology, lambda _: None)[0]
        blocks = -(-length // config.block_size)
        widths = [max(ROWS) if lane.kind is LaneKind.STATE else blocks for lane in model.lanes]
        stores = [model.new_store(i, n + 1, config.block_size) for i, n in enumerate(widths)]
        self.tables = tuple(torch.tensor([range(1, n + 1), [0] * n]).int() for n in widths)
        self.forward = kernels.accelerate(
            lambda batch: model.forward(batch, stores), self.tables, max(ROWS)
        )
        self.tokens = torch.randint(len(model.vocab_range), (length,), dtype=torch.int32)
        started = time.perf_counter()
        for first in range(0, length, CHUNK):
            self.forward(self._chunk(first, min(length, first + CHUNK)))
        self.prefill_rate = length / (time.perf_counter() - started)

    def _chunk(self, first: int, end: int) -> Batch:
        positions = torch.arange(first, end, dtype=torch.int32)
        return Batch(
            token_ids=self.tokens[first:end],
            positions=positions,
            token_rows=positions * 0,
            query_starts=torch.tensor([0, end - first], dtype=torch.int32),
            context_lens=positions[-1:] + 1,
            rows=positions[:1] * 0,
            tables=self.tables,
            decodes=int(end - first == 1),
        )

    def time_step(self, context: int, rows: int) -> float:
        """In milliseconds."""
        starts = torch.arange(rows + 1, dtype=torch.int32)
        positions = context + starts[:-1]
        columns = self.tokens[context : context + rows], positions, positions + 1, positions * 0
        batch = Batch.of_decodes(columns, starts, self.tables)
        started = time.perf_counter()
        self.model.logits(self.forward(batch))
        return 1e3 * (time.perf_counter() - started)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--quantization", choices=["int8", "int4", "fp8"])
    parser.add_argument("--contexts", type=int, nargs="+", default=[500, 2000])
    runnable = _native.runnable_isas()
    parser.add_argument("--isas", nargs="+", choices=runnable, default=runnable[:1])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    torch.set_num_threads(1)
    config = ServeConfig(model=options.model, dtype="bfloat16", quantization=options.quantization)
    weights = options.quantization or "bfloat16"
    cores = machine.describe().partition(";")[0]
    print(f"{options.model} in {weights}, on {options.threads} of {cores}")
    length = max(options.contexts) + max(ROWS)
    sequences = {isa: Sequence(config, isa, options.threads, length) for isa in options.isas}
    times = defaultdict(list)
    for _ in range(1 + options.rounds):  # the first records the steps
        for context in options.contexts:
            for rows in ROWS:
                for isa, sequence in sequences.items():
                    times[isa, context, rows].append(sequence.time_step(context, rows))

    print("\nMilliseconds for a step of so many tokens: the median (and the least)\n")
    print(f"| Kernels | Context | {' | '.join(map(str, ROWS))} |\n{'|---' * (2 + len(ROWS))}|")
    for isa in sequences:
        for context in options.contexts:
            taken = (times[isa, context, rows][1:] for rows in ROWS)
            cells = " | ".join(f"{median(each):.1f} ({min(each):.1f})" for each in taken)
            print(f"| {isa.upper()} | {context:,} | {cells} |")
    print()
    for isa, sequence in sequences.items():
        print(f"{isa.upper()} read the prompt, once, at {sequence.prefill_rate:,.0f} tokens/s")


if __name__ == "__main__":
    main()
