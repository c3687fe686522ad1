"""What one gateway counts of its HTTP requests, over all its models."""

from prometheus_client import CollectorRegistry, Counter

from kvmesh.router.http.trail import Trail


class GatewayMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._responses = self._counter("http_requests", "HTTP responses.", "route", "status")
        self._adapter_requests = self._counter(
            "adapter_requests", "Requests that an adapter served.", "model", "adapter"
        )
        self._adapter_tokens = self._counter(
            "adapter_tokens", "Their tokens, as in usage.", "model", "adapter", "kind"
        )
        self._adapters: set[tuple[str, str]] = set()

    def ended(self, route: str, status: int, trail: Trail) -> None:
        self._responses.labels(route, status).inc()
        if trail.model and trail.adapter and trail.prompt_tokens:
            self._adapters.add(names := (trail.model, trail.adapter))
            self._adapter_requests.labels(*names).inc()
            for kind, tokens in trail.tokens.items():
                self._adapter_tokens.labels(*names, kind).inc(tokens)

    def keep_only(self, adapters: set[tuple[str, str]]) -> None:
        """By model and name. A trainer that names each version anew would add series for ever."""
        for model, adapter in self._adapters - adapters:
            for counter in (self._adapter_requests, self._adapter_tokens):
                counter.remove_by_labels({"model": model, "adapter": adapter})
        self._adapters &= adapters

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvmesh_{name}", text, labels, registry=self.registry)
