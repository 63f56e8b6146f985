"""Turns the raw results of bench-serving.py into figures, tables and the README's plot."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from tokenferry._figures import titled
from tokenferry.cli import output

LABELS = {
    "no_connector": "vLLM alone",
    "lmcache_engine_driven": "with LMCache",
    "tokenferry": "with tokenferry",
}
SOURCES = {"own_hits": "vLLM's cache", "restored": "Restored", "computed": "Computed"}
LEAST_FOR_P99 = 100  # With fewer requests, the 99th percentile is only the slowest one.

Round = dict[str, Any]


@dataclass(frozen=True)
class Figures:
    throughput: float  # Output tokens a second.
    median: float  # Seconds to the first token, as are the next three.
    p99: float
    follow_up_median: float
    follow_up_p99: float
    shares: dict[str, float]  # Of the prompts' tokens, by source.

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Figures":
        requests = _requests(rounds)
        tokens = sum(len(request["answer"]) for request in requests)
        counts = {source: sum(one[source] for one in rounds) for source in SOURCES}
        return cls(
            tokens / sum(one["seconds"] for one in rounds),
            *_percentiles(requests),
            *_percentiles([request for request in requests if request["turn"]]),
            {source: count / sum(counts.values()) for source, count in counts.items()},
        )


def report(results: dict[str, Any]) -> None:
    output.say(_describe(results), end="\n\n")
    alone = _requests(results["rounds"]["no_connector"])
    speed, waits, sources = [], [], []
    for name, rounds in results["rounds"].items():
        label, found, requests = LABELS.get(name, name), Figures.of(rounds), _requests(rounds)
        each = ", ".join(f"{Figures.of([one]).throughput:.2f}" for one in rounds)
        cpu = sum(one["cpu_seconds"] for one in rounds) / len(requests)
        speed.append((label, f"{found.throughput:.2f}", each, output.duration(cpu)))
        times = found.median, found.p99, found.follow_up_median, found.follow_up_p99
        waits.append((label, *map(output.duration, times)))
        same = sum(a["answer"][0] == b["answer"][0] for a, b in zip(requests, alone, strict=True))
        shares = (f"{share:.1%}" for share in found.shares.values())
        preemptions = f"{sum(one['preemptions'] for one in rounds):.0f}"
        sources.append((label, *shares, preemptions, f"{same} of {len(alone)}"))
    header = ("", "Output tokens a second", "By round", "CPU time a request")
    output.print_table("Throughput", header, speed)
    header = ("", "Median", "99th percentile", "Follow-ups: median", "99th percentile")
    output.print_table("Time to the first token", header, waits)
    header = ("", *SOURCES.values(), "Preempted", "First token as alone")
    output.print_table("The prompts' tokens", header, sources)


def draw(results: dict[str, Any], path: Path) -> None:
    found = {name: Figures.of(rounds) for name, rounds in results["rounds"].items()}
    title = "vLLM serves conversations that overflow its own KV cache"
    figure = titled(title, 9, 2.5 + 0.7 * len(found), bold=True)
    upper, lower = figure.subfigures(2)
    heading = "Throughput (more is better), and where the prompts' KV came from"
    upper.suptitle(heading, x=0.01, ha="left", fontsize=10, weight="bold")
    speed, sources = upper.subplots(1, 2, sharey=True, width_ratios=[1, 2])
    _bars(speed, "Output tokens a second", found, lambda one: one.throughput, "{:.2f}")
    _draw_sources(sources, found)
    heading = "Time to the first token (less is better)"
    lower.suptitle(heading, x=0.01, ha="left", fontsize=10, weight="bold")
    panels: dict[str, Callable[[Figures], float]] = {
        "Median": lambda one: one.median,
        "99th percentile, follow-up turns": lambda one: one.follow_up_p99,
        "99th percentile, all turns": lambda one: one.p99,
    }
    grid = lower.subplots(1, len(panels), sharex=True, sharey=True)
    for axes, (name, value) in zip(grid, panels.items(), strict=True):
        _bars(axes, name, found, value, "{:.2f} s")
    speed.invert_yaxis()
    grid[0].invert_yaxis()
    note = textwrap.fill(_describe(results), 150)
    figure.supxlabel(note, parse_math=False, fontsize=7.5, color="#444")
    figure.savefig(path, dpi=150)


def _bars(
    axes: Axes, title: str, found: dict[str, Figures], value: Callable[[Figures], float], form: str
) -> None:
    labels = [LABELS.get(name, name) for name in found]
    bars = axes.barh(labels, list(map(value, found.values())), 0.7, color=list(map(_colour, found)))
    axes.bar_label(bars, fmt=form, padding=4, fontsize=10)
    axes.margins(x=0.33)
    _frame(axes, title)


def _draw_sources(axes: Axes, found: dict[str, Figures]) -> None:
    left = np.zeros(len(found))
    for (source, label), colour in zip(
        SOURCES.items(), ("#f0d9a8", "#a6dcc8", "#e2e2e2"), strict=True
    ):
        shares = [one.shares[source] for one in found.values()]
        bars = axes.barh(range(len(found)), shares, 0.7, left, color=colour, label=label)
        texts = [f"{share:.0%}" * (share >= 0.05) for share in shares]
        axes.bar_label(bars, texts, label_type="center", fontsize=9)
        left += shares
    axes.set_xlim(0, 1)
    style = {"frameon": False, "fontsize": 9, "handlelength": 1, "columnspacing": 1}
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, **style)
    _frame(axes, "Prompt tokens")


def _frame(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=9.5)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _colour(name: str) -> str:
    return {"tokenferry": "#0072b2", "lmcache": "#777777"}.get(name.partition("_")[0], "#d55e00")


def _describe(results: dict[str, Any]) -> str:
    setting, requests = results["setting"], _requests(results["rounds"]["no_connector"])
    lengths = [request["prompt_tokens"] for request in requests]
    follow_ups = sum(request["turn"] > 0 for request in requests)
    text = (
        f"{Path(setting['model']).name} on vLLM's CPU build ({setting['hardware']})."
        f" {len(requests)} requests, {setting['concurrency']} at a time, of which {follow_ups} are"
        f" follow-up turns; prompts of {min(lengths):,} to {max(lengths):,} tokens."
        f" vLLM's own cache has {setting['vllm_mib']:,} MiB, and each offloader"
        f" {setting['pool_mib']:,} MiB. By default tokenferry compresses and encrypts the KV, and"
        " LMCache does neither."
    )
    if setting["float32_products"]:
        text += " This CPU has no BF16 instructions, so all linear layers compute in float32."
    return text + " Too few requests for a 99th percentile." * (follow_ups < LEAST_FOR_P99)


def _requests(rounds: Sequence[Round]) -> list[dict[str, Any]]:
    return [request for one in rounds for request in one["requests"]]


def _percentiles(requests: list[dict[str, Any]]) -> list[float]:
    """As `vllm bench serve` computes them."""
    return np.percentile([one["first_token_seconds"] for one in requests], [50, 99]).tolist()
