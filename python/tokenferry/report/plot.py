"""The picture of `tokenferry report`."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from tokenferry._figures import titled
from tokenferry.report import waiting
from tokenferry.report.model import ALLTOALL, COLLECTIVES, KINDS, TRANSFERS, Process
from tokenferry.report.routing import Experts, Traffic
from tokenferry.report.spans import Floats, union
from tokenferry.report.summary import Summary

# Exposed, and hidden.
_COLOURS = {
    ALLTOALL: ("#0072b2", "#a6d3ee"),
    TRANSFERS: ("#d55e00", "#f5c9a3"),
    COLLECTIVES: ("#009e73", "#a8e0cd"),
}
_WAITING, _COMPUTE, _UNRECORDED = "#f0c808", "#c4c4c4", "#f3f3f3"
_COLUMNS = 1600
_MOST_RANKS = 16
_CALLS_IN_DETAIL = 12


def draw(path: Path, title: str, processes: Sequence[Process], summary: Summary) -> None:
    late = summary.waiting and summary.waiting.straggler
    shown = sorted(range(len(processes)), key=lambda i: not late or processes[i].label != late.rank)
    shown = sorted(shown[:_MOST_RANKS])
    kinds = [kind for kind in KINDS if any(process.busy.get(kind) for process in processes)]
    reference = max(shown, key=lambda i: sum(map(len, processes[i].busy.values())))
    detail = _detail(processes[reference])
    below = bool(summary.traffic or summary.experts)
    tracks = len(shown) * (len(kinds) + processes[0].profiled)
    heights = [min(0.9 + 0.2 * tracks, 4.5)] * (2 if detail else 1) + [3.2] * below
    figure = titled(title, 10, 0.9 + sum(heights))
    panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    def timeline(axes: Axes, window: tuple[float, float] | None, heading: str) -> None:
        shifts = waiting.offsets(processes, reference, window[0] if window else 0)
        placed = [(processes[i], shifts[i]) for i in shown]
        first = min(shift for _, shift in placed)
        start, end = window or (first, max(process.length + shift for process, shift in placed))
        _timeline(axes, placed, kinds, np.linspace(start, end, _COLUMNS + 1))
        axes.set_title(heading, loc="left", fontsize=10)

    whole = panels[0].subplots()
    some = f", on {len(shown)} of {len(processes):,} ranks" * (len(shown) < len(processes))
    timeline(whole, None, f"The whole recording{some}")
    if detail:
        whole.axvspan(detail[0] / 1e6, detail[1] / 1e6, fill=False, edgecolor="black", lw=0.8)
        timeline(panels[1].subplots(), detail, "The framed part")
    keys = []
    for kind in kinds:
        keys += [
            Patch(color=colour, label=f"{KINDS[kind]}, {state}")
            for colour, state in zip(_COLOURS[kind], ("exposed", "hidden"), strict=True)
        ]
    if any(process.waiting for process in processes):
        keys.append(Patch(color=_WAITING, label="Waiting for other ranks"))
    keys += [Patch(color=_COMPUTE, label="Compute")] * processes[0].profiled
    if columns := (len(keys) + 1) // 2:
        figure.legend(
            handles=keys, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
    if below:
        grid = panels[-1].subplots(1, bool(summary.traffic) + bool(summary.experts), squeeze=False)
        if summary.traffic:
            _traffic(grid[0, 0], summary.traffic)
        if summary.experts:
            _experts(grid[0, -1], max(summary.experts, key=lambda g: g.hottest_over_mean))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A name may be in any script.
        figure.savefig(path, dpi=130)


def _detail(process: Process) -> tuple[float, float] | None:
    """A few calls from the middle, where the whole is too dense to show them."""
    busy = process.busy[ALLTOALL] or union(*process.busy.values())
    if not busy:
        return None
    first = max((len(busy) - _CALLS_IN_DETAIL) // 2, 0)
    start, end = busy.starts[first], busy.ends[first : first + _CALLS_IN_DETAIL][-1]
    margin = (end - start) / 20
    return (start - margin, end + margin) if 0 < end - start < process.length / 3 else None


def _timeline(
    axes: Axes, placed: list[tuple[Process, float]], kinds: list[str], edges: Floats
) -> None:
    """A column's colour is the mix of what fills it, so a million spans draw as fast as ten."""
    for row, (process, shift) in enumerate(placed):
        own = edges - shift
        tracks = [[(process.compute, _COMPUTE)]] if process.compute is not None else []
        for kind in kinds:
            exposed, hidden = _COLOURS[kind]
            tracks.append([(process.busy[kind], hidden), (process.exposed[kind], exposed)])
            if kind == ALLTOALL:
                tracks[-1].append((process.waiting, _WAITING))
        image = np.ones((max(len(tracks), 1), _COLUMNS, 3))
        image[:, (own[1:] < 0) | (own[:-1] > process.length)] = to_rgb(_UNRECORDED)
        for pixels, layers in zip(image, tracks, strict=False):
            under = np.ones(3)
            for spans, colour in layers:  # Each layer lies within the last.
                filled = np.diff(spans.before(own)) / max(own[1] - own[0], 1e-9)
                pixels += filled[:, None] * (to_rgb(colour) - under)
                under = np.array(to_rgb(colour))
        extent = (edges[0] / 1e6, edges[-1] / 1e6, row + 0.42, row - 0.42)
        axes.imshow(image.clip(0, 1), extent=extent, aspect="auto", interpolation="nearest")
    labels = [p.label if len(p.label) <= 24 else "..." + p.label[-21:] for p, _ in placed]
    axes.set_yticks(range(len(placed)), labels, parse_math=False)
    axes.set(ylim=(len(placed) - 0.5, -0.5), ylabel="rank", xlabel="seconds")
    axes.ticklabel_format(axis="x", useOffset=False, style="plain")


def _traffic(axes: Axes, traffic: Traffic) -> None:
    sizes = np.array(traffic.bytes, dtype=float)
    own = np.equal.outer(traffic.senders, traffic.receivers)
    image = axes.imshow(np.where(own, np.nan, sizes), cmap="Blues", vmin=0, aspect="auto")
    axes.set_box_aspect(np.clip(len(traffic.senders) / len(traffic.receivers), 0.2, 1))
    axes.set_facecolor(_UNRECORDED)
    unit = EngFormatter(unit="B")
    axes.figure.colorbar(image, ax=axes, format=unit)
    for axis, ranks in ((axes.xaxis, traffic.receivers), (axes.yaxis, traffic.senders)):
        ticks = range(0, len(ranks), -(-len(ranks) // 8))
        axis.set_ticks(ticks, [str(ranks[tick]) for tick in ticks])
    if max(sizes.shape) <= 4:
        for (row, column), size in np.ndenumerate(sizes):
            dark = not own[row, column] and size > 0.6 * sizes[~own].max()
            label = unit(float(f"{size:.3g}")) + "\nits own" * int(own[row, column])
            label *= bool(size)
            axes.text(column, row, label, ha="center", va="center", size=8, c="w" if dark else "k")
    axes.set(xlabel="to rank", ylabel="from rank")
    axes.set_title("Traffic", loc="left", fontsize=10)


def _experts(axes: Axes, group: Experts) -> None:
    loads = np.array(group.slots, dtype=float) / max(np.mean(group.slots), 1e-9)
    axes.stairs(loads, np.arange(len(loads) + 1) - 0.5, fill=True, color=_COLOURS[ALLTOALL][0])
    axes.axhline(1, color="#777777", linewidth=0.8, linestyle=":")
    axes.locator_params(axis="x", integer=True)
    axes.set(xlabel="expert", ylabel="slots over the mean")
    axes.set_title("Experts' load", loc="left", fontsize=10)
