"""Ctrl-C ends every wait of a store, and leaves the store usable."""

import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import lazy_device
import pytest
import torch
from redis_server import Server
from test_kv_order import held_stream, holds, start_load
from tiered import Engine, prompt
from tiny_models import make_model

from tokenferry import InvalidArgument, KVStore, Quota, observe
from tokenferry.integrations.transformers import StoredCache


@contextmanager
def signalled(handler):
    """`handler` runs on the main thread, a moment into the block."""
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    try:
        timer.start()
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


def interrupt(call):
    """Each of these calls would otherwise last for minutes."""
    returned = []
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
        returned.append(call())
    assert not returned


def start_held_save(engine, stream):
    engine.bits[:, :4] = engine.expected(prompt(0, 2))
    with lazy_device.stream(stream):
        return engine.store.save(prompt(0, 2), range(4))


@pytest.mark.usefixtures("kv_backend")
def test_a_wait_for_a_rate():
    with Engine(quotas={"default": Quota(rate=1)}) as engine:
        engine.save(prompt(0, 2))
        load = start_load(engine, prompt(0, 2), 4)
        interrupt(load.wait)
        interrupt(lambda: load.wait_layer(0))
    assert holds(engine, prompt(0, 2), 4)


@pytest.mark.parametrize("call", ["flush", "rebind", "reset", "close"])
def test_a_wait_for_the_device_after_which_the_transfer_goes_on(lazy, tmp_path, call):
    with Engine(backend="torch", disk=tmp_path, seal=False) as engine:
        arguments = [list(engine.bits.view(torch.bfloat16))] * (call == "rebind")
        with held_stream() as stream:
            save = start_held_save(engine, stream)
            interrupt(lambda: getattr(engine.store, call)(*arguments))
        save.wait()
        assert engine.restore(prompt(0, 2), 4) == 2
    with Engine(disk=tmp_path, seal=False) as engine:
        assert engine.restore(prompt(0, 2)) == 2


def test_a_cancel_and_a_call_behind_another_threads_reset(lazy, monkeypatch):
    begun = threading.Event()
    with Engine(backend="torch") as engine, ThreadPoolExecutor(1) as thread:

        def look_up_until_blocked():
            while True:
                engine.found(prompt(0, 2))

        with held_stream() as stream:
            monkeypatch.setattr(lazy_device, "fault", lambda name: begun.set())
            save = start_held_save(engine, stream)
            assert begun.wait(60)
            reset = thread.submit(engine.store.reset)
            interrupt(look_up_until_blocked)
            interrupt(save.cancel)
        reset.result()


def test_waits_for_a_frozen_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as server:
        with Engine(remote=f"{server.url}?socket_timeout=200", seal=False) as engine:
            server.process.send_signal(signal.SIGSTOP)
            try:
                interrupt(lambda: engine.found(prompt(0, 2)))
                engine.save(prompt(0, 2))
                interrupt(engine.store.flush)
                interrupt(engine.store.close)
            finally:
                server.process.send_signal(signal.SIGCONT)
        with Engine(remote=server.url, seal=False) as engine:
            assert engine.restore(prompt(0, 2)) == 2


def test_the_flush_after_an_interrupted_one_reports_its_loss(tmp_path_factory, tmp_path):
    with (
        Server(tmp_path_factory.mktemp("r")) as server,
        Engine(
            disk=tmp_path / "kv", remote=f"{server.url}?socket_timeout=200", seal=False
        ) as engine,
    ):
        server.process.send_signal(signal.SIGSTOP)
        try:
            engine.save(prompt(0, 2))
            while engine.stat("disk_chunks") < 2:
                time.sleep(0.001)
            shutil.rmtree(tmp_path / "kv")
            interrupt(engine.store.flush)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert not engine.store.flush()
        assert engine.store.flush()


def test_a_handler_may_use_and_close_the_store_in_the_middle_of_a_wait(lazy):
    engine, gate, stream = Engine(backend="torch"), threading.Event(), lazy_device.Stream()

    def handler(*_):
        gate.set()
        engine.save(prompt(1, 2), 4)
        engine.store.close()

    stream.queue(gate.wait)
    save = start_held_save(engine, stream)
    with signalled(handler), pytest.raises(InvalidArgument, match="reset: the store is closed"):
        engine.store.reset()
    save.wait()


def test_a_stored_cache_still_waits_for_a_save_whose_wait_was_interrupted(lazy, monkeypatch):
    monkeypatch.setitem(KVStore.__init__.__kwdefaults__, "backend", "torch")
    model, ids = make_model("llama"), torch.arange(16)[None]
    with StoredCache(model, max_tokens=32, capacity="1MiB", chunk_tokens=8) as cache:
        model(ids, **cache.as_argument(model))
        cache.save(ids[:, :8]).wait()
        gate = threading.Event()
        monkeypatch.setattr(lazy_device, "fault", lambda name: gate.wait())
        cache.save(ids)
        try:
            interrupt(cache.reset)
            interrupt(cache.reset)  # The model would now overwrite what the save has yet to read.
        finally:
            gate.set()
        assert cache.restore(torch.arange(17)) == 16


def test_an_observer_does_not_wait_for_a_tenants_rate(tmp_path, key_file):
    with Engine(quotas={"default": Quota(rate=1)}) as engine:
        with observe(audit_log=tmp_path / "log", key_file=key_file):
            engine.save(prompt(0, 2))
            start_load(engine, prompt(0, 2), 4)
        assert '"load"' in (tmp_path / "log").read_text()
