"""What one gateway counts about one model's requests that it handles itself."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvmesh.router.fleet.generation import LiveGeneration
from kvmesh.router.routing import Fallback

_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)
WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 2, 4, 8, 15, 30, 60, 300)
_REQUEST_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1800)


class RequestMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._generations = self._labelled(
            "generations", "Prompts that ended.", "outcome", ("done", "cancelled", "error")
        )
        self._refusals = self._labelled(
            "refusals", "Requests turned away.", "reason", ("overloaded", "unavailable")
        )
        self._failovers = self._labelled(
            "failovers", "Requests moved off a group.", "cause", ("lost", "retired")
        )
        self._moves = self._labelled(
            "moves", "Requests moved to balance the groups.", "state", ("waiting", "decoding")
        )
        self._handovers = self._counter(
            "handovers", "Requests that left a prefill group to decode."
        )
        self._fallbacks = self._labelled(
            "prefill_fallbacks", "Long prompts not handed over.", "cause", tuple(Fallback)
        )
        self._prompt = self._counter("prompt_tokens", "Prompt tokens, as in usage.")
        self._cached = self._counter("cached_tokens", "Prompt tokens reused, as in usage.")
        self._output = self._counter("generation_tokens", "Output tokens, as in usage.")
        self._first_token = self._histogram(
            "time_to_first_token_seconds", "From admission to first token.", WAIT_BUCKETS
        )
        self._per_token = self._histogram(
            "time_per_output_token_seconds", "A request's mean time between tokens.", _TOKEN_BUCKETS
        )
        self._latency = self._histogram(
            "e2e_request_latency_seconds", "From admission to the reply's end.", _REQUEST_BUCKETS
        )

    def refused(self, reason: str) -> None:
        self._refusals.labels(reason).inc()

    def failed_over(self, cause: str, requests: int) -> None:
        self._failovers.labels(cause).inc(requests)

    def moved(self, state: str) -> None:
        self._moves.labels(state).inc()

    def handed_over(self) -> None:
        self._handovers.inc()

    def fell_back(self, cause: Fallback) -> None:
        self._fallbacks.labels(cause).inc()

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def ended(self, generation: LiveGeneration, now: float) -> None:
        self._generations.labels(generation.outcome).inc()
        if generation.first_token_at is None:
            return
        self._prompt.inc(len(generation.request.prompt))
        self._cached.inc(generation.cached_tokens)
        self._output.inc(generation.output_tokens)
        if generation.outcome == "done":
            self._latency.observe(now - generation.arrived)
            if (gaps := generation.longest_output - 1) > 0:
                decoding = generation.last_token_at - generation.first_token_at
                self._per_token.observe(decoding / gaps)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvmesh_{name}", text, labels, registry=self.registry)

    def _labelled(self, name: str, text: str, label: str, values: tuple[str, ...]) -> Counter:
        """Each series starts at zero, or `rate` would miss its first increase."""
        counter = self._counter(name, text, label)
        for value in values:
            counter.labels(value)
        return counter

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"kvmesh_{name}", text, buckets=buckets, registry=self.registry)
