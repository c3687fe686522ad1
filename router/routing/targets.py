"""How soon a request's tokens are due, and how late a group may run before requests are refused."""

from dataclasses import astuple, dataclass

from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.router.routing.speeds import Speeds

# No accepted request waits this many times its target for a first token.
BOUND = 5.0
LAST_RESORT = 3.5  # times its target, which leaves time to make room within that bound
# A group is full if it would miss a deadline by this many times a short prompt's target. Under the
# order of deadlines all are about equally late, so one margin serves prompts of every length.
_FULL = 2.5
# The default targets suit a group that is this fast, and grow in proportion on a slower one.
_USUAL_PREFILL = 35_000.0
_USUAL_STEP = 0.025
# The default for a token leaves time for this many prompt tokens, since small steps are wasteful.
_STEP_TOKENS = 640
_DRIFT = 2.0  # the factor by which the speeds must change before the targets follow


@dataclass(frozen=True, slots=True)
class Targets:
    """All in seconds."""

    first_token: float = 1.0
    prompt_token: float = 1e-4
    token: float = 0.2

    def for_prompt(self, tokens: int) -> float:
        return self.first_token + self.prompt_token * tokens

    @property
    def most_late(self) -> float:
        return _FULL * self.first_token


@dataclass(frozen=True, slots=True)
class TargetSettings:
    """In milliseconds; None follows the hardware."""

    first_token: float | None = None
    prompt_token: float | None = None
    token: float | None = None

    @classmethod
    def of(cls, config: ServeConfig) -> "TargetSettings":
        return cls(config.first_token_ms, config.prompt_token_ms, config.token_ms)

    def at(self, speeds: Speeds) -> Targets:
        prefill = max(1.0, _USUAL_PREFILL / speeds.prefill)
        decode = max(1.0, speeds.step_seconds / _USUAL_STEP)
        return Targets(
            _seconds(self.first_token, _USUAL.first_token * max(prefill, decode)),
            _seconds(self.prompt_token, _USUAL.prompt_token * prefill),
            _seconds(self.token, max(_USUAL.token * decode, _STEP_TOKENS / speeds.prefill)),
        )


class SteadyTargets:
    """If targets followed every measurement, its noise would shuffle the order of deadlines."""

    def __init__(self, settings: TargetSettings) -> None:
        self._settings = settings
        self._held: Targets | None = None

    def at(self, speeds: Speeds) -> Targets:
        held, new = self._held, self._settings.at(speeds)
        if held is None or (new != held and _far_apart(new, held)):
            held = self._held = new
        return held


def _far_apart(first: Targets, second: Targets) -> bool:
    pairs = zip(astuple(first), astuple(second), strict=True)
    return any(max(pair) > _DRIFT * min(pair) for pair in pairs)


_USUAL = Targets()


def _seconds(milliseconds: float | None, default: float) -> float:
    return default if milliseconds is None else milliseconds / 1000
