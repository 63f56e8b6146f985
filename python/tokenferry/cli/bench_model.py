"""`tokenferry bench model`: its options and its table."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from tokenferry.bench.ep import RankStage
from tokenferry.cli import bench_hosts, launch, output
from tokenferry.cli.bench_shared import TIME_HEADER, PlotOption, draw, time_cells
from tokenferry.cli.run import DtypeChoice
from tokenferry.credentials import Credentials
from tokenferry.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from tokenferry.bench.model import Result, Widths


def _width(default: int | str, most: int) -> Any:
    return typer.Option(min=1, max=most, help=f"Default: {default}.", rich_help_panel="Shape")


def model(
    ranks: bench_hosts.RanksOption = None,
    tokens: Annotated[int, typer.Option(min=1, help="Of a rank, as one sequence.")] = 1024,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face model, in place of random weights.")
    ] = None,
    layers: Annotated[int | None, _width("4, or 1 with --train", 256)] = None,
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
    train: Annotated[
        bool,
        typer.Option(
            "--train", help="Prefill and training under FSDP, beside transformers' all_to_all."
        ),
    ] = False,
    json: output.JsonFlag = False,
    plot: PlotOption = None,
) -> None:
    """A MoE model's forward pass in transformers, with PyTorch's exchange and with tokenferry."""
    try:
        from tokenferry.bench import model as model_bench
        from tokenferry.run import loading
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
    if train and model is not None:
        raise InvalidArgument("--train makes random weights, so it cannot go with --model")
    widths = model_bench.Widths(**({"layers": 1} if train else {}) | given)
    if widths.top_k > widths.experts:
        raise InvalidArgument(
            f"--top-k must be at most --experts = {widths.experts}, got {widths.top_k}"
        )
    credentials = bench_hosts.credentials(certificate, key, ca, allow)
    loading.quieten_transformers()
    with (
        launch.ranks(ranks, bench_hosts.default_ranks(device), device) as rank,
        output.progress(rank.index == 0) as step,
    ):
        stage, kind = RankStage(rank.device), loading.choose_dtype(dtype.value, rank.device)
        like = torch.bfloat16 if kind == "auto" else getattr(torch, kind)
        if train:
            results = _train(
                widths, like, stage, algorithm.value, credentials, tokens, rounds, step
            )
        else:
            if model is None:
                step("Making random weights")
                made = model_bench.random_model(widths, like, stage)
            else:
                step(f"Loading {model}")
                made = loading.load(loading.AutoModelForCausalLM, model, dtype=kind)
            bench = model_bench.ModelBench(made, stage, algorithm.value, credentials)
            results, like = {"Forward pass": bench.measure(tokens, rounds, step)}, made.dtype
            bench.close()
    if rank.index > 0:
        return

    cluster, kind = bench_hosts.Cluster.of(stage), str(like).removeprefix("torch.")
    name = model or str(widths)
    title = f"{name}\n{tokens:,} tokens a rank, {kind}, {cluster.where}; {cluster.hardware}"
    if json:
        setting = {"model": model} | ({} if model else asdict(widths))
        setting |= {"tokens": tokens, "dtype": kind, "algorithm": algorithm.value}
        cases = {case: asdict(result) for case, result in results.items()}
        output.print_json(
            asdict(cluster) | setting | ({"cases": cases} if train else cases["Forward pass"])
        )
    elif train:
        print_cases(title, results)
    else:
        print_result(title, results["Forward pass"])
    draw(plot, title, {case: result.timings for case, result in results.items()})


def _train(
    widths: "Widths",
    dtype: torch.dtype,
    stage: RankStage,
    algorithm: str,
    credentials: Credentials | None,
    tokens: int,
    rounds: int,
    step: Callable[[str], None],
) -> dict[str, "Result"]:
    try:
        from tokenferry.bench import training
    except ModuleNotFoundError as error:
        raise Error(f"bench model --train needs a newer transformers ({error})") from error
    step("Making random weights")
    bench = training.TrainingBench(widths, dtype, stage, algorithm, credentials)
    cases = (training.PREFILL, training.STEP)
    return {case: bench.measure(case, tokens, rounds, step) for case in cases}


def print_cases(title: str, results: dict[str, "Result"]) -> None:
    rows = [row for case, result in results.items() for row in _rows(result, f"{case}: ")]
    output.print_table(title, (*TIME_HEADER, "/ all_to_all", "In the exchange"), rows)
    print("The exchange's share includes the wait for other ranks.")
    worst = max(result.difference for result in results.values())
    print(f"The two ways' logits and gradients differ by up to {worst:.1e} of their size.")


def _rows(result: "Result", label: str = "") -> list[tuple[str, ...]]:
    *_, baseline = result.timings.values()
    return [
        (
            *time_cells(label + way, timing),
            f"{timing.median / baseline.median:.2f}",
            f"{result.exchange_share[way]:.1%}",
        )
        for way, timing in result.timings.items()
    ]


def print_result(title: str, result: "Result") -> None:
    output.print_table(title, (*TIME_HEADER, "/ PyTorch", "In the exchange"), _rows(result))
    print("The exchange's share includes the wait for other ranks.")
    print(f"The two ways' logits differ by {result.difference:.1e} of their size.")
