"""Exports each request's trail as an OpenTelemetry trace, by the standard OTEL_* variables.

The names follow the conventions for generative AI. No span holds any text of a prompt or a reply.
"""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kvmesh.cluster.errors import StartupError
from kvmesh.router.http.trail import Trail

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/messages": "chat",
    "/v1/responses": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
    "/v1/rerank": "rerank",
    "/v2/rerank": "rerank",
}


def _variable(name: str, otherwise: str = "") -> str:
    """That of traces, or else that of all signals."""
    given = (os.environ.get(f"OTEL_EXPORTER_OTLP_{each}{name}") for each in ("TRACES_", ""))
    return next(filter(None, given), otherwise).strip()


def _exporter() -> "SpanExporter | None":
    kind = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _variable("ENDPOINT") else "none")
    if kind == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    protocol = _variable("PROTOCOL", "http/protobuf")
    if kind != "otlp" or protocol not in ("grpc", "http/protobuf"):
        raise StartupError(
            f"traces cannot be exported as {kind} over {protocol}: OTEL_TRACES_EXPORTER can be "
            "otlp or none, and OTEL_EXPORTER_OTLP_PROTOCOL grpc or http/protobuf"
        )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class Spans:
    """Spans are made as a request ends, and sent from a thread. Make one with `configured`."""

    def __init__(self, exporter: "SpanExporter", version: str) -> None:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        ours = Resource.create({"service.name": "kvmesh", "service.version": version})
        self._provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("kvmesh", version)
        self._propagator = TraceContextTextMapPropagator()

    @classmethod
    def configured(cls, version: str) -> "Spans | None":
        """None unless the environment asks for traces."""
        return cls(exporter, version) if (exporter := _exporter()) else None

    def export(
        self, route: str, status: int, trail: Trail, headers: Mapping[str, str], request_id: str
    ) -> None:
        from opentelemetry import trace

        if (operation := _OPERATIONS.get(route)) is None:
            return
        now, model, usage = time.monotonic(), trail.adapter or trail.model, trail.usage
        epoch = time.time_ns() - round(now * 1e9)
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "kvmesh",
            "gen_ai.request.model": model,
            **{f"gen_ai.request.{name}": value for name, value in trail.sampling.items()},
            "gen_ai.response.model": usage and model,
            "gen_ai.response.finish_reasons": trail.finishes or None,
            "gen_ai.usage.input_tokens": usage and usage.prompt,
            "gen_ai.usage.cache_read.input_tokens": usage and usage.cached,
            "gen_ai.usage.output_tokens": usage and usage.output,
            "http.route": route,
            "http.response.status_code": status,
            "error.type": trail.error and (trail.error.code or str(trail.error.status)),
            "kvmesh.request_id": request_id,
            "kvmesh.tenant": trail.account and trail.tenant.name,
        }
        whole = self._tracer.start_span(
            f"{operation} {model}" if model else operation,
            self._propagator.extract(headers),
            trace.SpanKind.SERVER,
            {name: value for name, value in attributes.items() if value is not None},
            start_time=epoch + round(trail.began * 1e9),
        )
        if trail.error is not None and trail.error.status >= 500:
            whole.set_status(trace.StatusCode.ERROR, trail.reason)
        within = trace.set_span_in_context(whole)
        for phase in (trail.phases or ()) if whole.is_recording() else ():
            began, ended = (epoch + round(each * 1e9) for each in (phase.began, phase.ended))
            where = {"kvmesh.group": phase.group} if phase.group else {}
            self._tracer.start_span(phase.name, within, attributes=where, start_time=began).end(
                ended
            )
        whole.end(epoch + round(now * 1e9))

    def close(self) -> None:
        """Blocks while it sends what is left."""
        self._provider.shutdown()
