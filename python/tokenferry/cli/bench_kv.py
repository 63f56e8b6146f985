"""`tokenferry bench kv` and `tokenferry bench sample`: their options and tables."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tokenferry._arguments import size as parse_size
from tokenferry._backends import choose_backend
from tokenferry._text import printable
from tokenferry.bench import contention, short_loads
from tokenferry.bench import kv as kv_bench
from tokenferry.bench import sample as kv_sample
from tokenferry.bench.cache import PAGE_TOKENS
from tokenferry.cli import bench_shared as shared
from tokenferry.cli import launch, output
from tokenferry.cli.bench_hosts import Backend, BackendOption
from tokenferry.errors import InvalidArgument


def kv(
    size: Annotated[
        str | None, typer.Option(help="Of the KV to move. Default: 4GiB on a GPU, else 1GiB.")
    ] = None,
    sample: shared.SampleOption = None,
    noise: shared.NoiseFlag = False,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    backend: BackendOption = Backend.AUTO,
    seconds: shared.SecondsOption = 2.0,
    json: output.JsonFlag = False,
    plot: shared.PlotOption = None,
) -> None:
    """Restore into shuffled pages and save, both plain and packed and sealed; look up 1M tokens."""
    chosen = launch.other_accelerator(device) or launch.pick_device(device)
    engine = choose_backend("bench kv", backend.value, chosen)
    wanted = parse_size("bench kv", "--size", size or ("1GiB" if chosen.type == "cpu" else "4GiB"))
    if wanted < 1:
        raise InvalidArgument(f"--size must be positive, got {size}")
    cases = []
    with output.progress() as step:
        values = shared.choose_sample(sample, noise, step)
        for name in kv_bench.SHAPES:
            step(f"Timing transfers of {name}")
            cases.append(kv_bench.measure_transfers(name, wanted, values, chosen, seconds, engine))
        step("Timing a short load behind a long one")
        short = short_loads.measure(cases[0].tokens, values, chosen, engine)
        step("Timing lookups")
        lookup = kv_bench.measure_lookup(seconds)

    hardware = shared.describe_hardware(chosen, 1)
    title = f"KV from {values.source}, in shuffled {PAGE_TOKENS}-token pages\n{hardware}"
    title += f"; {engine} back end"
    named = {f"{c.shape}: {c.tokens:,} tokens, {output.amount(c.bytes)}": c for c in cases}
    lookup_name = f"Lookup of {kv_bench.LOOKUP_TOKENS:,} tokens"
    if json:
        lookups = {name: asdict(timing) for name, timing in lookup.items()}
        figures = [asdict(case) | {"ratios": case.ratios()} for case in cases]
        output.print_json(
            {
                "hardware": hardware,
                "backend": engine,
                "sample": values.source,
                "cases": figures,
                "lookup": lookups,
                "short_load": {name: asdict(timing) for name, timing in short.items()},
            }
        )
    else:
        print(printable(f"{title}\n"))
        for name, case in named.items():
            _print_case(name, case)
        short_name = f"One chunk behind {cases[0].tokens:,} tokens"
        shared.print_times(
            f"{short_name} (target: {short_loads.TARGET} times alone)", short, ["alone"]
        )
        shared.print_times(lookup_name, lookup, ["sha256"])
    shared.draw(
        plot, title, {name: case.timings for name, case in named.items()} | {lookup_name: lookup}
    )


def sample(
    file: Annotated[
        Path | None,
        typer.Argument(help="Default: ~/.cache/tokenferry/kv-sample.npy.", dir_okay=False),
    ] = None,
) -> None:
    """Write the sample of real KV that kv and ttft use, or check the one that is there."""
    with output.progress() as step:
        layers, _, tokens, channels = shared.choose_sample(file, False, step).values.shape
    held = f"keys and values of {layers} layers, {tokens} tokens of {channels} channels"
    print(printable(f"{file or kv_sample.default_path()}: {held}"))


def _print_case(name: str, case: kv_bench.Case) -> None:
    copy = case.timings["copy"].median
    rows = [
        (
            *shared.time_cells(label, t),
            f"{case.bytes / t.median / 1e9:.1f}",
            f"{copy / t.median:.2f}",
        )
        for label, t in case.timings.items()
    ]
    output.print_table(name, (*shared.TIME_HEADER, "GB/s", "Rate / copy's"), rows)

    ratios = case.ratios()
    figures = [
        ("Raw / stored", f"{ratios['raw_over_stored']:.3f}"),
        ("Staging on the device", output.amount(case.staging_bytes)),
    ]
    for key, (ours, baseline) in kv_bench.RATIOS.items():
        if key in ratios:
            figures.append((f"Rate of {ours} / {baseline}'s", f"{ratios[key]:.2f}"))
    output.print_table(f"{case.shape}, packed and sealed", None, figures)
    if case.products:
        _print_contention(case, case.products)


def _print_contention(case: kv_bench.Case, products: contention.Contention) -> None:
    ratios, copy = products.ratios(), products.copy_beside.median
    rows = [
        (label, f"{case.bytes / t.median / 1e9:.1f}", f"{copy / t.median:.2f}", f"{slowdown:.1%}")
        for label, t, slowdown in (
            ("copy", products.copy_beside, ratios["product_slowdown_by_copy"]),
            ("sealed_restore", products.restore_beside, ratios["product_slowdown"]),
        )
    ]
    alone = output.duration(products.product_alone.median)
    title = (
        f"{case.shape}, beside {products.dtype} products of {products.side} cubed ({alone} alone)"
    )
    output.print_table(title, ("", "GB/s", "Rate / copy's", "Products' slowdown"), rows)
