"""What the scheduler gives vLLM's log and metrics. It is plain data, since vLLM sends it on."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from tokenferry.integrations.vllm._messages import Restore, Status

# The entries of the data. Those that are neither of these are the latest value of a gauge.
COUNTS = ("restored_tokens", "loads", "handovers")  # Each is by a label.
SAMPLES = ("restore_seconds", "handover_wait_seconds")


class Figures:
    def __init__(self, one_pool: bool) -> None:
        """`one_pool` says that all ranks report the same cache server."""
        self._one_pool = one_pool
        self._statuses: dict[int, Status] = {}
        self._data: dict[str, Any] = {}

    @property
    def fits(self) -> int:
        """Tokens. None do while the cache server is gone."""
        return min((status.fits for status in self._statuses.values()), default=0)

    def update(self, statuses: list[Status]) -> None:
        if not statuses:
            return
        self._statuses |= {status.shard: status for status in statuses}
        each = statuses[-1:] if self._one_pool else self._statuses.values()
        self._data["capacity_bytes"] = _total(status.capacity_bytes for status in each)
        self._data["stored_bytes"] = _total(status.stored_bytes for status in each)
        if self._one_pool:
            self._data["connected"] = int(all(s.connected for s in self._statuses.values()))

    def count_load(self, slowest: Restore | None) -> None:
        """None is a load that has failed."""
        if slowest is None:
            self._add(loads={"failed": 1})
        else:
            tokens, seconds = slowest.tokens, [slowest.seconds]
            self._add(loads={"restored": 1}, restored_tokens=tokens, restore_seconds=seconds)

    def count_handover(self, whole: bool, waited: float) -> None:
        self._add(handovers={"whole" if whole else "short": 1}, handover_wait_seconds=[waited])

    def lower_tier(self) -> str | None:
        """The tier below the pool, if there is exactly one."""
        tiers = {tier for status in self._statuses.values() for tier in status.capacity_bytes}
        tiers |= {"remote" for status in self._statuses.values() if status.remote}
        tiers -= {"pool"}
        return tiers.pop() if len(tiers) == 1 else None

    def take(self) -> dict[str, Any]:
        """What has happened or changed since the last call."""
        data, self._data = self._data, {}
        return data

    def _add(self, **data: Any) -> None:
        self._data = merged(self._data, data)


def merged(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    data = earlier | later
    for name in earlier.keys() & later.keys():
        if name in COUNTS:
            data[name] = _total([earlier[name], later[name]])
        elif name in SAMPLES:
            data[name] = earlier[name] + later[name]
    return data


def summary(data: dict[str, Any]) -> dict[str, int | float]:
    """For vLLM's periodic log line."""
    line: dict[str, int | float] = {}
    for tier, tokens in data.get("restored_tokens", {}).items():
        line[f"Tokens restored from {tier}"] = tokens
    for name, label in (("loads", "Loads"), ("handovers", "Hand-overs")):
        line |= {f"{label} {outcome}": count for outcome, count in data.get(name, {}).items()}
    for name, label in zip(SAMPLES, ("restore time", "hand-over wait"), strict=True):
        if seconds := data.get(name):
            line[f"Avg {label} (ms)"] = round(1000 * sum(seconds) / len(seconds), 1)
            line[f"Max {label} (ms)"] = round(1000 * max(seconds), 1)
    for tier, capacity in data.get("capacity_bytes", {}).items():
        used = data["stored_bytes"][tier] / capacity if capacity else 0
        line[f"{tier.capitalize()} usage (%)"] = round(100 * used, 1)
    if "connected" in data:
        line["Cache server connected"] = data["connected"]
    return line


def _total(each: Iterable[dict[str, int]]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for counts in each:
        total.update(counts)
    return dict(total)
