"""Clients and servers of a shared cache that stop for a while."""

import contextlib
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from cache_server import CacheServer, Relay
from redis_server import wait_until
from test_kv_cache_faults import PLAIN, assert_fails, forked, is_idle
from test_kv_interrupts import interrupt
from tiered import Engine, prompt

SILENCE = 4  # Seconds, for which a busy machine stalls no process.


@contextlib.contextmanager
def frozen_at(server, reached, body):
    """Runs `body(path)` in a child, which is stopped before it gets the reply that `reached`
    chooses. The child wakes after the block, and must end well."""
    children, stopped = [], threading.Event()

    def stop(call, reply):
        if not stopped.is_set() and reached(call, reply):
            wait_until(lambda: children)
            os.kill(children[0].pid, signal.SIGSTOP)
            os.waitpid(children[0].pid, os.WUNTRACED)
            stopped.set()

    with Relay(server, stop) as relay, forked(body, relay.socket) as child:
        children.append(child)
        assert stopped.wait(60)
        yield
        os.kill(child.pid, signal.SIGCONT)
        child.join(60)
        assert child.exitcode == 0


def test_a_frozen_saver_keeps_only_its_room_and_holds_up_nobody(tmp_path):
    def save(path):
        with Engine(cache=path, **PLAIN) as engine:
            engine.save(prompt(0, 60))
            assert not engine.store.flush()
            engine.save(prompt(0, 60))
            assert engine.restore(prompt(0, 60)) == 60

    with (
        CacheServer("256KiB", disk=tmp_path, client_timeout=SILENCE) as server,
        Engine(cache=server.socket, **PLAIN) as other,
    ):
        other.save(prompt(0, 60)[: len(prompt(0, 10))])
        with frozen_at(server, lambda call, reply: call == "allocate", save):
            reserved = server.pool("reserved_bytes")
            assert 0 < reserved <= 128 << 10
            wait_until(lambda: server.pool("leased_chunks") == 0)
            for seed in (1, 2):
                other.save(prompt(seed, 60))
                assert other.restore(prompt(seed, 60)) == 60
            other.save(prompt(3, 10))
            assert other.store.flush()
            assert server.pool("reserved_bytes") == reserved
            hit = other.store.lookup(prompt(3, 10))  # So that it comes from the pool below.
        assert other.restore(prompt(3, 10)) == 10
        hit.release()
        wait_until(lambda: is_idle(server))


def test_a_frozen_loader_loses_its_chunks_and_uses_none_that_replaced_them():
    def load(path):
        with Engine(cache=path, **PLAIN) as engine:
            hit = engine.store.lookup(prompt(0, 20))
            for _ in range(2):  # The read that was under way, and then the hit.
                assert_fails(engine, engine.store.load(hit, range(40)), 40)
            assert engine.restore(prompt(4, 20)) == 20

    with (
        CacheServer("256KiB", client_timeout=SILENCE) as server,
        Engine(cache=server.socket, **PLAIN) as other,
    ):
        other.save(prompt(0, 20))
        with frozen_at(server, lambda call, reply: call == "next", load):
            wait_until(lambda: is_idle(server))
            for seed in range(1, 5):
                other.found(prompt(seed, 20))
                other.save(prompt(seed, 20))
                hit = other.store.lookup(prompt(seed, 20))
            assert other.found(prompt(0, 20)) == 0
        hit.release()


def test_any_call_shows_that_a_client_is_alive():
    end = threading.Event()

    def hold_pings(call, reply):
        if call == "ping":
            end.wait()

    with (
        CacheServer(client_timeout=SILENCE) as server,
        Relay(server, hold_pings) as relay,
        Engine(cache=relay.socket, **PLAIN) as engine,
    ):
        engine.save(prompt(0, 4))
        with engine.store.lookup(prompt(0, 4)):
            for _ in range(10 * SILENCE + 10):
                assert engine.stat("leased_chunks") == 4
                time.sleep(0.1)
        end.set()


def test_a_frozen_server_costs_one_wait_which_ctrl_c_ends(monkeypatch):
    monkeypatch.setenv("TOKENFERRY_TEST_CACHE_SILENCE", str(SILENCE))
    with CacheServer() as server, Engine(cache=server.socket, **PLAIN) as engine:
        engine.save(prompt(0, 4))
        with server.frozen():
            for call in (lambda: engine.store.lookup(prompt(0, 4)), engine.store.flush):
                interrupt(call)
        wait_until(lambda: engine.found(prompt(0, 4)) == 4)
        wait_until(lambda: is_idle(server))
        hit = engine.store.lookup(prompt(0, 4))
        with server.frozen():
            save, load = engine.start_save(prompt(1, 4), 8), engine.store.load(hit, range(8))
            assert engine.found(prompt(0, 4)) == 0
            assert_fails(engine, load, 8)
            save.wait()
            assert not engine.store.flush()
        wait_until(lambda: engine.stat("connected"))
        assert engine.restore(prompt(0, 4)) == 4
        wait_until(lambda: is_idle(server))


def test_a_flush_whose_reply_is_lost_leaves_the_loss_to_the_next(tmp_path):
    answered = threading.Event()

    def note(call, reply):
        if call == "flush":
            answered.set()

    with (
        CacheServer(disk=tmp_path / "kv") as server,
        Relay(server, note) as relay,
        Engine(cache=relay.socket, **PLAIN) as engine,
    ):
        engine.save(prompt(0, 4))
        wait_until(lambda: engine.stat("disk_written_chunks") == 4)
        shutil.rmtree(tmp_path / "kv")
        with server.frozen():
            interrupt(engine.store.flush)
        assert answered.wait(60)
        assert not engine.store.flush()
        assert engine.store.flush()


def test_flushes_that_overlap_both_report_a_loss():
    with CacheServer() as server, Relay(server) as relay, ThreadPoolExecutor(2) as threads:

        def refuse_writes(call, reply):
            return b"\1\2\0\0\0no" if call == "open_write" else None

        def meet(call, reply):
            if call == "flush":
                both.wait(60)

        with Engine(cache=relay.socket, **PLAIN) as engine:
            both, relay.on_reply = threading.Barrier(2), refuse_writes
            engine.save(prompt(0, 4))
            relay.on_reply = meet
            flushes = [threads.submit(engine.store.flush) for _ in range(2)]
            assert [flush.result() for flush in flushes] == [False, False]
            relay.on_reply = refuse_writes
            assert engine.store.flush()
