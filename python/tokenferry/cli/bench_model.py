"""`tokenferry bench model`: its options and its table."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from tokenferry.bench.ep import RankStage
from tokenferry.cli import bench_hosts, launch, output
from tokenferry.cli.bench_shared import TIME_HEADER, PlotOption, draw, time_cells
from tokenferry.cli.run import DtypeChoice
from tokenferry.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from tokenferry.bench.model import Result


def _width(default: int, most: int) -> Any:
    return typer.Option(min=1, max=most, help=f"Default: {default}.", rich_help_panel="Shape")


def model(
    ranks: bench_hosts.RanksOption = None,
    tokens: Annotated[int, typer.Option(min=1, help="Of a rank, as one sequence.")] = 1024,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face model, in place of random weights.")
    ] = None,
    layers: Annotated[int | None, _width(4, 256)] = None,
    hidden: Annotated[int | None, _width(2048, 2**16)] = None,
    expert_hidden: Annotated[int | None, _width(768, 2**16)] = None,
    experts: Annotated[int | None, _width(128, 4096)] = None,
    top_k: Annotated[int | None, _width(8, 32)] = None,
    vocabulary: Annotated[int | None, _width(4096, 2**20)] = None,
    dtype: Annotated[
        DtypeChoice, typer.Option(help="auto is 16 bits, or float32 where that is faster.")
    ] = DtypeChoice.AUTO,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    algorithm: bench_hosts.AlgorithmOption = bench_hosts.Algorithm.AUTO,
    certificate: bench_hosts.CertificateOption = None,
    key: bench_hosts.KeyOption = None,
    ca: bench_hosts.AuthorityOption = None,
    allow: bench_hosts.AllowOption = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed passes of each way.")] = 3,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """A MoE model's forward pass in transformers, with PyTorch's exchange and with tokenferry."""
    try:
        from tokenferry.bench import model as model_bench
        from tokenferry.run import answering
    except ModuleNotFoundError as error:
        raise Error(
            f"bench model needs transformers: pip install transformers ({error})"
        ) from error
    names = ("layers", "hidden", "expert_hidden", "experts", "top_k", "vocabulary")
    values = (layers, hidden, expert_hidden, experts, top_k, vocabulary)
    given = {name: value for name, value in zip(names, values, strict=True) if value}
    if model is not None and given:
        option = next(iter(given)).replace("_", "-")
        raise InvalidArgument(f"--model has a shape of its own, so it cannot go with --{option}")
    widths = model_bench.Widths(**given)
    if widths.top_k > widths.experts:
        raise InvalidArgument(
            f"--top-k must be at most --experts = {widths.experts}, got {widths.top_k}"
        )
    credentials = bench_hosts.credentials(certificate, key, ca, allow)
    answering.transformers.logging.set_verbosity_error()
    answering.transformers.logging.disable_progress_bar()
    with (
        launch.ranks(ranks, bench_hosts.default_ranks(device), device) as rank,
        output.progress(rank.index == 0) as step,
    ):
        stage, kind = RankStage(rank.device), answering._dtype(dtype.value, rank.device)
        if model is None:
            step("Making random weights")
            like = torch.bfloat16 if kind == "auto" else getattr(torch, kind)
            made = model_bench.random_model(widths, like, stage)
        else:
            step(f"Loading {model}")
            made = answering._load(answering.AutoModelForCausalLM, model, dtype=kind)
        bench = model_bench.ModelBench(made, stage, algorithm.value, credentials)
        result = bench.measure(tokens, rounds, step)
        bench.close()
    if rank.index > 0:
        return

    cluster, kind = bench_hosts.Cluster.of(stage), str(made.dtype).removeprefix("torch.")
    name = model or str(widths)
    title = f"{name}\n{tokens:,} tokens a rank, {kind}, {cluster.where}; {cluster.hardware}"
    if json:
        setting = {"model": model} | ({} if model else asdict(widths))
        setting |= {"tokens": tokens, "dtype": kind, "algorithm": algorithm.value}
        output.print_json(asdict(cluster) | setting | asdict(result))
    else:
        print_result(title, result)
    draw(plot, title, {"Forward pass": result.timings})


def print_result(title: str, result: "Result") -> None:
    *_, baseline = result.timings.values()
    rows = [
        (
            *time_cells(way, timing),
            f"{timing.median / baseline.median:.2f}",
            f"{result.exchange_share[way]:.1%}",
        )
        for way, timing in result.timings.items()
    ]
    output.print_table(title, (*TIME_HEADER, "/ PyTorch", "In the exchange"), rows)
    print("The exchange's share includes the wait for other ranks.")
    print(f"The two ways' logits differ by {result.difference:.1e} of their size.")
