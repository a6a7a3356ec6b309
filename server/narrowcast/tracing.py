"""OpenTelemetry spans, written once a request has ended so that they cost nothing while off."""

import time
from collections.abc import Mapping

from narrowcast.errors import InvalidInput


class Tracer:
    def __init__(self, endpoint: str) -> None:
        try:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor
        except ImportError as error:
            raise InvalidInput(
                '--otlp-endpoint needs the extra "tracing": pip install ".[tracing]"'
            ) from error
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider = TracerProvider(resource=Resource.create({"service.name": "narrowcast"}))
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=url, timeout=2)))
        self._tracer = self._provider.get_tracer("narrowcast")

    def record(
        self,
        traceparent: str,
        attributes: Mapping[str, str],
        arrived: float,
        stages: Mapping[str, tuple[float, float]],
    ) -> None:
        """Times are time.monotonic() readings; the request ends now."""
        from opentelemetry import propagate, trace

        offset = time.time_ns() - time.monotonic_ns()

        def clock(moment: float) -> int:
            return int(moment * 1e9) + offset

        parent = propagate.extract({"traceparent": traceparent})
        span = self._tracer.start_span(
            "infer", parent, trace.SpanKind.SERVER, attributes, start_time=clock(arrived)
        )
        for name, (start, end) in stages.items():
            stage = self._tracer.start_span(name, trace.set_span_in_context(span), start_time=clock(start))
            stage.end(clock(end))
        if attributes["code"] != "OK":
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
