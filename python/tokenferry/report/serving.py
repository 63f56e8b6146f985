"""What the KV cache did for a server: hits by tier, restore times and the prefill avoided."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tokenferry.report.model import TIERS, Process, Served

# In a shorter prefill, the fixed cost of a step would pass for the cost of its tokens.
_LEAST_TIMED_TOKENS = 128


@dataclass(frozen=True)
class Restores:
    """Those whose slowest tier was this one."""

    tier: str
    count: int
    tokens: int
    median_seconds: float
    p99_seconds: float
    seconds: float


@dataclass(frozen=True)
class EngineCounters:
    """As vLLM counts them, under the names of its metrics."""

    prefix_cache_queries: int
    prefix_cache_hits: int
    external_prefix_cache_queries: int
    external_prefix_cache_hits: int


@dataclass(frozen=True)
class Serving:
    requests: int | None
    """None if the traces have only the stores' lookups and loads."""
    prompt_tokens: int | None
    tokens: dict[str, int]
    """By where they came from. With requests, they add up to `prompt_tokens`."""
    restored_tokens: int
    resumed_tokens: int
    """Restored after a preemption, and so of no new prompt."""
    ineligible_requests: int
    readmitted_requests: int
    restores: list[Restores]
    prefill_rate: float | None
    prefill_rate_measured: bool
    estimated_prefill_seconds_avoided: float | None
    vllm: EngineCounters | None


def summarise(processes: Sequence[Process], prefill_rate: float | None) -> Serving | None:
    engines = [p.requests for p in processes if p.requests.counts["requests"]]
    # Only an engine's first rank writes its requests, and its other ranks load the same tokens.
    sources = engines or [p.loads for p in processes]
    counts: Counter[str] = Counter()
    for source in sources:
        counts.update(source.counts)
    if not engines and not any(counts[tier] for tier in TIERS):
        return None
    restored = sum(counts[tier] for tier in TIERS)
    tokens = {tier: counts[tier] for tier in TIERS}
    counters = None
    if engines:
        tokens = {"engine": counts["engine"], **tokens, "other_connectors": counts["others"]}
        # Loads that failed, were cancelled, or were under way when the trace ended.
        tokens["not_restored"] = max(counts["external"] - restored, 0)
        tokens["computed"] = max(counts["tokens"] - sum(tokens.values()), 0)
        counters = EngineCounters(
            counts["queries"], counts["hits"], counts["external_queries"], counts["external_hits"]
        )
    measured = None if prefill_rate else _prefill_rate(engines)
    rate = prefill_rate or measured
    return Serving(
        requests=counts["requests"] if engines else None,
        prompt_tokens=counts["tokens"] if engines else None,
        tokens=tokens,
        restored_tokens=restored,
        resumed_tokens=counts["resumed"],
        ineligible_requests=counts["ineligible"],
        readmitted_requests=counts["readmitted"],
        restores=[found for tier in TIERS if (found := _restores(sources, tier))],
        prefill_rate=rate,
        prefill_rate_measured=measured is not None,
        estimated_prefill_seconds_avoided=(restored + counts["resumed"]) / rate if rate else None,
        vllm=counters,
    )


def _restores(sources: Sequence[Served], tier: str) -> Restores | None:
    seconds = np.concatenate([source.restore_us[tier] for source in sources]) / 1e6
    if not len(seconds):
        return None
    median, p99 = np.quantile(seconds, [0.5, 0.99], method="inverted_cdf").tolist()
    tokens = sum(source.counts[f"through_{tier}"] for source in sources)
    return Restores(tier, len(seconds), tokens, median, p99, float(seconds.sum()))


def _prefill_rate(engines: Sequence[Served]) -> float | None:
    """Tokens a second. Prefills that overlap share the device, so each stretch of them has one
    rate. The median token's stretch counts, which leaves out a slow warm-up."""
    stretches: list[tuple[float, float]] = []
    for engine in engines:
        if not engine.prefills:
            continue
        rows = np.asarray(engine.prefills).reshape(-1, 3)
        starts, ends, tokens = rows[np.argsort(rows[:, 0])].T
        firsts = np.flatnonzero(np.r_[True, starts[1:] >= np.maximum.accumulate(ends)[:-1]])
        lengths = np.maximum.reduceat(ends, firsts) - starts[firsts]
        stretches += [
            (count / us * 1e6, count)
            for count, us in zip(np.add.reduceat(tokens, firsts), lengths, strict=True)
            if count >= _LEAST_TIMED_TOKENS and us > 0
        ]
    if not stretches:
        return None
    rates, weights = np.array(sorted(stretches, reverse=True)).T
    return float(rates[np.searchsorted(weights.cumsum(), weights.sum() / 2)])
