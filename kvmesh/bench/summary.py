"""A run's figures, and their table."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from rich.console import Console
from rich.table import Table

from kvmesh.bench.client import Measurement

_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Spread:
    """Seconds."""

    mean: float
    p50: float
    p90: float
    p99: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread | None":
        if not values:
            return None
        return cls(float(np.mean(values)), *np.percentile(values, [50, 90, 99]).tolist())


@dataclass(frozen=True)
class Summary:
    """Times, throughput and hits count the completed requests only."""

    requests: int
    completed: int
    failed: int
    refused: int
    seconds: float
    requests_per_second: float
    prompt_tokens_per_second: float
    output_tokens_per_second: float
    hit_rate: float | None  # None if the server reports no cached tokens
    first_token: Spread | None
    inter_token: Spread | None  # between pieces of a stream, which may hold several tokens
    per_token: Spread | None  # each request's mean after its first token
    groups: dict[str, int]  # requests that each served
    errors: dict[str, int]  # most frequent first
    models: dict[str, int]  # requests that each completed

    @classmethod
    def of(cls, samples: Sequence[Measurement]) -> "Summary":
        good = [sample for sample in samples if sample.error is None]
        refused = sum(sample.refused for sample in samples)
        seconds = max(sample.ended for sample in samples)
        prompt_tokens = sum(sample.prompt_tokens for sample in good)
        cached = [sample.cached_tokens for sample in good if sample.cached_tokens is not None]
        longer = [sample for sample in good if sample.output_tokens > 1]
        return cls(
            requests=len(samples),
            completed=len(good),
            failed=len(samples) - len(good) - refused,
            refused=refused,
            seconds=seconds,
            requests_per_second=len(good) / seconds,
            prompt_tokens_per_second=prompt_tokens / seconds,
            output_tokens_per_second=sum(sample.output_tokens for sample in good) / seconds,
            hit_rate=sum(cached) / prompt_tokens if cached and prompt_tokens else None,
            first_token=Spread.of([sample.chunks[0] - sample.sent for sample in good]),
            inter_token=Spread.of([b - a for sample in good for a, b in pairwise(sample.chunks)]),
            per_token=Spread.of(
                [(s.chunks[-1] - s.chunks[0]) / (s.output_tokens - 1) for s in longer]
            ),
            groups=dict(Counter(sample.group for sample in good if sample.group)),
            errors=dict(Counter(sample.error for sample in samples if sample.error).most_common()),
            models=dict(Counter(sample.model for sample in good)),
        )

    def print(self, console: Console) -> None:
        """The console must not read markup: errors and group names are the server's text."""
        times = Table("Milliseconds", box=None, pad_edge=False)
        for heading in ("mean", "p50", "p90", "p99"):
            times.add_column(heading, justify="right")
        for name, spread in (
            ("First token", self.first_token),
            ("Between chunks", self.inter_token),
            ("Per later token", self.per_token),
        ):
            if spread:
                figures = (spread.mean, spread.p50, spread.p90, spread.p99)
                times.add_row(name, *(f"{1000 * seconds:,.1f}" for seconds in figures))

        totals = Table(box=None, pad_edge=False, show_header=False)
        totals.add_row(
            "Requests",
            f"{self.completed:,} completed, {self.failed:,} failed, {self.refused:,} refused, "
            f"in {self.seconds:,.1f} s",
        )
        totals.add_row(
            "Each second",
            f"{self.requests_per_second:,.2f} requests, {self.prompt_tokens_per_second:,.0f} "
            f"prompt tokens, {self.output_tokens_per_second:,.0f} output tokens",
        )
        hits = "not reported by the server" if self.hit_rate is None else f"{self.hit_rate:.1%}"
        totals.add_row("Hit rate", hits)
        if self.groups:
            totals.add_row("Groups", ", ".join(f"{g}: {n}" for g, n in sorted(self.groups.items())))
        if len(self.models) > 1:
            totals.add_row("Models", ", ".join(f"{m}: {n}" for m, n in sorted(self.models.items())))
        for error, count in list(self.errors.items())[:_ERRORS_SHOWN]:
            totals.add_row(f"Error ({count}×)", error)
        console.print(totals)
        if times.rows:
            console.line()
            console.print(times)
