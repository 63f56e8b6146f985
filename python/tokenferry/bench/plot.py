"""Draws timings."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from tokenferry.bench.timing import Timing
from tokenferry.errors import InvalidArgument


def check_target(path: Path) -> None:
    """Before the measurement, so that none is lost."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidArgument(f"--plot must end in .png, .svg or .pdf, got {path.name}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"--plot: there is no folder {path.parent}")


def draw(path: Path, title: str, panels: Mapping[str, Mapping[str, Timing]]) -> None:
    """A panel for each case: a bar for each candidate's median, with its quartiles."""
    bars = [len(timings) + 1.5 for timings in panels.values()]
    figure = Figure(figsize=(8, 0.8 + 0.33 * sum(bars)), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=10)
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=bars)
    for (name, timings), axes in zip(panels.items(), grid[:, 0], strict=True):
        medians = [t.median * 1e3 for t in timings.values()]
        spread = [
            [(t.median - t.low) * 1e3 for t in timings.values()],
            [(t.high - t.median) * 1e3 for t in timings.values()],
        ]
        ours = ("tokenferry", "restore", "save", "lookup")
        colours = ["#0072b2" if label.startswith(ours) else "#999999" for label in timings]
        drawn = axes.barh(list(timings), medians, xerr=spread, color=colours)
        axes.bar_label(drawn, [f"{m:,.0f}" if m >= 100 else f"{m:.3g}" for m in medians], padding=4)
        axes.set_title(name, loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("milliseconds (less is better)", fontsize=10)
    figure.savefig(path, dpi=130)
