#!/usr/bin/env python3
"""Measures the expert plugin in a real vLLM server on 2 CPU ranks, beside vLLM's all-gather.

The servers come from scripts/vllm-env.sh, run side by side on loopback, and take turns. vLLM's CPU
build cannot run its all-gather as it is: tests/python/integrations/vllm/vllm_all_gather.py mends
that. Bytes are those that cross between the ranks, for one token in one layer.
"""

import argparse
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.table import Table

TESTS = Path(__file__).resolve().parents[1] / "tests/python"
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "integrations/vllm")]
import vllm_models  # noqa: E402
from vllm_server import Server, plug_in  # noqa: E402

LAYERS = 4
SLOT_BYTES = 16  # A rank also reads all of its peer's slots: src/ep/tables.hpp.
ARGUMENTS = ["--data-parallel-size=2", "--enable-expert-parallel", "--enforce-eager"]
ARGUMENTS += ["--dtype=bfloat16", "--max-model-len=2048", "--kv-cache-memory-bytes=256M"]
ARGUMENTS += ["--no-enable-prefix-caching", "--api-server-count=1"]
# Requests of an engine, and the tokens that each reads and writes.
PHASES = {"prefill": (2, 512, 1), "decode": (8, 1, 48)}

# With two ranks, what one sends and receives is all that crosses.
COUNTER = """
import os

def moved_bytes(worker):
    import vllm_all_gather
    from tokenferry.integrations.vllm._experts.prepare_finalize import _exchanges

    model = worker.vllm_config.model_config
    row = model.get_hidden_size() * model.dtype.itemsize
    stats = [exchange.dynamic.stats() for exchange in _exchanges.values()]
    crossed = sum(one["replies_sent"] + one["replies_received"] for one in stats)
    return vllm_all_gather.moved[0] + crossed * 2 * row

def install():
    import vllm_all_gather
    from vllm.v1.worker.worker_base import WorkerBase

    WorkerBase.moved_bytes = moved_bytes
    if os.environ["TOKENFERRY_VLLM_EXPERTS"] == "0":
        vllm_all_gather.install()
"""


def moved_bytes(server: Server) -> int:
    reply = server.call("/collective_rpc", body={"method": "moved_bytes"})
    return int(json.loads(reply)["results"][0])


def measure(server: Server, phase: str, seed: int) -> tuple[float, float]:
    """Tokens a second, and bytes for a token and layer."""
    requests, length, count = PHASES[phase]

    def ask(engine: int) -> None:
        choose = random.Random(2 * seed + engine).choices
        server.complete(
            [choose(range(256), k=length) for _ in range(requests)], count, engine=engine
        )

    before, start = moved_bytes(server), time.perf_counter()
    with ThreadPoolExecutor(2) as clients:
        list(clients.map(ask, range(2)))
    seconds, tokens = time.perf_counter() - start, 2 * requests * (length + count - 1)
    time.sleep(1)  # vLLM's engines take some dummy steps before they rest.
    return tokens / seconds, (moved_bytes(server) - before) / tokens / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--experts", type=int, default=32)
    parser.add_argument("--top-k", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        model = vllm_models.qwen3_moe(
            folder / "model",
            hidden_size=options.hidden,
            head_dim=64,
            num_hidden_layers=LAYERS,
            num_experts=options.experts,
            num_experts_per_tok=options.top_k,
            moe_intermediate_size=128,
        )
        variables = plug_in(folder, "counter", COUNTER)
        variables["PYTHONPATH"] += f"{os.pathsep}{TESTS / 'integrations/vllm'}"
        servers = {}
        for exchange, on in (("all-gather", "0"), ("tokenferry", "1")):
            own = variables | {"TOKENFERRY_VLLM_EXPERTS": on}
            servers[exchange] = Server(
                model, folder / on, *ARGUMENTS, environment=own, drains=False
            )
            stack.callback(servers[exchange].stop)
        for server in servers.values():
            server.wait_for("/health")

        table = Table("", "Exchange", "Tokens a second", "Range", "Of the all-gather", "Bytes")
        for phase in PHASES:
            turns = [
                {exchange: measure(server, phase, seed) for exchange, server in servers.items()}
                for seed in range(options.rounds + 1)
            ][1:]
            for exchange in servers:
                rates, sizes = zip(*(turn[exchange] for turn in turns), strict=True)
                slots = options.top_k * SLOT_BYTES * (exchange == "tokenferry")
                ratios = [turn[exchange][0] / turn["all-gather"][0] for turn in turns]
                table.add_row(
                    phase,
                    exchange,
                    f"{statistics.median(rates):,.0f}",
                    f"{min(rates):,.0f} to {max(rates):,.0f}",
                    f"{statistics.median(ratios):.2f}",
                    f"{statistics.median(sizes) + slots:,.0f}",
                )
    Console().print(table)


if __name__ == "__main__":
    main()
