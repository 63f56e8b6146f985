"""`tokenferry balance`."""

from pathlib import Path
from typing import Annotated

import typer

from tokenferry import _native
from tokenferry.cli import output
from tokenferry.cli.plan import HostsOption, PlotOption, count_option
from tokenferry.planning.counts import read_counts
from tokenferry.planning.placement import place


def balance(
    counts: Annotated[Path, typer.Argument(help="Tokens an expert: a JSON list or a CSV column.")],
    ranks: Annotated[int, count_option("Over all hosts.")],
    spare_slots: Annotated[int, count_option("Extra copies, over all ranks.", low=0)] = 0,
    column: Annotated[
        str | None, typer.Option(help="Of several in a CSV file: its name, or its position from 1.")
    ] = None,
    ranks_per_host: HostsOption = None,
    groups: Annotated[int, count_option("Routing groups, to keep on one host each.")] = 1,
    top_groups: Annotated[int | None, count_option("With --groups: groups a token picks.")] = None,
    top_k: Annotated[int | None, count_option("With --groups: experts a token.")] = None,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """Place experts, and copies of hot ones, so that ranks get about as many tokens."""
    tokens = read_counts(counts, column)
    hosts = ranks_per_host[0] if ranks_per_host and len(ranks_per_host) == 1 else ranks_per_host
    found = place(tokens, ranks, spare_slots, hosts or None, (groups, top_groups, top_k))
    placement = found.placement
    loads = _native.rank_loads(tokens, placement)
    share, extra = divmod(len(tokens), ranks)
    firsts = [rank * share + min(rank, extra) for rank in range(ranks + 1)]
    contiguous = [sum(tokens[firsts[rank] : firsts[rank + 1]]) for rank in range(ranks)]
    mean = sum(tokens) / ranks
    after, before = (max(each) / mean if mean else 1.0 for each in (loads, contiguous))

    title = f"{len(tokens):,} experts and {spare_slots:,} copies on {ranks:,} ranks"
    if plot is not None:
        from tokenferry.cli import plan_plots  # matplotlib takes a second to import.

        plan_plots.draw_loads(plot, title, contiguous, loads)
    if json:
        output.print_json(
            {
                "placement": placement,
                "loads": loads,
                "hottest_over_mean": after,
                "contiguous_hottest_over_mean": before,
                "groups_kept": found.groups_kept,
            }
        )
        return
    rows = [
        (str(rank), f"{load:,.{0 if mean >= 100 else 3}f}", " ".join(map(str, experts)))
        for rank, (load, experts) in enumerate(zip(loads, placement, strict=True))
    ]
    output.print_table(title, ("Rank", "Tokens", "Experts"), rows)
    print(f"Hottest rank over the mean: {after:.4f}; with contiguous experts, {before:.4f}")
    if found.groups_kept:
        print("Each routing group is kept together.")
    elif groups > 1:
        print("Routing groups are mixed: keeping them together saves nothing, or does not fit.")
