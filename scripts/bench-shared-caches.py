#!/usr/bin/env python3
"""Restores the same pages through tokenferry's cache server, LMCache's server and Mooncake's store.

A restore is a lookup and a load into shuffled pages on the CPU. The candidates take turns, and each
one's pages are checked before and after. Install the peers in a copy of vLLM's environment:

    TOKENFERRY_VLLM_ENV=build/peers scripts/vllm-env.sh .venv/bin/python
    build/peers/bin/pip install --no-deps lmcache==0.5.7.post1 aiofile aiofiles awscrt caio nvtx \\
        opentelemetry-exporter-prometheus sortedcontainers \\
        mooncake-transfer-engine-non-cuda==0.3.13.post1
    build/peers/bin/python scripts/bench-shared-caches.py

Mooncake needs libibverbs. It listens on every interface, so the script moves into a network
namespace that has only loopback, which needs `unshare` and `ip`.
"""

import argparse
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from itertools import count
from pathlib import Path

import torch

from tokenferry._arguments import size as parse_size
from tokenferry.bench import sample
from tokenferry.bench.cache import CHUNK_TOKENS, PAGE_TOKENS, QWEN, Cache
from tokenferry.bench.shared_cache import restore, stores_for
from tokenferry.bench.timing import Stage

Restore = Callable[[], None]
CPU = torch.device("cpu")
_ports = count(20_000)  # The namespace is this script's alone.


class Bench:
    def __init__(self, stack: ExitStack, tokens: int, values: sample.Sample) -> None:
        self.stack, self.tokens, self.values = stack, tokens, values
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.room = int(tokens * QWEN.token_bytes * 1.5) + 2**28

    def start(self, port: int, program: str, *arguments: str) -> None:
        """Runs a server of this environment, until it listens on `port`."""
        log = self.folder / f"{program}-{port}"
        command = [Path(sys.executable).with_name(program), *arguments]
        with log.open("w") as file:
            server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
        self.stack.callback(server.wait)
        self.stack.callback(server.terminate)
        end = time.monotonic() + 300
        while server.poll() is None and time.monotonic() < end:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.1)
        sys.exit(f"{program} did not start:\n{log.read_text()[-2000:]}")

    def filled_pages(self, memory: torch.Tensor | None = None) -> tuple[Cache, list[torch.Tensor]]:
        """Also each layer as one tensor of keys and values, as vLLM has it."""
        cache = Cache(QWEN, self.tokens, self.values, CPU)
        shape = (QWEN.tensors, *cache.tensors[0].shape)
        if memory is None:
            layers = [torch.empty(shape, dtype=torch.bfloat16) for _ in cache.pages]
        else:
            layers = list(memory.view(QWEN.layers, *shape))
        view(cache, layers)
        for tensor, wanted in zip(cache.tensors, cache.contents(), strict=True):
            tensor[cache.ids] = wanted
        return cache, layers

    def copy(self) -> tuple[Cache, Restore]:
        """For scale: the same bytes, by PyTorch's threads, with no lookup and no shuffle."""
        cache, layers = self.filled_pages()
        return cache, partial(torch._foreach_copy_, layers, [layer.clone() for layer in layers])

    def tokenferry(self, sealed: bool) -> tuple[Cache, Restore]:
        cache, _ = self.filled_pages()
        stores = self.stack.enter_context(stores_for(cache, sealed))
        stores["own"].close()
        return cache, partial(restore, cache, stores["server"])

    def lmcache(self, mode: str) -> tuple[Cache, Restore]:
        """Through the adapters that its vLLM connector uses."""
        import zmq
        from lmcache.integration.vllm import vllm_multi_process_adapter as adapters
        from lmcache.v1.multiprocess.token_codec import pack_token_ids

        port, http = next(_ports), next(_ports)
        os.environ["LMCACHE_MP_TRANSFER_MODE"] = mode
        options = ["--host=127.0.0.1", f"--port={port}", f"--supported-transfer-mode={mode}"]
        options += ["--http-host=127.0.0.1", f"--http-port={http}", "--disable-observability"]
        options += [f"--l1-size-gb={self.room / 2**30}", "--no-l1-use-lazy"]
        options += ["--eviction-policy=LRU"]
        if mode == "engine_driven":  # Or it would send the KV through a socket.
            options.append(f"--shm-name=lmcache-{os.getpid()}")
        self.start(http, "lmcache", "server", *options)

        cache, layers = self.filled_pages()
        url, alone = f"tcp://127.0.0.1:{port}", adapters.ParallelStrategy(False, 1, 0, 1, 1, 1)
        common = (zmq.Context.instance(), "bench", PAGE_TOKENS, alone)
        scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common)
        worker = adapters.LMCacheMPWorkerAdapter(url, *common)
        self.stack.callback(scheduler.shutdown)
        self.stack.callback(worker.shutdown)
        named = {f"layer.{index}": layer for index, layer in enumerate(layers)}
        worker.register_kv_caches(named, layout_hints={"kv_layout": "NHD"})
        view(cache, layers)  # It may have moved them into shared memory.
        tokens = pack_token_ids(cache.sequence.tolist())
        whole = adapters.LoadStoreOp(tokens, [cache.ids.tolist()], 0, self.tokens)
        worker.submit_store_request("save", whole, worker.create_recorded_event())
        worker.store_futures.pop("save").result(300)
        names = map(str, count())

        def load() -> None:
            name = next(names)
            scheduler.maybe_submit_lookup_request(name, tokens)
            while (found := scheduler.check_lookup_result(name)) is None:
                time.sleep(0.0001)
            assert found == self.tokens, found
            worker.submit_retrieve_request(name, whole, worker.create_recorded_event())
            assert worker.retrieve_futures.pop(name)[0].result(300)
            scheduler.end_session(name)
            scheduler.cleanup_lookup_result(name)

        return cache, load

    def mooncake(self, apart: bool) -> tuple[Cache, Restore]:
        """A value for each chunk. Its memory outlives an engine only if it is `apart`. Then the
        server maps the pages, as in SGLang's standalone mode, which is far faster than TCP."""
        from mooncake.store import MooncakeDistributedStore, MooncakeHostMemAllocator

        port, holder = next(_ports), next(_ports)
        master = f"127.0.0.1:{port}"
        options = ["--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
        self.start(port, "mooncake_master", *options, f"--metrics_port={next(_ports)}")
        store, size = MooncakeDistributedStore(), self.tokens * QWEN.token_bytes
        if apart:
            options = ["--host=127.0.0.1", f"--port={holder}", "--metadata_server=P2PHANDSHAKE"]
            options += [f"--master_server_address={master}", f"--global_segment_size={self.room}"]
            self.start(holder, "mooncake_client", *options)
            assert store.setup_dummy(size, 2**24, f"127.0.0.1:{holder}") == 0
            shared = (ctypes.c_byte * size).from_address(MooncakeHostMemAllocator().alloc(size))
            memory = torch.frombuffer(shared, dtype=torch.bfloat16)
        else:
            assert (
                store.setup("127.0.0.1", "P2PHANDSHAKE", self.room, 2**24, "tcp", "", master) == 0
            )
            memory = torch.empty(size // 2, dtype=torch.bfloat16)
        self.stack.callback(store.close)

        cache, _ = self.filled_pages(memory)
        assert store.register_buffer(memory.data_ptr(), size) == 0
        chunks = cache.ids.view(-1, CHUNK_TOKENS // PAGE_TOKENS).tolist()
        page = cache.tensors[0][0].nbytes
        places = [[t.data_ptr() + n * page for t in cache.tensors for n in ids] for ids in chunks]
        keys, sizes = [str(n) for n in range(len(chunks))], [[page] * len(places[0])] * len(chunks)
        assert not any(store.batch_put_from_multi_buffers(keys, places, sizes))

        def load() -> None:
            assert set(store.batch_is_exist(keys)) == {1}
            assert min(store.batch_get_into_multi_buffers(keys, places, sizes)) > 0

        return cache, load


def view(cache: Cache, layers: list[torch.Tensor]) -> None:
    cache.pages = [list(layer) for layer in layers]
    cache.tensors = [tensor for layer in cache.pages for tensor in layer]


def check(candidates: dict[str, tuple[Cache, Restore]]) -> None:
    for name, (cache, load) in candidates.items():
        cache.clear()
        load()
        cache.check(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="448MiB", help="of the KV to restore")
    parser.add_argument("--seconds", type=float, default=2, help="for each candidate")
    parser.add_argument("--sample", type=Path, help="from tokenferry bench sample; else noise")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        apart = ["unshare", "--map-root-user", "--net", "sh", "-c"]
        apart.append('ip link set lo up && exec "$@"')
        os.execvp("unshare", [*apart, "sh", sys.executable, *sys.argv, "--inside"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    os.environ |= {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "WARNING"}
    os.environ |= {"MC_STORE_MEMCPY": "1", "MC_LOG_LEVEL": "WARNING", "GLOG_minloglevel": "1"}

    chunks = parse_size("bench", "--size", options.size) // QWEN.token_bytes // CHUNK_TOKENS
    tokens = max(1, chunks) * CHUNK_TOKENS
    values = sample.read(options.sample) if options.sample else sample.noise()
    with ExitStack() as stack:
        bench = Bench(stack, tokens, values)
        candidates = {
            "A plain copy": bench.copy(),
            "tokenferry, plain": bench.tokenferry(sealed=False),
            "tokenferry, packed and sealed": bench.tokenferry(sealed=True),
            "LMCache, the server copies": bench.lmcache("lmcache_driven"),
            "LMCache, the engine copies": bench.lmcache("engine_driven"),
            "Mooncake, the server copies": bench.mooncake(apart=True),
            "Mooncake, memory in the engine": bench.mooncake(apart=False),
        }
        check(candidates)
        loads = {name: load for name, (_, load) in candidates.items()}
        timings = Stage(CPU).compare(loads, options.seconds)
        check(candidates)
    size = tokens * QWEN.token_bytes
    print(
        f"{size / 2**20:.0f} MiB of KV from {values.source}, on {len(os.sched_getaffinity(0))} CPUs"
    )
    print(f"LMCache {version('lmcache')}, Mooncake {version('mooncake-transfer-engine-non-cuda')}")
    for name, timing in timings.items():
        median, high, low = (size / one / 1e9 for one in (timing.median, timing.low, timing.high))
        print(f"{name:38}{median:6.2f} GB/s (quartiles {low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
