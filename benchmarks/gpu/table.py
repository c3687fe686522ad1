"""Turns the stages' samples into the speed table. A row whose samples are missing says so."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median

from benchmarks.gpu.plan import Plan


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

    shape, users, context, prefill = plan.shape, plan.users, plan.context, plan.prefill
    single, batch = (shape.decode_bytes(count, context) / count for count in (1, users))
    operations = shape.prefill_operations(prefill) / prefill
    rows = [
        engine_row("single", "decode, 1 user", "bandwidth", single, 0.75),
        engine_row("batch", f"decode, {users} users at {context:,}", "bandwidth", batch, 0.7),
        engine_row("prefill", f"prefill of {prefill:,}", "matrix rate", operations, 0.65),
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
