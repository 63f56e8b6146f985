"""The pictures of `tokenferry plan`, `balance` and `replay`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from tokenferry import _native
from tokenferry._figures import check_target, titled

# Where the two agree, the dot lies inside the square.
_POLICIES: dict[str, dict[str, Any]] = {
    "tokenferry": {"label": "tokenferry", "color": "#0072b2", "marker": "o", "ms": 4, "zorder": 3},
    "lru": {"label": "LRU", "color": "#777777", "marker": "s", "fillstyle": "none", "ls": "--"},
}


@contextmanager
def _drawing(path: Path, title: str) -> Iterator[Axes]:
    check_target(path)
    figure = titled(title, 8, 4.5)
    axes = figure.subplots()
    yield axes
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def draw_round_trips(
    path: Path,
    title: str,
    topology: _native.Topology,
    hosts: list[int],
    workload: _native.Workload,
    fitted_tokens: list[int] | None,
) -> None:
    """Each algorithm against the number of tokens, which shows where the winner changes."""
    tokens = [2**power for power in range(max(15, workload.tokens.bit_length() + 1))]
    varied = _native.Workload(workload)
    with _drawing(path, title) as axes:
        for algorithm, style in zip(_native.Algorithm, ("-", "--"), strict=True):
            times = []
            for count in tokens:
                varied.tokens = count
                found = _native.estimate(topology, hosts, varied, algorithm)
                times.append(found.dispatch.us + found.combine.us)
            axes.loglog(tokens, times, style, label=algorithm.name)
        if fitted_tokens:
            low, high = fitted_tokens
            axes.axvspan(low / 1.05, high * 1.05, color="#eeeeee", zorder=0, label="fitted range")
        axes.axvline(max(workload.tokens, 1), color="#999999", linewidth=0.8)
        axes.set(xlabel="tokens a rank", ylabel="dispatch and combine, µs (less is better)")


def draw_loads(path: Path, title: str, before: Sequence[float], after: Sequence[float]) -> None:
    with _drawing(path, title) as axes:
        edges = [rank - 0.5 for rank in range(len(after) + 1)]
        axes.stairs(before, edges, fill=True, color="#c4c4c4", label="contiguous")
        axes.stairs(after, edges, baseline=None, color="#0072b2", linewidth=2, label="balanced")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="rank", ylabel="tokens")


def draw_layers(path: Path, title: str, results: dict[int, dict[str, Any]]) -> None:
    with _drawing(path, title) as axes:
        before = [result["contiguous_hottest_over_mean"] for result in results.values()]
        after = [result["hottest_over_mean"] for result in results.values()]
        axes.bar(list(results), before, color="#c4c4c4", label="contiguous")
        axes.plot(list(results), after, "o", color="#0072b2", markersize=4, label="balanced")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="layer", ylabel="hottest rank over the mean")


def draw_replay(path: Path, title: str, report: dict[str, Any]) -> None:
    """Time saved is in proportion to hits, so one pair of curves serves both scales."""
    figure = titled(title, 8, 4.5)
    axes = figure.subplots()
    rows = report["capacities"]
    room = [row["capacity_tokens"] for row in rows]
    for policy, style in _POLICIES.items():
        axes.semilogx(room, [row[policy]["hit_share"] for row in rows], **style)
    axes.set_xlim(room[0] / 1.6, room[-1] * 1.6)  # Wide enough for a tick.
    ticks = (1, 2, 5) if room[-1] < 3000 * room[0] else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=ticks))
    most = report["most_hit_share"]
    axes.axhline(most, color="#999999", linewidth=0.8, linestyle=":", label="room for everything")
    axes.set(xlabel="capacity, tokens", ylabel="tokens hit", ylim=(0, 1.08 * most or 1))
    axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(color="#eeeeee")
    axes.legend(frameon=False, loc="lower right")

    prefill, restore = report["prefill_rate"], report["restore_rate"]
    if seconds := report["tokens"] * (1 / prefill - 1 / restore):
        saved = axes.secondary_yaxis("right", (lambda x: x * seconds, lambda x: x / seconds))
        saved.set_ylabel(
            f"seconds saved, modelled\n(prefill {prefill:,}, restore {restore:,} tokens a second)"
        )
    if kv_bytes := report["kv_bytes"]:
        gib = kv_bytes / 2**30
        pool = axes.secondary_xaxis("top", (lambda x: x * gib, lambda x: x / gib))
        pool.set_xlabel(f"GiB, at {kv_bytes:,} bytes a token")
        pool.xaxis.set_major_locator(LogLocator(subs=ticks))
        pool.xaxis.set(major_formatter="{x:,g}", minor_formatter=NullFormatter())
    figure.savefig(path, dpi=130)
