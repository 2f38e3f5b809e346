"""Prometheus metrics, in a registry for each server, so that a process can have several."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_ROWS = tuple(2**power for power in range(11))


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.model = Info("ipu_kit_model", "The model and its device", registry=own)
        self.requests = Counter(
            "ipu_kit_requests",
            "Requests; 499 is one that was abandoned",
            ["endpoint", "status"],
            registry=own,
        )
        self.latency = Histogram(
            "ipu_kit_request_seconds", "Time to the last byte", ["endpoint"], buckets=_SECONDS, registry=own
        )
        self.pending = Gauge(
            "ipu_kit_pending_requests", "Requests in the queue or on the device", registry=own
        )
        self.step_rows = Histogram("ipu_kit_batch_rows", "Rows in use in a step", buckets=_ROWS, registry=own)
        self.step_time = Histogram("ipu_kit_step_seconds", "Time of a step", buckets=_SECONDS, registry=own)
        self.first_token = Histogram(
            "ipu_kit_first_token_seconds", "Time to the first token", buckets=_SECONDS, registry=own
        )
        self.tokens = Counter("ipu_kit_tokens", "Tokens of prompts and completions", ["kind"], registry=own)
