"""`tokenferry balance`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenferry import _native
from tokenferry.cli import output
from tokenferry.cli.plan import HostsOption, PlotOption, count_option
from tokenferry.planning.placement import place, read_placements


class DecimalMark(StrEnum):
    POINT = "."
    COMMA = ","


def balance(
    counts: Annotated[
        Path,
        typer.Argument(help="Tokens an expert, of one layer or all: JSON, CSV or SGLang's dump."),
    ],
    ranks: Annotated[int, count_option("Over all hosts.")],
    spare_slots: Annotated[int, count_option("Extra copies a layer, over all ranks.", low=0)] = 0,
    current: Annotated[
        Path | None, typer.Option(help="The --json of the placement in use, to move few experts.")
    ] = None,
    max_moves: Annotated[
        int | None, count_option("With --current: experts to load, a layer.", low=0)
    ] = None,
    column: Annotated[
        str | None, typer.Option(help="Of several in a CSV file: its name, or its position from 1.")
    ] = None,
    decimal: Annotated[
        DecimalMark | None, typer.Option(help="Of a CSV file that leaves 1.234 open.")
    ] = None,
    ranks_per_host: HostsOption = None,
    groups: Annotated[int, count_option("Routing groups, to keep on one host each.")] = 1,
    top_groups: Annotated[int | None, count_option("With --groups: groups a token picks.")] = None,
    top_k: Annotated[int | None, count_option("With --groups: experts a token.")] = None,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Place experts, and copies of hot ones, so that ranks get about as many tokens."""
    from tokenferry.planning.counts import read_counts  # Other commands start without NumPy.

    read = read_counts(counts, column, decimal and decimal.value)
    by_layer = isinstance(read, dict)
    layers = read if isinstance(read, dict) else {0: read}
    hosts = ranks_per_host[0] if ranks_per_host and len(ranks_per_host) == 1 else ranks_per_host
    results: dict[int, dict[str, Any]] = {}
    before = {}
    in_use = {} if current is None else read_placements(current, list(layers), by_layer)
    with output.progress(shown=sys.stderr.isatty()) as step:
        for layer, tokens in layers.items():
            step(f"Placing layer {layer}")
            routing, start = (groups, top_groups, top_k), in_use.get(layer)
            found = place(tokens, ranks, spare_slots, hosts or None, routing, start, max_moves)
            loads = _native.rank_loads(tokens, found.placement)
            before[layer] = _contiguous(tokens, ranks)
            results[layer] = {
                "placement": found.placement,
                "loads": loads,
                **_ratios([loads], [before[layer]]),
                "groups_kept": found.groups_kept,
            } | ({"moves": found.moves} if in_use else {})
    overall = _ratios([result["loads"] for result in results.values()], list(before.values()))
    first = next(iter(layers))
    title = f"{len(layers[first]):,} experts and {spare_slots:,} copies on {ranks:,} ranks"
    title += f", in each of {len(layers):,} layers" * (len(layers) > 1)
    if plot is not None:
        from tokenferry.planning import _plots  # matplotlib takes a second to import.

        if by_layer:
            _plots.draw_layers(plot, title, results)
        else:
            _plots.draw_loads(plot, title, before[first], results[first]["loads"])
    if json:
        listed = [{"layer": layer} | result for layer, result in results.items()]
        output.print_json({"layers": listed} | overall if by_layer else results[first])
        return
    if by_layer:
        _print_layers(title, results)
    else:
        _print_ranks(title, results[first])
    print(
        f"Hottest rank over the mean: {overall['hottest_over_mean']:.4f}; with contiguous experts,"
        f" {overall['contiguous_hottest_over_mean']:.4f}"
    )
    if in_use:
        print(f"Moves: {sum(result['moves'] for result in results.values()):,}")
    kept = sum(result["groups_kept"] for result in results.values())
    if kept:
        print("Each routing group is kept together" + f" in {kept} of the layers" * by_layer + ".")
    elif groups > 1:
        print("Routing groups are mixed: keeping them together saves nothing, or does not fit.")


def _contiguous(tokens: list[float], ranks: int) -> list[float]:
    share, extra = divmod(len(tokens), ranks)
    firsts = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
    return [sum(tokens[firsts[rank] : firsts[rank + 1]]) for rank in range(ranks)]


def _ratios(after: list[list[float]], before: list[list[float]]) -> dict[str, Any]:
    """Each layer waits for its own hottest rank, so those are what is added up."""
    mean = sum(map(sum, before)) / len(before[0])
    return {
        name: sum(map(max, loads)) / mean if mean else 1.0
        for name, loads in (("hottest_over_mean", after), ("contiguous_hottest_over_mean", before))
    }


def _print_ranks(title: str, result: dict[str, Any]) -> None:
    loads, placement = result["loads"], result["placement"]
    decimals = 0 if sum(loads) >= 100 * len(loads) else 3
    rows = [
        (str(rank), f"{load:,.{decimals}f}", " ".join(map(str, experts)))
        for rank, (load, experts) in enumerate(zip(loads, placement, strict=True))
    ]
    output.print_table(title, ("Rank", "Tokens", "Experts"), rows)


def _print_layers(title: str, results: dict[int, dict[str, Any]]) -> None:
    for layer, result in results.items():
        ranks = (" ".join(map(str, experts)) for experts in result["placement"])
        print(f"Layer {layer}: {' | '.join(ranks)}")
    print()
    rows = [
        (
            str(layer),
            f"{sum(result['loads']):,.0f}",
            f"{result['hottest_over_mean']:.4f}",
            f"{result['contiguous_hottest_over_mean']:.4f}",
        )
        for layer, result in results.items()
    ]
    output.print_table(title, ("Layer", "Tokens", "Hottest over the mean", "Contiguous"), rows)
