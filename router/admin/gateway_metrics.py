"""What one gateway counts of its HTTP requests, over all its models, from their trails."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvmesh.router.fleet.request_metrics import WAIT_BUCKETS
from kvmesh.router.http.trail import Trail

_LENGTH_BUCKETS = (1, 16, 64, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072, 262144)
OUTCOMES = ("served", "limited", "overloaded", "failed", "invalid")


def _outcome(trail: Trail) -> str:
    if (error := trail.error) is None:
        return "served"
    if error.status == 429:
        return "limited" if error.code == "rate_limit_exceeded" else "overloaded"
    return "failed" if error.status >= 500 else "invalid"


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter, histogram = self._counter, self._histogram
        self._responses = counter("http_requests", "HTTP responses.", "route", "status")
        self._finishes = counter("finish_reasons", "Choices that ended.", "model", "reason")
        self._requests = counter(
            "tenant_requests", "Requests for a model.", "tenant", "model", "outcome"
        )
        self._tokens = counter("tenant_tokens", "Tokens, as in usage.", "tenant", "model", "kind")
        self._adapter_requests = counter(
            "adapter_requests", "Requests that an adapter served.", "model", "adapter"
        )
        self._adapter_tokens = counter(
            "adapter_tokens", "Their tokens, as in usage.", "model", "adapter", "kind"
        )
        self._queued = histogram(
            "request_queue_time_seconds", "Waiting for a group, and for a turn there.", WAIT_BUCKETS
        )
        self._prompts = histogram("request_prompt_tokens", "A request's prompts.", _LENGTH_BUCKETS)
        self._outputs = histogram("request_generation_tokens", "Its output.", _LENGTH_BUCKETS)
        self._adapters: set[tuple[str, str]] = set()

    def ended(self, route: str, status: int, trail: Trail) -> None:
        self._responses.labels(route, status).inc()
        if (model := trail.model) is None:
            return
        self._requests.labels(trail.tenant.name, model, _outcome(trail)).inc()
        for reason in trail.finishes:
            self._finishes.labels(model, reason).inc()
        if trail.usage is None or trail.queued is None:  # no group has got as far as a token
            return
        self._queued.labels(model).observe(trail.queued)
        self._prompts.labels(model).observe(trail.usage.prompt)
        self._outputs.labels(model).observe(trail.usage.output)
        for kind, tokens in trail.usage.by_kind.items():
            self._tokens.labels(trail.tenant.name, model, kind).inc(tokens)
        if trail.adapter:
            self._adapters.add(names := (model, trail.adapter))
            self._adapter_requests.labels(*names).inc()
            for kind, tokens in trail.usage.by_kind.items():
                self._adapter_tokens.labels(*names, kind).inc(tokens)

    def keep_only(self, adapters: set[tuple[str, str]]) -> None:
        """By model and name. A trainer that names each version anew would add series for ever."""
        for model, adapter in self._adapters - adapters:
            for counter in (self._adapter_requests, self._adapter_tokens):
                counter.remove_by_labels({"model": model, "adapter": adapter})
        self._adapters &= adapters

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvmesh_{name}", text, labels, registry=self.registry)

    def _histogram(self, name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(f"kvmesh_{name}", text, ["model"], buckets=buckets, registry=self.registry)
