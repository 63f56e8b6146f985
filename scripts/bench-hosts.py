#!/usr/bin/env python
"""Measures tokenferry between two hosts of two ranks, each figure beside its baseline.

The hosts are network namespaces on this machine, joined by a link that `tc tbf` shapes. It needs
iproute2, the right to make namespaces, pytest, transformers, and 14 GiB of memory for the model.
The part `floor` has one rank on each host and no shaping, and needs `pip install mpich`.
"""

import argparse
import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

from tokenferry import Credentials, _native, _ucx
from tokenferry.bench.ep import RankStage, Shape, check_round_trip, round_trip
from tokenferry.bench.ep_baselines import torch_round_trip
from tokenferry.bench.model import ModelBench, Result, Widths, random_model
from tokenferry.bench.network import NetworkBench
from tokenferry.bench.tune import Tuner
from tokenferry.cli import bench_model, output, tune
from tokenferry.cli.bench_shared import describe_hardware, print_times

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/python/support"))
from hosts import INTERFACE, Hosts
from ranks import own_hosts, run_ranks

CPU = torch.device("cpu")
SHAPE = Shape(hidden=7168, top_k=8, experts=256)
TOKENS = 1024
MBIT = 1000
BASELINE = "pytorch_gloo"


def set_rate(mbit: int) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        own_hosts().shape(f"{mbit}mbit")
    dist.barrier()


def sent_by(call: Callable[[], object]) -> int:
    """The bytes that leave both hosts during a call, by their interfaces' counters."""

    def count() -> int:
        dist.barrier()
        sent: int = sum(own_hosts().sent_bytes())
        dist.barrier()
        return sent

    before = count()
    call()
    return count() - before


def proof_in(folder: Path) -> Credentials:
    return Credentials(folder / "host.pem", folder / "host.key", folder / "ca.pem", ["host"])


def round_trips(
    stage: RankStage, stack: ExitStack, folder: Path
) -> dict[str, Callable[[], torch.Tensor]]:
    """All but `unpacked` are groups as a user gets them, which pack on this link."""
    set_rate(MBIT)
    proof = proof_in(folder)
    inputs = SHAPE.inputs(TOKENS, CPU)
    trips: dict[str, Callable[[], torch.Tensor]] = {}
    trips[BASELINE] = partial(torch_round_trip, *inputs, SHAPE.experts, None)
    for name, credentials in {"unpacked": None, "tokenferry": None, "sealed": proof}.items():
        group = stack.enter_context(SHAPE.group(stage, TOKENS, credentials=credentials))
        if name == "unpacked":
            group._native.choose([(0, True, False)])
        trips[name] = partial(round_trip, group, inputs)
    for name, trip in trips.items():
        check_round_trip(name, trip(), inputs[0])
    return trips


def measure_bytes(rank: int, options: argparse.Namespace) -> dict[str, int]:
    with ExitStack() as stack:
        trips = round_trips(RankStage(CPU), stack, options.folder)
        return {name: sent_by(trip) for name, trip in trips.items()}


def show_bytes(sent: dict[str, int]) -> list[tuple[str, float, str]]:
    shares = {name: size / sent[BASELINE] for name, size in sent.items()}
    rows = [(name, output.amount(sent[name]), f"{shares[name]:.3f}") for name in sent]
    title = f"Between hosts in a round trip of {TOKENS:,} tokens a rank"
    output.print_table(title, ("", "Bytes", "/ PyTorch"), rows)
    return [
        ("Bytes over the baseline's, unpacked", shares["unpacked"], "at most 0.27"),
        ("Bytes over the baseline's, packed", shares["tokenferry"], "at most 0.22"),
    ]


def measure_trip(rank: int, options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as stack:
        stage = RankStage(CPU)
        return stage.in_turns(round_trips(stage, stack, options.folder), turns=5)


def show_trip(timings: dict[str, Any]) -> list[tuple[str, float, str]]:
    print_times(f"Round trip of {TOKENS:,} tokens a rank at {MBIT} Mbit/s", timings, [BASELINE])
    # A host sends half of its two ranks' rows, and as many replies.
    wire = output.duration(2 * TOKENS * SHAPE.top_k * SHAPE.hidden * 16 / (MBIT * 1e6))
    print(f"The link alone needs {wire} for the baseline's rows.\n")
    gains = {name: timings[BASELINE].median / timing.median for name, timing in timings.items()}
    return [
        ("Round trip, times as fast", gains["tokenferry"], "at least 3"),
        ("Round trip sealed, times as fast", gains["sealed"], "at least 2.5"),
    ]


def time_model(widths: Widths, tokens: int, mbit: int, rounds: int) -> Result:
    gc.collect()  # An earlier model and its hooks refer to each other.
    set_rate(mbit)
    stage = RankStage(CPU)
    bench = ModelBench(random_model(widths, torch.float32, stage), stage)
    result = bench.measure(tokens, rounds, lambda step: None)
    bench.close()
    return result


def rate_for_share(share: float, tokens: int) -> int:
    """Times one layer, and scales the link's rate until the baseline has about that share."""
    mbit = MBIT
    for _ in range(3):
        found = time_model(Widths(layers=1), tokens, mbit, rounds=1).exchange_share[BASELINE]
        mbit = round(mbit * (found / (1 - found)) / (share / (1 - share)))
        if abs(found - share) < 0.04:
            break
    return mbit


def measure_model(rank: int, options: argparse.Namespace) -> dict[str, Any]:
    tokens = options.model_tokens
    mbit = options.model_mbit or rate_for_share(0.35, tokens)
    result = time_model(Widths(), tokens, mbit, rounds=3)
    return {"model": str(Widths()), "tokens": tokens, "mbit": mbit, "result": result}


def show_model(found: dict[str, Any]) -> list[tuple[str, float, str]]:
    result = found["result"]
    title = f"{found['model']}\n{found['tokens']:,} tokens a rank, float32, {found['mbit']} Mbit/s"
    bench_model.print_result(title, result)
    print()
    saved = 1 - result.timings["tokenferry"].median / result.timings[BASELINE].median
    return [
        (
            "Model: the baseline's share in the exchange",
            result.exchange_share[BASELINE],
            "0.3 to 0.4",
        ),
        ("Model: time saved", saved, "at least 0.2"),
    ]


def measure_training(rank: int, options: argparse.Namespace) -> dict[str, Any]:
    """Each case runs at its own rate, at which the baseline has about 35% in the exchange."""
    from tokenferry.bench.training import MICRO_BATCH, PREFILL, STEP, TrainingBench

    tokens, widths, mbit = options.model_tokens, Widths(layers=1), options.model_mbit or MBIT // 4
    set_rate(mbit)
    bench, results = TrainingBench(widths, torch.float32, RankStage(CPU)), {}
    bench.baseline_share(PREFILL, tokens)  # FSDP gathers the weights.
    for case in (PREFILL, MICRO_BATCH):
        for _ in range(0 if options.model_mbit else 3):
            found = bench.baseline_share(case, tokens)
            if abs(found - 0.35) < 0.03:
                break
            set_rate(mbit := round(mbit * (found / (1 - found)) / (0.35 / 0.65)))
        results[f"{case} at {mbit} Mbit/s"] = bench.measure(case, tokens, 2, lambda step: None)
    if options.whole_step:
        results[f"{STEP} at {mbit} Mbit/s"] = bench.measure(STEP, tokens, 2, lambda step: None)
    return {"model": str(widths), "tokens": tokens, "results": results}


def show_training(found: dict[str, Any]) -> list[tuple[str, float, str]]:
    title = f"{found['model']}\n{found['tokens']:,} tokens a rank, float32, one rank a host"
    bench_model.print_cases(title, found["results"])
    print()
    targets = []
    for case, result in found["results"].items():
        share = result.exchange_share["all_to_all"]
        saved = 1 - result.timings["tokenferry"].median / result.timings["all_to_all"].median
        target = "at least 0.2" if share >= 0.3 else "at least 0"
        targets.append((f"{case}: time saved, with {share:.0%} in the exchange", saved, target))
    return targets


def measure_auto(rank: int, options: argparse.Namespace) -> dict[int, Any]:
    stage, cases = RankStage(CPU), {}
    for mbit in options.auto_mbit:
        set_rate(mbit)
        tuner = Tuner(stage, SHAPE, max(options.auto_tokens))
        cases[mbit] = [tuner.measure(tokens, seconds=0.5) for tokens in options.auto_tokens]
        tuner.close()
    return cases


def show_auto(found: dict[int, Any]) -> list[tuple[str, float, str]]:
    targets = []
    for mbit, cases in found.items():
        tune.print_cases(f"Round trip at {mbit} Mbit/s", cases)
        worst = max(case.auto_over_best for case in cases)
        targets.append((f"auto over the best at {mbit} Mbit/s, at worst", worst, "at most 1.1"))
    return targets


def launch_floor(options: argparse.Namespace) -> Any:
    """MPICH's launcher reaches its ranks through a descriptor, so they can be in any namespace."""
    mpiexec = shutil.which("mpiexec.hydra")
    if mpiexec is None:
        sys.exit("bench-hosts: floor needs MPICH for its baseline: pip install mpich")
    variables = {
        "GLOO_SOCKET_IFNAME": INTERFACE,
        "TOKENFERRY_THREADS": "1",
        "TOKENFERRY_TUNING": f"{options.folder}/tuning.json",
        "MPIR_CVAR_NOLOCAL": "1",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": INTERFACE,
    }
    with Hosts(2) as hosts:
        (options.folder / "floor.in").write_bytes(pickle.dumps((options, hosts.address(0))))
        rank = [sys.executable, __file__, "--floor-rank", options.folder]
        first, second = (["-n", "1", *hosts.command(host, rank)] for host in range(2))
        line = [mpiexec, "-launcher", "fork", "-iface", "lo", *first, ":", *second]
        subprocess.run(line, env=os.environ | variables, check=True)
    return pickle.loads((options.folder / "floor.out").read_bytes())


def floor_rank(folder: Path) -> None:
    _native.load_ucx(_ucx.wheel_library())  # Before MPICH loads a copy of its own.
    from mpi4py import MPI

    options, address = pickle.loads((folder / "floor.in").read_bytes())
    world = MPI.COMM_WORLD
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "floor.store"), 2)
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=2)
    with ExitStack() as stack, torch.no_grad():
        sizes = options.floor_tokens
        bench = NetworkBench(stack, SHAPE, max(sizes), address, proof_in(folder))
        trips = {tokens: bench.round_trips(tokens, 0.5, world) for tokens in sizes}
        found = {"trips": trips, "gil": bench.beside_the_gil(min(max(sizes), TOKENS), turns=15)}
    if world.rank == 0:
        (folder / "floor.out").write_bytes(pickle.dumps(found))
    dist.destroy_process_group()


def show_floor(found: dict[str, Any]) -> list[tuple[str, float, str]]:
    targets = []
    for tokens, timings in found["trips"].items():
        print_times(f"Round trip of {tokens:,} tokens a rank, unshaped", timings, ["floor", "mpi"])
        own = timings["tokenferry"].median
        if tokens <= 16:
            over_floor, sealed = own / timings["floor"].median, timings["sealed"].median / own
            targets.append((f"{tokens} tokens, over the floor", over_floor, "at most 2"))
            targets.append((f"{tokens} tokens, sealed over unsealed", sealed, "at most 1.3"))
        target = "at most 1" if tokens >= 16 else ""
        targets.append((f"{tokens:,} tokens, over MPI", own / timings["mpi"].median, target))
    slowed = found["gil"]["gil_held"] / found["gil"]["alone"]
    return [*targets, ("wait=False with the GIL held, over alone", slowed, "at most 1.2")]


PARTS: dict[str, tuple[Callable[..., Any], Callable[[Any], list[tuple[str, float, str]]]]] = {
    "bytes": (measure_bytes, show_bytes),
    "trip": (measure_trip, show_trip),
    "floor": (launch_floor, show_floor),
    "model": (measure_model, show_model),
    "train": (measure_training, show_training),
    "auto": (measure_auto, show_auto),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = partial(parser.add_argument, type=positive, metavar="N")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    add("--model-tokens", default=1024, help="of a rank")
    add("--model-mbit", help="by default trials find the rate that gives a share of 35%%")
    parser.add_argument(
        "--whole-step", action="store_true", help="train: also with FSDP's reduction and the update"
    )
    add("--auto-mbit", nargs="+", default=[500, 2000, 10000], help="link rates")
    add("--auto-tokens", nargs="+", default=tune.TOKENS, help="of a rank")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    add("--floor-tokens", nargs="+", default=[1, 16, 128, 1024, 4096], help="of a rank")
    parser.add_argument("--floor-rank", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.floor_rank:
        floor_rank(options.floor_rank)
        return
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"a part must be one of {', '.join(PARTS)}, got {unknown.pop()}")

    hardware = describe_hardware(CPU, 4)
    print(f"2 hosts of 2 ranks, or of 1 for train and floor, on {os.cpu_count()} cores; {hardware}")
    print(f"Round trips have H {SHAPE.hidden}, top-{SHAPE.top_k} of {SHAPE.experts}, BF16\n")
    figures: dict[str, Any] = {"hardware": hardware}
    targets = []
    with tempfile.TemporaryDirectory() as folder:
        options.folder = Path(folder)
        _native.generate_certificates(os.fsencode(folder), [b"host"])
        for part in options.parts or PARTS:
            print(f"Measuring {part} ...", file=sys.stderr)
            measure, show = PARTS[part]
            hosts = [1, 1] if part == "train" else [2, 2]
            try:
                if part == "floor":
                    figures[part] = measure(options)
                else:
                    figures[part] = run_ranks(sum(hosts), measure, options, hosts=hosts)[0]
            except pytest.skip.Exception as reason:
                sys.exit(f"bench-hosts: {reason}")
            targets += show(figures[part])
    rows = [(name, f"{value:.3f}", target) for name, value, target in targets]
    output.print_table("Targets", ("", "Measured", "Target"), rows)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2, default=asdict))


if __name__ == "__main__":
    main()
