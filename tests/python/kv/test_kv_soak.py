"""Eight threads save, load, cancel and evict through all three tiers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from redis_server import Server
from tiered import Engine, prompt
from usage import open_files, resident_bytes

from tokenferry import IntegrityError, _native

THREADS, MOST_CHUNKS = 8, 12


def work(engine, thread, seconds):
    """Returns the number of chunks that it checked. Prompts share prefixes across threads."""
    rng = random.Random(f"{thread} {seconds}")
    first, checked = 2 * MOST_CHUNKS * thread, 0
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        parts = [prompt(rng.randrange(count), MOST_CHUNKS // 3) for count in (6, 10, 20)]
        tokens = np.concatenate(parts[: rng.randint(1, 3)])
        action = rng.random()
        if action < 0.4:
            transfer = engine.start_save(tokens, first)
            transfer.cancel() if action < 0.1 else transfer.wait()
        elif action < 0.5:
            with engine.store.lookup(tokens) as hit:
                transfer = engine.store.load(hit, range(first, first + 2 * MOST_CHUNKS))
            time.sleep(rng.random() / 1000)
            transfer.cancel()
        elif action < 0.51:
            engine.store.flush()
        else:
            try:
                checked += engine.restore(tokens, first)
            except IntegrityError:  # The server may evict between a lookup and its load.
                assert engine.stat("remote_errors") > 0
    return checked


@pytest.mark.parametrize("seconds", [2, pytest.param(600, marks=pytest.mark.slow)])
def test_no_wrong_byte_no_leak_and_no_deadlock(device, tmp_path_factory, key_file, seconds):
    folder = tmp_path_factory.mktemp("r")
    with (
        Server(folder, maxmemory="12mb", maxmemory_policy="allkeys-lru") as server,
        Engine(
            device,
            pool=40,
            pages=2 * MOST_CHUNKS * THREADS,
            disk=folder / "kv",
            disk_capacity="2MB",
            remote=server.url,
            key_file=key_file,
        ) as engine,
        ThreadPoolExecutor(THREADS) as threads,
    ):
        usage = []
        for share in (0.2, 0.8):
            runs = [threads.submit(work, engine, n, share * seconds) for n in range(THREADS)]
            assert sum(run.result(timeout=seconds + 60) for run in runs) > 0
            engine.store.flush()
            # The client opens a connection whenever more of its threads are busy than ever before.
            connections = len(server.admin.client_list()) - 1
            assert 0 < connections <= _native.RemoteQueue.threads()
            usage.append((resident_bytes(), open_files() - connections))
        stats = engine.store.stats()
    print(stats, usage)
    assert (stats["leased_chunks"], stats["disk_errors"]) == (0, 0)
    assert stats["evicted_chunks"] > 0
    assert stats["disk_loaded_chunks"] > 0
    if seconds > 60:
        assert stats["disk_evicted_chunks"] > 0
        assert stats["remote_loaded_chunks"] > 0
        assert usage[1] == (pytest.approx(usage[0][0], abs=16 * 2**20), usage[0][1])
