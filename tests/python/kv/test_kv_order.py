"""Which transfers wait for which. A stream that is held up makes a transfer last at will."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lazy_device
import pytest
import torch
from tiered import CHUNK, PAGE, Engine, prompt

from tokenferry import InvalidArgument, Quota

# A slice is then four chunks.
WIDE = {"layers": 2, "width": 16384, "pages": 64, "pool": 32, "pack": False, "seal": False}
FAST = {"limited": Quota(rate="1TB")}


@contextmanager
def held_stream():
    """Yields a stream whose work does not end before the block does."""
    gate, stream = threading.Event(), lazy_device.Stream()
    stream.queue(gate.wait)
    try:
        yield stream
    finally:
        gate.set()


def start_load(engine, tokens, first, stream=None, **scope):
    with engine.store.lookup(tokens, **scope) as hit:
        ids = range(first, first + hit.tokens // PAGE)
        if stream is None:
            return engine.store.load(hit, ids)
        with lazy_device.stream(stream):
            return engine.store.load(hit, ids)


def holds(engine, tokens, first):
    return torch.equal(engine.bits[:, first : first + len(tokens) // PAGE], engine.expected(tokens))


@pytest.mark.usefixtures("kv_backend")
def test_by_default_the_later_load_has_the_last_word():
    with Engine() as engine:
        engine.save(prompt(0, 60))
        engine.save(prompt(1, 1))
        for _ in range(5):
            long = start_load(engine, prompt(0, 60), 0)
            start_load(engine, prompt(1, 1), 118).wait()
            assert long.done()
            assert holds(engine, prompt(1, 1), 118)


@pytest.mark.parametrize("pool", [None, 64, 4], ids=["pool", "disk", "disk, small pool"])
def test_short_loads_pass_a_long_one_and_similar_ones_do_not(lazy, tmp_path, pool):
    options = {"backend": "torch", "pages": 256, "seal": False, "short_loads_pass": True}
    prompts = {chunks: prompt(chunks, chunks) for chunks in (40, 30, 5, 1)}
    if pool is not None:
        options |= {"disk": tmp_path, "pool": pool}
        with Engine(**options) as engine:
            for tokens in prompts.values():
                engine.save(tokens)
    with Engine(**options | {"pool": pool or 128}) as engine:
        for tokens in prompts.values() if pool is None else ():
            engine.save(tokens)
        engine.bits.zero_()
        with held_stream() as stream:
            long = start_load(engine, prompts[40], 0, stream)
            similar = start_load(engine, prompts[30], 80)
            short = [start_load(engine, prompts[n], first) for n, first in ((5, 140), (1, 150))]
            if pool != 4:  # There the long load holds both spare parts of the pool for now.
                for transfer in short:
                    transfer.wait()
            assert not long.done()
            assert not similar.done()
        for transfer in (*short, long, similar):
            transfer.wait()
        assert all(
            holds(engine, prompts[n], at) for n, at in ((40, 0), (30, 80), (5, 140), (1, 150))
        )


@pytest.mark.parametrize("kind", ["load", "save"])
def test_another_tenant_gets_the_mover_between_the_slices_of_a_limited_one(lazy, monkeypatch, kind):
    """The limited transfer is stopped in its first operator, until the other has been started."""
    operator = {"load": "index_copy_", "save": "index_select"}[kind]
    begun, queued, seen = threading.Event(), threading.Event(), []

    def watch(name):
        if name == operator:
            begun.set()
            queued.wait()
            seen.append(short.done())

    with Engine(backend="torch", quotas=FAST, **WIDE) as engine:
        if kind == "load":
            engine.save(prompt(0, 24), tenant="limited")
            engine.save(prompt(1, 1))
            engine.bits.zero_()
        monkeypatch.setattr(lazy_device, "fault", watch)
        if kind == "load":
            long = start_load(engine, prompt(0, 24), 0, tenant="limited")
        else:
            long = engine.start_save(prompt(0, 24), tenant="limited")
        assert begun.wait(60)
        short = (
            start_load(engine, prompt(1, 1), 48)
            if kind == "load"
            else engine.start_save(prompt(1, 1), 48)
        )
        threading.Timer(0.1, queued.set).start()
        long.wait()
        assert (seen[0], seen[-1]) == (False, True)
        monkeypatch.setattr(lazy_device, "fault", None)
        assert holds(engine, prompt(0, 24), 0)
        assert engine.restore(prompt(0, 24), tenant="limited") == 24


@pytest.mark.usefixtures("kv_backend")
def test_a_sliced_transfer_keeps_the_promises_of_a_whole_one(device):
    with Engine(device, quotas=FAST, **WIDE | {"pool": 10}) as engine:
        tokens = prompt(0, 14)
        save = engine.start_save(tokens, tenant="limited")
        save.wait_layer(1)
        save.wait()
        assert (engine.stat("saved_chunks"), engine.stat("skipped_chunks")) == (10, 4)
        engine.bits.zero_()
        with engine.store.lookup(tokens, tenant="limited") as hit:
            load = engine.store.load(hit, range(20), start=PAGE, stop=10 * CHUNK - PAGE)
        load.wait_layer(0)
        assert torch.equal(engine.bits[0, 1:19], engine.expected(tokens)[0, 1:19])
        load.wait()
        assert not engine.bits[:, [0, 19]].any()


def test_a_sliced_save_that_is_cancelled_stores_nothing(lazy, monkeypatch):
    calls, late, resume = [], threading.Event(), threading.Event()

    def watch(name):
        calls.extend([name] * (name == "index_select"))
        if len(calls) == 5:  # In the third slice.
            late.set()
            resume.wait()

    with Engine(backend="torch", quotas=FAST, **WIDE) as engine:
        monkeypatch.setattr(lazy_device, "fault", watch)
        save = engine.start_save(prompt(0, 16), tenant="limited")
        assert late.wait(60)
        threading.Timer(0.2, resume.set).start()
        save.cancel()
        assert (engine.stat("chunks"), engine.stat("stored_bytes")) == (0, 0)


@pytest.mark.usefixtures("kv_backend")
def test_flush_hurries_a_limited_tenants_saves_and_leaves_its_loads():
    with Engine(quotas={"slow": Quota(rate=1)}) as engine:
        engine.save(prompt(0, 2), tenant="slow")
        load = start_load(engine, prompt(0, 2), 8, tenant="slow")
        save = engine.start_save(prompt(1, 2), 4, tenant="slow")
        assert engine.store.flush()
        assert (save.done(), load.done()) == (True, False)
        assert not engine.start_save(prompt(2, 2), 4, tenant="slow").done()
    assert holds(engine, prompt(0, 2), 8)


@pytest.mark.usefixtures("kv_backend")
def test_many_queues_share_the_movers_and_the_spare_parts(device, tmp_path):
    tenants = ["a", "b", "c", "d"]
    quotas = {"a": Quota(rate="1TB"), "b": Quota(rate="1TB", pool=0)}
    options = {"disk": tmp_path, "seal": False, "quotas": quotas, "short_loads_pass": True}

    def work(number):
        for round_ in range(4):
            chunks = (16, 1, 7, 2)[(number + round_) % 4]
            engine.save(prompt(round_, chunks), 32 * number, tenant=tenants[number])
            assert (
                engine.restore(prompt(round_, chunks), 32 * number, tenant=tenants[number])
                == chunks
            )

    with Engine(device, pool=8, **options) as engine, ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
        assert engine.store.flush()
        assert engine.stat("leased_chunks") == engine.stat("disk_errors") == 0


def test_the_torch_back_end_refuses_a_capturing_stream_before_it_queues(lazy, monkeypatch):
    with Engine(backend="torch") as engine:
        engine.save(prompt(0, 2))
        earlier = start_load(engine, prompt(0, 2), 4)
        earlier.wait()
        with monkeypatch.context() as patch:
            patch.setattr(lazy_device, "is_current_stream_capturing", lambda: True, raising=False)
            patch.setattr(lazy_device, "device", torch.device, raising=False)
            patch.setattr(lazy_device, "Event", None)  # It must not even record one.
            for name, call in {
                "save": lambda: engine.start_save(prompt(1, 2), 12),
                "load": lambda: start_load(engine, prompt(0, 2), 8),
            }.items():
                with pytest.raises(
                    InvalidArgument, match=f"{name}: the stream must not be capturing"
                ):
                    call()
            with pytest.raises(
                InvalidArgument, match="wait_layer: the stream must not be capturing"
            ):
                earlier.wait_layer(0)
        engine.store.flush()
        assert (engine.found(prompt(1, 2)), bool(engine.bits[:, 8:12].any())) == (0, False)


@pytest.mark.gpu
def test_a_capture_is_refused_and_survives_transfers_beside_it(backend):
    with Engine("cuda", backend=backend, **WIDE) as engine:
        engine.save(prompt(0, 8))
        counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()

        def beside():
            with torch.cuda.stream(side):
                start_load(engine, prompt(0, 8), 16).wait()

        side = torch.cuda.Stream()
        with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
            counter += 1
            with pytest.raises(InvalidArgument, match="must not be capturing"):
                start_load(engine, prompt(0, 8), 32)
            thread.submit(beside).result()
        graph.replay()
        assert counter.item() == 1
        assert holds(engine, prompt(0, 8), 16)
