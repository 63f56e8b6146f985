"""Puts the connector's figures in vLLM's log and on its /metrics.

No series names a tenant: vLLM serves /metrics to all of its callers, and a name may be a salt.
"""

from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from tokenferry.integrations.vllm._figures import COUNTS, SAMPLES, merged, summary

_SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10]
# The kind, the meaning and the label.
_METRICS: dict[str, tuple[type, str, list[str]]] = {
    "restored_tokens": (Counter, "Tokens restored, by the tier that held them.", ["tier"]),
    "loads": (Counter, "Loads that have ended.", ["outcome"]),
    "handovers": (Counter, "Requests that a prefill server has handed over.", ["outcome"]),
    "restore_seconds": (Histogram, "From a load's start to the step that saw it end.", []),
    "handover_wait_seconds": (Histogram, "The wait for what a prefill server has promised.", []),
    "capacity_bytes": (Gauge, "The size of a tier.", ["tier"]),
    "stored_bytes": (Gauge, "What a tier holds.", ["tier"]),
    "connected": (Gauge, "Whether the cache server answers.", []),
}
# Prometheus sees no increase in a series that first appears with the event.
_FROM_ZERO = {
    "restored_tokens": {"pool": 0, "disk": 0, "remote": 0},
    "loads": {"restored": 0, "failed": 0},
    "handovers": {"whole": 0, "short": 0},
}


@dataclass
class Stats(KVConnectorStats):
    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        self.data = merged(self.data, other.data)
        return self

    def reduce(self) -> dict[str, int | float]:
        return summary(self.data)

    def is_empty(self) -> bool:
        return not self.data


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: Any,
        metric_types: dict[type, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        more: dict[type, dict[str, Any]] = {
            Counter: {},
            Histogram: {"buckets": _SECONDS},
            Gauge: {"multiprocess_mode": "mostrecent"},  # For several API servers.
        }
        self._metrics = {
            name: metric_types[kind](
                name=f"vllm:tokenferry_{name}",
                documentation=meaning,
                labelnames=[*labelnames, *labels],
                **more[kind],
            )
            for name, (kind, meaning, labels) in _METRICS.items()
        }
        for engine in per_engine_labelvalues:
            self.observe(_FROM_ZERO, engine)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for name, value in transfer_stats_data.items():
            metric = self._metrics[name]
            if name in SAMPLES:
                for seconds in value:
                    metric.labels(*engine).observe(seconds)
            elif isinstance(value, dict):
                for label, amount in value.items():
                    series = metric.labels(*engine, label)
                    (series.inc if name in COUNTS else series.set)(amount)
            else:
                metric.labels(*engine).set(value)
