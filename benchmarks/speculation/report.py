"""The table of results. Each speed-up is the median of the rounds' own ratios."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from benchmarks.speculation.loads import Load
from benchmarks.speculation.outcome import Outcome
from benchmarks.spread import spread

_COLUMNS = (
    *("Load", "Drafts", "Tokens/s", "Without drafts", "Speed-up", "In decode"),
    *("Drafts accepted", "Output drafted", "Equal replies", "Right edits"),
)


@dataclass
class Row:
    """One arm on one load, and plain decoding in the same rounds."""

    load: Load
    arm: str
    plain: list[Outcome]
    rounds: list[Outcome] = field(default_factory=list)

    def cells(self) -> list[str]:
        pairs = list(zip(self.rounds, self.plain, strict=True))
        decode = [
            a.decode_rate / b.decode_rate for a, b in pairs if a.decode_rate and b.decode_rate
        ]
        replies = [reply for outcome in self.rounds for reply in outcome.replies]
        plain = [reply for outcome in self.plain for reply in outcome.replies]
        accepted = sum(reply.accepted for reply in replies)
        drafted = accepted + sum(reply.rejected for reply in replies)
        return [
            f"`{self.load.name}`",
            self.arm,
            f"{median(outcome.rate for outcome in self.rounds):.1f}",
            f"{median(outcome.rate for outcome in self.plain):.1f}",
            spread([a.rate / b.rate for a, b in pairs], 2),
            spread(decode, 2) if decode else "",
            f"{accepted / drafted:.0%}" if drafted else "",
            f"{accepted / sum(len(reply.tokens) for reply in replies):.0%}" if drafted else "",
            _tally([a.tokens == b.tokens for a, b in zip(replies, plain, strict=True)]),
            _tally(list(self._right_edits())),
        ]

    def _right_edits(self) -> Iterable[bool]:
        for run, outcome in enumerate(self.rounds):
            for talk, (reply, *_) in zip(self.load.talks(run), outcome.talks, strict=True):
                if talk.edited and reply.text and len(reply.tokens) < talk.output:
                    yield talk.is_right(reply.text)


def _tally(facts: Sequence[bool]) -> str:
    return f"{sum(facts)} of {len(facts)}" if facts else ""


def print_table(rows: Iterable[Row]) -> None:
    print("\n|", " | ".join(_COLUMNS), "|")
    print("|---" * len(_COLUMNS) + "|")
    for row in rows:
        print("|", " | ".join(row.cells()), "|", flush=True)
