"""`tokenferry bench ttft`: its options and its tables."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from tokenferry._text import printable
from tokenferry.bench.cache import CHUNK_TOKENS, PAGE_TOKENS
from tokenferry.cli import bench_shared as shared
from tokenferry.cli import launch, output
from tokenferry.errors import InvalidArgument

if TYPE_CHECKING:
    from tokenferry.bench.ttft import Case, Setting

_TITLES = {
    "qwen2.5-7b": "Qwen2.5-7B's KV shape: time to first token",
    "openpangu-ultra": "openPangu-Ultra's KV shape: the transfer alone",
}


def ttft(
    tokens: Annotated[
        list[int] | None,
        typer.Option(
            min=CHUNK_TOKENS,
            max=2**30,
            help=f"Cached, a multiple of {CHUNK_TOKENS}; repeatable. Default: 32768, 131072 and"
            " 1048576 on a GPU, else a sixteenth of each.",
        ),
    ] = None,
    sample: shared.SampleOption = None,
    noise: shared.NoiseFlag = False,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    seconds: shared.SecondsOption = 0.5,
    json: output.JsonFlag = False,
    plot: shared.PlotOption = None,
) -> None:
    """The time to first token after a long cached prefix. A CPU runs a smaller model."""
    for count in tokens or []:
        if count % CHUNK_TOKENS:
            raise InvalidArgument(f"--tokens must be a multiple of {CHUNK_TOKENS}, got {count}")
    from tokenferry.bench import ttft as ttft_bench  # The causal bias imports PyTorch's compiler.

    chosen = launch.pick_device(device)
    scaled_down = chosen.type != "cuda"
    setting = ttft_bench.SMALL if scaled_down else ttft_bench.FULL
    lengths = sorted(set(tokens or setting.cached_tokens))
    with output.progress() as step:
        values = shared.choose_sample(sample, noise, step)
        bench = ttft_bench.FirstTokenBench(setting, values, chosen, seconds, step)
        for name in setting.shapes:
            bench.require_memory(name, lengths[-1])  # Before any measurement, so that none is lost.
        cases = [bench.measure(name, count) for name in setting.shapes for count in lengths]

    hardware = shared.describe_hardware(chosen, 1)
    notes = [f"Model: {_describe(setting)}."]
    if scaled_down:
        notes = [f"Scaled down for a CPU: {_describe(setting)}."]
        notes.append(f"A GPU runs {_describe(ttft_bench.FULL)}.")
    notes += [
        "Random weights, one set for all layers.",
        f"BF16 KV from {values.source}, in shuffled {PAGE_TOKENS}-token pages.",
        f"Attention: {ttft_bench.ATTENTION}.",
    ]
    if json:
        output.print_json(
            {
                "hardware": hardware,
                "sample": values.source,
                "attention": ttft_bench.ATTENTION,
                "scaled_down": scaled_down,
                "setting": asdict(setting) | {"dtype": _dtype(setting), "cached_tokens": lengths},
                "notes": notes,
                "cases": [asdict(case) for case in cases],
            }
        )
    else:
        print(printable("\n".join([f"Time to first token; {hardware}", *notes, ""])))
        for case in cases:
            _print_case(case)
    if plot is not None:
        from tokenferry.bench.plot import draw_first_token

        rows = {
            title: {_length(case): case.timings for case in cases if case.shape == name}
            for name, title in _TITLES.items()
        }
        title = f"Resuming a cached context{', scaled down' * scaled_down}: {hardware}"
        legend = "Medians; less is better. Each panel has its own scale, and a broken bar is cut."
        draw_first_token(plot, title, " ".join([legend, *notes]), rows)


def _dtype(setting: "Setting") -> str:
    return str(setting.dtype).removeprefix("torch.")


def _describe(setting: "Setting") -> str:
    widths, (model, transfer) = setting.widths, setting.shapes.values()
    return (
        f"{setting.new_tokens} new tokens in {_dtype(setting)}, {model.layers} layers, hidden"
        f" {widths.hidden}, {widths.heads} heads, {model.token[0]} KV heads of {model.token[1]},"
        f" MLP {widths.mlp}, vocabulary {widths.vocabulary}; {transfer.layers} layers of MLA"
        f" {transfer.token[0]} for the transfer"
    )


def _length(case: "Case") -> str:
    count = f"{case.tokens:,}"
    for unit, size in (("K", 2**10), ("M", 2**20)):
        if case.tokens % size == 0:
            count = f"{case.tokens // size}{unit}"
    return f"{count} cached tokens, {output.amount(case.bytes)}"


def _print_case(case: "Case") -> None:
    name = f"{_TITLES[case.shape]}; {_length(case)}\n"
    name += f"Raw / stored {case.bytes / case.stored_bytes:.3f}"
    name += f"; staging on the device {output.amount(case.staging_bytes)}"
    name += "; the candidates took turns in host memory" * case.took_turns
    shared.print_times(name, case.timings, ["pytorch_pipeline"])
