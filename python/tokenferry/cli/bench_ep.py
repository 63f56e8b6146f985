"""`tokenferry bench ep`: its options and its tables."""

from dataclasses import asdict
from typing import Annotated

import typer

from tokenferry.bench import ep as ep_bench
from tokenferry.cli import bench_hosts, launch, output
from tokenferry.cli import bench_shared as shared
from tokenferry.errors import InvalidArgument


def ep(
    ranks: bench_hosts.RanksOption = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, help="Of a rank; repeatable. Default: 1, 128, 4096.")
    ] = None,
    hidden: Annotated[int, typer.Option(min=1)] = 7168,
    top_k: Annotated[int, typer.Option(min=1, max=32)] = 8,
    experts: Annotated[int, typer.Option(min=1, max=4096)] = 256,
    device: launch.DeviceOption = launch.DeviceChoice.AUTO,
    algorithm: bench_hosts.AlgorithmOption = bench_hosts.Algorithm.AUTO,
    backend: bench_hosts.BackendOption = bench_hosts.Backend.AUTO,
    certificate: bench_hosts.CertificateOption = None,
    key: bench_hosts.KeyOption = None,
    ca: bench_hosts.AuthorityOption = None,
    allow: bench_hosts.AllowOption = None,
    mpi: Annotated[bool, typer.Option("--mpi", help="Under mpiexec: also time MPI.")] = False,
    seconds: shared.SecondsOption = 2.0,
    json: output.JsonFlag = False,
    plot: shared.PlotOption = None,
) -> None:
    """A BF16 round trip of dispatch and combine."""
    if top_k > experts:
        raise InvalidArgument(f"--top-k must be at most --experts = {experts}, got {top_k}")
    if mpi and device == launch.DeviceChoice.CUDA:
        raise InvalidArgument("--mpi measures the CPU, so it cannot go with --device cuda")
    device = launch.DeviceChoice.CPU if mpi else device
    credentials = bench_hosts.credentials(certificate, key, ca, allow)
    shape = ep_bench.Shape(hidden, top_k, experts)
    default = bench_hosts.default_ranks(device, any_device=True)
    with (
        launch.ranks(ranks, default, device, mpi, any_device=True) as rank,
        output.progress(rank.index == 0) as step,
    ):
        if experts % rank.count:
            raise InvalidArgument(
                f"--experts must divide among {rank.count} ranks for the baselines, got {experts}"
            )
        bench = ep_bench.ExchangeBench(
            shape, rank.device, rank.mpi, algorithm.value, credentials, backend.value
        )
        cases = []
        for count in tokens or [1, 128, 4096]:
            step(f"Timing {count:,} tokens a rank")
            cases.append(bench.measure(count, seconds))
    if rank.index > 0:
        return

    cluster = bench_hosts.Cluster.of(bench.stage)
    title = f"Round trip, {cluster.where}, H {hidden}, top-{top_k} of {experts}; {cluster.hardware}"
    panels = {f"Tokens a rank: {case.tokens:,}": case.timings for case in cases}
    if json:
        setting = asdict(cluster) | asdict(shape) | {"algorithm": algorithm.value}
        output.print_json(setting | {"cases": [asdict(case) for case in cases]})
    else:
        print(f"{title}\n")
        for case in cases:
            name = f"Tokens a rank: {case.tokens:,}; buffers {output.amount(case.buffer_bytes)}"
            name += f" for {output.amount(case.traffic_bytes)} of rows sent and received"
            shared.print_times(name, case.timings, ["floor", "tokenferry"])
            if case.network_bytes:
                rows = [(way, output.amount(size)) for way, size in case.network_bytes.items()]
                output.print_table(
                    "Between hosts in a round trip, without TCP's headers", None, rows
                )
    shared.draw(plot, title, panels)
