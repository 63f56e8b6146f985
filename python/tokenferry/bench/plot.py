"""Draws timings."""

import textwrap
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from tokenferry._figures import titled
from tokenferry.bench.timeline import Timeline
from tokenferry.bench.timing import Timing

_WAYS = {
    "recompute": ("Recompute", "#d55e00"),
    "load_then_compute": ("Load, then compute", "#c4c4c4"),
    "pytorch_pipeline": ("PyTorch layer-wise pipeline, plain KV", "#777777"),
    "tokenferry": ("tokenferry, packed and sealed", "#0072b2"),
}
_SPANS = {"dispatch": "#0072b2", "experts": "#8c8c8c", "combine": "#e69f00"}
_SCHEDULES = {"serial": "Serial: dispatch, experts, combine", "pipelined": "Pipelined: apply"}


def draw(path: Path, title: str, panels: Mapping[str, Mapping[str, Timing]]) -> None:
    """A panel for each case: a bar for each candidate's median, with its quartiles."""
    bars = [len(timings) + 1.5 for timings in panels.values()]
    figure = titled(title, 8, 0.8 + 0.33 * sum(bars))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=bars)
    for (name, timings), axes in zip(panels.items(), grid[:, 0], strict=True):
        medians = [t.median * 1e3 for t in timings.values()]
        spread = [
            [(t.median - t.low) * 1e3 for t in timings.values()],
            [(t.high - t.median) * 1e3 for t in timings.values()],
        ]
        ours = ("tokenferry", "restore", "save", "sealed", "lookup")
        colours = ["#0072b2" if label.startswith(ours) else "#999999" for label in timings]
        drawn = axes.barh(list(timings), medians, xerr=spread, color=colours)
        axes.bar_label(drawn, [f"{m:,.0f}" if m >= 100 else f"{m:.3g}" for m in medians], padding=4)
        axes.set_title(name, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("milliseconds (less is better)", fontsize=10)
    figure.savefig(path, dpi=130)


def draw_first_token(
    path: Path, title: str, note: str, rows: Mapping[str, Mapping[str, Mapping[str, Timing]]]
) -> None:
    """A row for each shape and a panel for each length, on a linear scale of its own."""
    bars = [max(map(len, panels.values())) for panels in rows.values()]
    heights = [0.9 + 0.3 * count for count in bars]
    width = max(9, 3 * max(map(len, rows.values())))
    figure = titled(title, width, 1.2 + sum(heights), bold=True)
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for (name, panels), part, count in zip(rows.items(), parts, bars, strict=True):
        part.suptitle(name, x=0.01, ha="left", fontsize=10, fontweight="bold")
        ways = [way for way in _WAYS if any(way in timings for timings in panels.values())]
        grid = part.subplots(1, len(panels), squeeze=False, sharey=True)[0]
        for (length, timings), axes in zip(panels.items(), grid, strict=True):
            _draw_ways(axes, ways, timings)
            axes.set_title(length, loc="left", fontsize=9)
        grid[0].set_yticks(range(count), [_WAYS[way][0] for way in ways], fontsize=9)
        grid[0].set_ylim(count - 0.5, -0.5)
    figure.supxlabel(textwrap.fill(note, 16 * width), parse_math=False, fontsize=7.5, color="#444")
    figure.savefig(path, dpi=150)


def _draw_ways(axes: Axes, ways: list[str], timings: Mapping[str, Timing]) -> None:
    """Recomputing would flatten every other bar, so its bar is cut, and ends in an arrow."""
    limit = 1.3 * max(timing.median for way, timing in timings.items() if way != "recompute")
    for row, way in enumerate(ways):
        if way not in timings:
            axes.text(0.03 * limit, row, "not run", va="center", fontsize=9, color="#777777")
            continue
        median, colour = timings[way].median, _WAYS[way][1]
        end = min(median, limit)
        axes.barh(row, end, height=0.7, color=colour)
        if median > limit:
            axes.fill([end, 1.08 * end, end], [row - 0.35, row, row + 0.35], color=colour, lw=0)
            axes.plot([0.86 * end, 0.9 * end], [row + 0.4, row - 0.4], color="white", lw=3)
            end *= 1.08
        label = f"{median:.3g} s" if median >= 0.9995 else f"{median * 1e3:.3g} ms"
        axes.text(end + 0.03 * limit, row, label, va="center", fontsize=9)
    axes.set_xlim(0, 1.5 * limit)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw_timelines(path: Path, title: str, subtitle: str, runs: Mapping[str, Timeline]) -> None:
    """A panel for each schedule, on one scale of time."""
    figure = titled(title, 9, 3.9, bold=True)
    body = figure.subfigures(1, squeeze=False)[0, 0]
    lines = "\n".join(textwrap.fill(line, 140) for line in subtitle.splitlines())
    body.suptitle(lines, parse_math=False, fontsize=8, color="#444")
    grid = body.subplots(len(runs), squeeze=False, sharex=True)[:, 0]
    for (name, run), axes in zip(runs.items(), grid, strict=True):
        _draw_tracks(axes, run)
        axes.set_title(_SCHEDULES[name], loc="left", fontsize=10)
    grid[-1].set_xlim(0, 1.12e3 * max(run.seconds for run in runs.values()))
    grid[-1].set_xlabel("milliseconds", fontsize=9)
    keys = [Patch(color=colour, label=kind) for kind, colour in _SPANS.items()]
    grid[0].legend(
        handles=keys,
        loc="lower right",
        bbox_to_anchor=(1, 0.95),
        ncols=3,
        frameon=False,
        fontsize=9,
    )
    figure.savefig(path, dpi=130)


def _draw_tracks(axes: Axes, run: Timeline) -> None:
    """Calls that are under way together share their track in strips."""
    strips: list[float] = []
    placed = []
    for span in sorted(run.spans, key=lambda span: span.start):
        strip = None
        if span.kind != "experts":
            strip = next((at for at, end in enumerate(strips) if end <= span.start), len(strips))
            strips[strip : strip + 1] = [span.end]
        placed.append((span, strip))
    for span, strip in placed:
        height = 0.8 if strip is None else 0.8 / len(strips)
        axes.broken_barh(
            [(span.start * 1e3, (span.end - span.start) * 1e3)],
            (-0.4 if strip is None else 0.6 + strip * height, height),
            facecolor=_SPANS[span.kind],
            edgecolor="white",
            linewidth=0.8,
        )
    total = run.seconds * 1e3
    axes.axvline(total, color="black", linewidth=1)
    label = f" {total:,.0f} ms" if total >= 100 else f" {total:.3g} ms"
    axes.text(total, 0.5, label, va="center", fontsize=10, fontweight="bold")
    axes.set_yticks([0, 1], ["Experts", "Rows in flight" if run.on_the_wire else "Calls under way"])
    axes.set_ylim(1.55, -0.55)
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "left"]].set_visible(False)
