#!/usr/bin/env python
"""Measures rebalancing and recovery on the CPU, each beside its baseline.

scripts/bench-elastic.py moves [FILE]    # balance from the placement in use, and afresh
scripts/bench-elastic.py skew            # a skewed model on 2 ranks, around rebalance()
scripts/bench-elastic.py recovery        # from a killed rank to the survivor's next token
scripts/bench-elastic.py cost            # elastic=True while nothing fails

FILE is a JSON list of objects with `layer` and `counts`, such as OLMoE's for several domains.
"""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import transformers
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from tokenferry import ExpertGroup, _native, balance
from tokenferry.integrations.transformers import load_spread
from tokenferry.integrations.transformers._rereading import Checkpoint

EXPERTS, HIDDEN = 16, 512


def heat(counts: Any, placement: list[list[int]]) -> float:
    loads = _native.rank_loads([float(count) for count in counts], placement)
    return max(loads) / statistics.mean(loads)


def moved(before: list[list[int]], after: list[list[int]]) -> int:
    return sum(len(set(new) - set(old)) for old, new in zip(before, after, strict=True))


def compare(title: str, cases: list[tuple[Any, Any]], ranks: int, spare: int) -> None:
    rows = []
    for old, counts in cases:
        current, fresh = balance(old, ranks, spare), balance(counts, ranks, spare)
        near = balance(counts, ranks, spare, current)
        moves = moved(current, near), moved(current, fresh)
        rows.append((heat(counts, current), heat(counts, near), heat(counts, fresh), *moves))
    before, after, afresh, few, many = np.array(rows).T
    print(
        f"{title}, {ranks} ranks, {spare} spare slots, {len(rows)} cases: hottest rank at most"
        f" {before.max():.3f} before, {after.max():.3f} after, {afresh.max():.3f} afresh; moves"
        f" {few.mean():.1f} (most {few.max():.0f}) against {many.mean():.1f} afresh; more than a"
        f" quarter in {(4 * few > many).sum()} cases"
    )


def moves(file: Path | None) -> None:
    random = np.random.default_rng(0)
    shares = random.lognormal(0, 0.7, 256)
    samples = random.multinomial(2_000_000, shares / shares.sum(), (10, 2))
    compare("256 experts, the same traffic", [tuple(pair) for pair in samples], 32, 32)
    if file:
        vectors = [one for one in json.loads(file.read_text()) if len(one["counts"]) == 64]
        pairs = permutations(vectors, 2)
        cases = [(a["counts"], b["counts"]) for a, b in pairs if a["layer"] == b["layer"]]
        for spare in (8, 0):
            compare("64 experts, other traffic", cases, 8, spare)


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    sizes = {"vocab_size": 512, "hidden_size": HIDDEN, "moe_intermediate_size": 768}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": 4, "num_hidden_layers": 2}
    Qwen3MoeForCausalLM(Qwen3MoeConfig(**sizes, **heads, **routing)).save_pretrained(folder)


def prompt(rank: int, length: int) -> torch.Tensor:
    return torch.randint(512, (1, length), generator=torch.Generator().manual_seed(rank))


def generate(model: Any, rank: int, count: int, **options: Any) -> list[int]:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    return list(model.generate(prompt(rank, 8), do_sample=False, **lengths, **options)[0].tolist())


def in_turns(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each way's median seconds. The order alternates, and the first round only warms up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for turn in range(1 + rounds):
        for name in list(ways)[:: 1 if turn % 2 else -1]:
            dist.barrier()
            start = time.perf_counter()
            ways[name]()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def skew(rank: int, folder: Path) -> None:
    """In the skewed model the routers choose only among the first half of the experts."""

    def load(skewed: bool) -> Any:
        def route(gate: Any, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
            logits = x.reshape(-1, HIDDEN) @ gate.weight.T
            if skewed:
                return logits, *logits[:, : EXPERTS // 2].softmax(1).topk(4)
            ids = torch.arange(4 * len(logits)).view(-1, 4) % EXPERTS
            return logits, logits.softmax(1).gather(1, ids), ids

        spread = load_spread(folder, device="cpu", invariant=True)
        for layer in spread.model.model.layers:
            layer.mlp.gate.forward = partial(route, layer.mlp.gate)
        return spread

    spreads = {"skewed": load(True), "rebalanced": load(True), "even": load(False)}
    ids = prompt(rank, 256)
    spreads["rebalanced"].model(ids)
    count = spreads["rebalanced"].rebalance()
    took = in_turns({name: partial(one.model, ids) for name, one in spreads.items()}, 9)
    same = generate(spreads["skewed"].model, rank, 16) == generate(
        spreads["rebalanced"].model, rank, 16
    )
    gain = (took["skewed"] - took["rebalanced"]) / (took["skewed"] - took["even"])
    listed = ", ".join(f"{name} {seconds * 1e3:.1f} ms" for name, seconds in took.items())
    print(f"Rank {rank}: {listed}; {count} moves gain {gain:.0%}; same tokens: {same}", flush=True)


def recovery(rank: int, folder: Path) -> None:
    stamps, reading, read = [], [], Checkpoint.read

    def timed_read(*arguments: Any) -> Any:
        start, weights = time.monotonic(), read(*arguments)
        reading.append(time.monotonic() - start)
        return weights

    def each_token(*_: object, **__: object) -> torch.Tensor:
        stamps.append(time.monotonic())
        if rank == 0 and len(stamps) == 8:
            (folder / "killed").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.tensor([False])

    with load_spread(folder, elastic=True, device="cpu") as spread:
        expected = generate(spread.model, rank, 16)
        Checkpoint.read = timed_read  # type: ignore[method-assign]
        same = generate(spread.model, rank, 16, stopping_criteria=[each_token]) == expected
    gap = stamps[8] - float((folder / "killed").read_text())
    usual = np.median(np.diff(stamps[:8]))
    print(
        f"From the kill of rank 0 to the next token: {gap * 1e3:.0f} ms, of which reading"
        f" {sum(reading) * 1e3:.0f} ms; a token before it {usual * 1e3:.1f}"
        f" ms; same tokens: {same}",
        flush=True,
    )


def cost(rank: int, folder: Path) -> None:
    def report(title: str, took: dict[str, float], count: int) -> None:
        plain, elastic = (took[name] / count * 1e6 for name in ("plain", "elastic"))
        if rank == 0:
            print(f"{title}: {plain:,.1f} us, elastic {elastic:,.1f} ({elastic / plain - 1:+.1%})")

    def trips(ep: ExpertGroup, count: int, *inputs: torch.Tensor) -> None:
        for _ in range(count):
            batch = ep.dispatch(*inputs)  # type: ignore[call-overload]
            ep.combine(batch.x, batch)

    kinds = {"plain": False, "elastic": True}
    shape: dict[str, Any] = {"num_experts": 256, "hidden": 7168, "top_k": 8, "device": "cpu"}
    groups = {name: ExpertGroup(**shape, elastic=kind) for name, kind in kinds.items()}
    for tokens, count in ((1, 200), (128, 5)):
        weights, ids = torch.rand(tokens, 256).topk(8)
        inputs = (torch.randn(tokens, 7168).bfloat16(), ids, weights)
        ways = {name: partial(trips, ep, count, *inputs) for name, ep in groups.items()}
        report(f"Round trip of {tokens} tokens", in_turns(dict(ways), 100), count)
    for ep in groups.values():
        ep.close()
    models = {name: load_spread(folder, elastic=kind, device="cpu") for name, kind in kinds.items()}
    decodes = {name: partial(generate, one.model, rank, 16) for name, one in models.items()}
    report("A token of generate", in_turns(dict(decodes), 30), 16)


def as_rank(function: Callable[[int, Path], None], rank: int, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    with torch.no_grad():
        function(rank, folder / "model")
    print(end="", flush=True)
    if function is not recovery:
        dist.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["moves", "skew", "recovery", "cost"])
    parser.add_argument("file", type=Path, nargs="?")
    given = parser.parse_args()
    if given.what == "moves":
        moves(given.file)
        return
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="tokenferry-") as name:
        write_model(Path(name, "model"))
        start = partial(multiprocessing.get_context("fork").Process, target=as_rank)
        ranks = [start(args=(globals()[given.what], rank, Path(name))) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    raise SystemExit(ranks[1].exitcode)


if __name__ == "__main__":
    main()
