"""Runs a model with no engine around it: ranks as threads, and batches built by hand."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import accumulate

import torch
import torch.distributed as dist

from kvmesh.cluster.cache.layout import LaneKind
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.worker.distributed.collectives import SingleRank, TorchCollectives
from kvmesh.worker.distributed.topology import Topology
from kvmesh.worker.kernels.batch import Batch, Feeds
from kvmesh.worker.kernels.select import select_kernels
from kvmesh.worker.models import inspect_model
from kvmesh.worker.models.speculation import inspect_speculation, load_drafted

CPU = torch.device("cpu")
BLOCK = 16
VOCAB = 301  # divides by neither 2 nor 3


def random_tokens(count, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(3, VOCAB) for _ in range(count)]


def edited_copy(folder, parent, fields=None, without=()):
    """A copy of a checkpoint under `parent`, with config fields dropped and then set."""
    copy = shutil.copytree(folder, parent / "copy")
    config = json.loads((copy / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (copy / "config.json").write_text(json.dumps(kept | (fields or {})))
    return copy


def load(folder, collectives=None, kernels="torch", **options):
    """(model, fingerprint)"""
    collectives = collectives or SingleRank()
    config = ServeConfig(model=str(folder), tensor_parallel_size=collectives.size, **options)
    spec = inspect_model(config)
    back_end = select_kernels(CPU, spec.dtype, 1, kernels)
    expert = collectives if config.enable_expert_parallel else SingleRank()
    topology = Topology(spec.family.num_hidden_layers, collectives, expert=expert)
    speculation = inspect_speculation(config, spec, "cpu")
    return load_drafted(config, spec, speculation, back_end, topology, lambda _: None)


def on_ranks(size, work):
    """[work(collectives) for each rank]"""
    if size == 1:
        return [work(SingleRank())]
    store = dist.HashStore()

    def join(rank):
        return TorchCollectives(store, rank, size, CPU, "127.0.0.1", 60)

    with ExitStack() as stack, ThreadPoolExecutor(size) as pool:
        ranks = [stack.enter_context(closing(rank)) for rank in pool.map(join, range(size))]
        return list(pool.map(work, ranks))


def make_batch(chunks, tables, token_ids=None):
    """`chunks` holds (row, tokens cached, new tokens) for each sequence, single tokens first."""
    rows, cached, lengths = torch.tensor(chunks).T
    positions = torch.cat([torch.arange(start, start + count) for _, start, count in chunks])

    def place(values):
        return values.to(tables[0].device, torch.int32).contiguous()

    return Batch(
        token_ids=place(positions * 0 if token_ids is None else token_ids),
        positions=place(positions),
        token_rows=place(rows.repeat_interleave(lengths)),
        query_starts=place(torch.cat([lengths[:1] * 0, lengths.cumsum(0)])),
        context_lens=place(cached + lengths),
        rows=place(rows),
        tables=tables,
        decodes=int((lengths == 1).sum()),
        known=Feeds(*zip(*chunks, strict=True)),
    )


class Stepper:
    """Feeds a few sequences to a model, through scattered slots that start out as NaN."""

    def __init__(self, model, sequences):
        self.model, self.sequences = model, sequences
        self.done = [0] * len(sequences)
        self.stores, self.tables = [], []
        for lane, rule in enumerate(model.lanes):
            width = 1 if rule.kind is LaneKind.STATE else -(-max(map(len, sequences)) // BLOCK)
            count = len(sequences) * width
            order = 1 + torch.randperm(count, generator=torch.Generator().manual_seed(lane))
            store = model.new_store(lane, count + 1, BLOCK)
            store.write(order, [torch.full_like(part, torch.nan) for part in store.read(order)])
            self.stores.append(store)
            self.tables.append(torch.cat([order, order.new_zeros(width)]).view(-1, width).int())

    def batch(self, counts):
        """The next `counts[row]` tokens of each sequence."""
        rows = sorted((row for row, count in enumerate(counts) if count), key=counts.__getitem__)
        places = [(row, self.done[row] + i) for row in rows for i in range(counts[row])]
        lengths = [counts[row] for row in rows]
        for row in rows:
            self.done[row] += counts[row]

        def ints(values):
            return torch.tensor(list(values), dtype=torch.int32)

        return Batch(
            token_ids=ints(self.sequences[row][position] for row, position in places),
            positions=ints(position for _, position in places),
            token_rows=ints(row for row, _ in places),
            query_starts=ints(accumulate(lengths, initial=0)),
            context_lens=ints(self.done[row] for row in rows),
            rows=ints(rows),
            tables=tuple(self.tables),
            decodes=lengths.count(1),
        )

    def step(self, counts):
        """Run such a batch: {row: this rank's logits for its tokens}."""
        batch = self.batch(counts)
        rows, lengths = batch.rows.tolist(), batch.query_starts.diff().tolist()
        logits = self.model.logits(self.model.forward(batch, self.stores)).float().clone()
        return dict(zip(rows, logits.split(lengths), strict=True))


def model_logprobs(folder, sequences, ranks=1, chunks=(4096,), **options):
    """Each sequence's [tokens, vocabulary]. Sequence i steps by chunks[i], chunks[i + 1], ..."""

    def work(collectives):
        stepper = Stepper(load(folder, collectives, **options)[0], sequences)
        logits, turn = [[] for _ in sequences], 0
        while any(left := [len(s) - done for s, done in zip(sequences, stepper.done, strict=True)]):
            counts = [min(n, chunks[(turn + row) % len(chunks)]) for row, n in enumerate(left)]
            for row, part in stepper.step(counts).items():
                logits[row].append(part)
            turn += 1
        return [torch.cat(parts) for parts in logits]

    by_rank = on_ranks(ranks, work)
    return [torch.cat(shards, 1).log_softmax(-1) for shards in zip(*by_rank, strict=True)]
