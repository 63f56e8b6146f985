"""The pictures of `tokenferry plan` and `tokenferry balance`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tokenferry import _native
from tokenferry.bench.plot import check_target


@contextmanager
def _drawing(path: Path, title: str) -> Iterator[Axes]:
    check_target(path)
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False, fontsize=10)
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
