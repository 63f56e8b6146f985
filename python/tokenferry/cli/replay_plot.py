"""The picture of `tokenferry replay`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, PercentFormatter

# Where the two agree, the dot lies inside the square.
_POLICIES: dict[str, dict[str, Any]] = {
    "tokenferry": {"label": "tokenferry", "color": "#0072b2", "marker": "o", "ms": 4, "zorder": 3},
    "lru": {"label": "LRU", "color": "#777777", "marker": "s", "fillstyle": "none", "ls": "--"},
}


def draw(path: Path, title: str, report: dict[str, Any]) -> None:
    """Time saved is in proportion to hits, so one pair of curves serves both scales."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=10)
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
