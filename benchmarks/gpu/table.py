"""Turns the stages' samples into the speed table. A row whose samples are missing says so."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from benchmarks.gpu.plan import WEIGHTS, Plan


@dataclass(frozen=True)
class Row:
    load: str
    samples: list[float]
    unit: str
    peer: list[float]
    ratio: float | None  # to `yardstick`
    goal: float
    yardstick: str

    def cells(self) -> list[str]:
        if self.ratio is None:
            verdict = "not measured"
        else:
            verdict = f"{self.ratio:.2f}, {'met' if self.ratio >= self.goal else 'SHORT'}"
        figures = (_spread(samples, self.unit) for samples in (self.samples, self.peer))
        return [self.load, *figures, f"{self.goal:g} × {self.yardstick}", verdict]


def _spread(samples: list[float], unit: str) -> str:
    if not samples:
        return "-"
    return f"{median(samples):,.0f} {unit} ({min(samples):,.0f} to {max(samples):,.0f})"


def speed_table(plan: Plan, samples: Mapping[str, list[float]]) -> str:
    def ratio(top: str, bottom: str, factor: float = 1.0) -> float | None:
        if top not in samples or bottom not in samples:
            return None
        return factor * median(samples[top]) / median(samples[bottom])

    def engine_row(name: str, load: str, limit: str, cost: float, goal: float) -> Row:
        """`cost` is a token's share of `limit`'s unit."""
        ours, theirs = (samples.get(f"{who} {name}", []) for who in ("engine", "peer"))
        share = ratio(f"engine {name}", limit, cost)
        return Row(load, ours, "tokens/s", theirs, share, goal, f"the {limit}")

    def beside(name: str, users: str, load: str, goal: float) -> Row:
        ours = f"engine {name} {users}"
        gain = ratio(ours, f"engine {users}")
        return Row(load, samples.get(ours, []), "tokens/s", [], gain, goal, "plain decode")

    def overlap_row(users: str) -> Row:
        without = f"engine no overlap {users}"
        load, gain = "the same, with one step in flight", ratio(f"engine {users}", without)
        return Row(load, samples.get(without, []), "tokens/s", [], gain, 1.05, "that, with two")

    def attention_row(
        name: str, load: str, to_goal: float | None, goal: float, yardstick: str
    ) -> Row:
        times = [1e6 / rate for rate in samples.get(f"attention {name}", [])]
        title = f"a layer's attention, {plan.long_users} users at {plan.long_context:,}, {load}"
        return Row(title, times, "µs", [], to_goal, goal, yardstick)

    def reading_row(kv: str, load: str) -> Row:
        read = plan.long_users * plan.long_context * plan.shape.attention_bytes(kv)
        share = ratio(f"attention {kv}", "bandwidth", read)
        return attention_row(kv, load, share, 0.8, "the bandwidth")

    def product_row(code: str, tokens: int, goal: float) -> Row:
        name = f"product {code} {tokens}"
        times = [1e6 / rate for rate in samples.get(name, [])]
        load = f"a feed-forward's product by {code} weights, {tokens:,} at once"
        return Row(load, times, "µs", [], ratio(name, f"product plain {tokens}"), goal, "16 bits")

    def speculation_row(name: str, count: int, load: str, goal: float) -> Row:
        ours = f"speculation {name} {count}"
        gain = ratio(ours, f"speculation off {count}")
        title = f"ngram, {count} user{'s' * (count > 1)}, {load}"
        return Row(title, samples.get(ours, []), "tokens/s", [], gain, goal, "no speculation")

    shape, users, context, prefill = plan.shape, plan.users, plan.context, plan.prefill
    single, batch = (shape.decode_bytes(count, context) / count for count in (1, users))
    operations = shape.prefill_operations(prefill) / prefill
    rows = [
        engine_row("single", "decode, 1 user", "bandwidth", single, 0.85),
        beside("sampled", "single", "the same, with temperature and top-p", 0.97),
        beside("fp8 weights", "single", "the same, with fp8 weights", 1.6),
        beside("int4 weights", "single", "the same, with int4 weights", 2.2),
        overlap_row("single"),
        engine_row("batch", f"decode, {users} users at {context:,}", "bandwidth", batch, 0.8),
        beside("sampled", "batch", "the same, with temperature and top-p", 0.97),
        beside("fp8 weights", "batch", "the same, with fp8 weights", 1.0),
        beside("int4 weights", "batch", "the same, with int4 weights", 1.0),
        beside("int8 kv", "batch", "the same, with int8 KV", 1.3),
        beside("fp8 kv", "batch", "the same, with fp8 KV", 1.3),
        beside("shared", "batch", f"the same, with {plan.shared_context:,} tokens shared", 1.3),
        beside("adapters", "batch", "the same, on 8 adapters of rank 16", 0.85),
        overlap_row("batch"),
        *(speculation_row("ngram", n, "nothing repeats", 0.95) for n in plan.speculating_users),
        *(
            speculation_row("predicted", n, "every draft right", 2.5 if n == 1 else 1.0)
            for n in plan.speculating_users[:-1]
        ),
        reading_row("auto", "16-bit KV"),
        reading_row("int8", "int8 KV"),
        reading_row("fp8", "fp8 KV"),
        attention_row(
            "shared",
            "all shared",
            ratio("attention shared", "attention auto"),
            5,
            "the speed with none",
        ),
        engine_row("prefill", f"prefill of {prefill:,}", "matrix rate", operations, 0.7),
        *(product_row(code, 1, 2.5 if code.endswith("4") else 1.5) for code in WEIGHTS),
        *(product_row(code, prefill, 0.9 if code.endswith("4") else 1.2) for code in WEIGHTS),
        Row(
            f"{users} users through the gateway",
            samples.get("gateway batch", []),
            "tokens/s",
            [],
            ratio("gateway batch", "engine batch"),
            0.9,
            "the bare engine",
        ),
        Row(
            f"first token, {plan.restored:,} restored from the host",
            [1000 * each for each in samples.get("restore", [])],
            "ms",
            [],
            ratio("recompute", "restore"),
            5,
            "the speed of recompute",
        ),
    ]
    limits = (
        f"{name}: {_spread([each / 1e9 for each in samples.get(name, [])], unit)}"
        for name, unit in (("bandwidth", "GB/s"), ("matrix rate", "GFLOP/s"))
    )
    lines = [["Load", "kvmesh", "transformers", "Goal", "Ratio"], ["---"] * 5]
    lines += [row.cells() for row in rows]
    return "\n".join([*limits, "", *(f"| {' | '.join(line)} |" for line in lines)])
