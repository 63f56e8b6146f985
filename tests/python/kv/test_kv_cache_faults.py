"""Clients and servers of a shared cache that are killed, or talk nonsense."""

import contextlib
import multiprocessing
import os
import random
import re
import socket
import struct
import threading
import time
from pathlib import Path

import pytest
import torch
from cache_server import CacheServer, Relay, receive, send
from redis_server import wait_until
from tiered import Engine, prompt

from tokenferry import IntegrityError, InvalidArgument

# Nothing checks a plain record in the pool, so any damage shows as wrong bytes.
PLAIN = {"seal": False, "pack": False}


@contextlib.contextmanager
def forked(body, *arguments):
    def run():
        torch.set_num_threads(1)
        body(*arguments)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    try:
        yield child
    finally:
        child.kill()
        child.join()


def is_idle(server):
    pool = server.stats()["tiers"]["pool"]
    return pool["leased_chunks"] == pool["reserved_bytes"] == 0


def work(path, seed):
    """Saves, holds hits and loads, in and past the pool."""
    engine, choose, hits = Engine(cache=path, **PLAIN), random.Random(seed), []
    while True:
        tokens = prompt(choose.randrange(1000, 1010), choose.choice([2, 10, 60]))
        engine.save(tokens)
        hits = [*hits[-1:], engine.store.lookup(tokens)]
        engine.restore(tokens)


@pytest.mark.parametrize("points", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_a_killed_client_holds_nothing_and_costs_the_others_nothing(tmp_path, points):
    slowest, calls = 0, set()
    with (
        CacheServer("512KiB", disk=tmp_path) as server,
        Engine(cache=server.socket, **PLAIN) as other,
    ):
        for seed in range(points):
            other.save(prompt(seed, 3))
            left = [random.Random(seed).randrange(1, 60)]
            reached, killed = threading.Event(), threading.Event()

            def count(call, reply, left=left, reached=reached, killed=killed):
                left[0] -= call != "ping"
                if left[0] == 0:
                    calls.add(call)
                    reached.set()
                if left[0] < 0:  # The client gets no further than its next call.
                    killed.wait()

            with Relay(server, count) as relay, forked(work, relay.socket, seed):
                assert reached.wait(60)
            killed.set()
            start = time.monotonic()
            wait_until(lambda: server.stats()["clients"] == 1 and not server.pool("reserved_bytes"))
            slowest = max(slowest, time.monotonic() - start)
            wait_until(lambda: is_idle(server))  # The disk leases chunks until it has written them.
            assert other.restore(prompt(seed, 3)) == 3
        assert other.store.flush()
        assert all(other.restore(prompt(seed, 60)) <= 60 for seed in range(1000, 1010))
        wait_until(lambda: server.stats()["clients"] == 1)
    print(f"The slowest of {points} took {slowest:.3f} s. They came after {sorted(calls)}")
    assert len(calls) > 1


def assert_fails(engine, load, pages):
    for layer in range(len(engine.bits)):
        load.wait_layer(layer)
    with pytest.raises(IntegrityError) as failure:
        load.wait()
    assert sorted(failure.value.pages) == list(range(pages))
    assert not engine.bits[:, :pages].any()


def mapped_pools():
    return set(re.findall(r"(\d+) +/memfd:tokenferry", Path("/proc/self/maps").read_text()))


@pytest.mark.usefixtures("kv_backend")
def test_a_killed_server_costs_misses_until_another_starts(tmp_path, device, caplog):
    with (
        CacheServer(disk=tmp_path) as server,
        Engine(device, cache=server.socket, **PLAIN) as engine,
    ):
        engine.save(prompt(0, 4))
        assert engine.store.flush()
        hits, pools = [engine.store.lookup(prompt(0, 4)) for _ in range(2)], mapped_pools()
        pinned = engine.stat("pinned")
        server.stop()
        assert_fails(engine, engine.store.load(hits[0], range(8)), 8)
        assert engine.found(prompt(0, 4)) == 0
        save = engine.start_save(prompt(1, 3))
        save.wait_layer(2)
        save.wait()
        assert (engine.stat("connected"), engine.stat("skipped_chunks")) == (0, 3)
        assert not engine.store.flush()
        wait_until(lambda: len(pools - mapped_pools()) == 2)  # A new server needs that memory.

        with Engine(device, cache=server.socket, **PLAIN) as late:
            server.start()
            for one in (engine, late):
                wait_until(lambda one=one: one.stat("connected"))
                assert one.restore(prompt(0, 4)) == 4
                assert one.store.flush()
        assert engine.stat("pinned") == pinned
        assert_fails(engine, engine.store.load(hits[1], range(8)), 8)
    for words in ("lost the server", "no server answers", "joined a server"):
        assert words in caplog.text


@pytest.mark.usefixtures("kv_backend")
def test_a_connection_that_breaks_at_any_call_gives_no_wrong_byte(tmp_path):
    left = [-1]

    def cut(call, reply):
        left[0] -= call not in ("ping", "greeting", "stats")
        if left[0] == 0:
            left[0] = -1
            raise EOFError

    with (
        CacheServer("64KiB", disk=tmp_path) as server,
        Relay(server, cut) as relay,
        Engine(cache=server.socket, **PLAIN) as other,
    ):
        outcomes = set()
        for point in range(1, 40, 3):
            with Engine(cache=relay.socket, **PLAIN) as engine:
                left[0] = point
                engine.save(prompt(point, 7))
                outcomes.add(("save", engine.store.flush()))
                left[0] = -1
            assert other.restore(prompt(point, 7)) <= 7
            other.save(prompt(point, 7))
            with Engine(cache=relay.socket, **PLAIN) as engine:
                left[0] = point // 3 + 1
                try:
                    outcomes.add(("load", engine.restore(prompt(point, 7)) == 7))
                except IntegrityError:
                    outcomes.add(("load", "failed"))
                    assert not engine.bits[:, :14].any()
                left[0] = -1
        assert outcomes >= {("save", False), ("load", False), ("load", "failed")}
        wait_until(lambda: is_idle(server))


def test_a_forked_child_neither_uses_nor_prolongs_its_parents_session():
    def parent(path, end):
        engine = Engine(cache=path, **PLAIN)
        engine.save(prompt(0, 4))
        hit = engine.store.lookup(prompt(0, 4))
        if not os.fork():
            with pytest.raises(InvalidArgument, match="belongs to the parent process"):
                engine.found(prompt(0, 4))
            engine.store.close()
            end.send(b"!")
            end.recv(1)
            os._exit(0)
        time.sleep(600)
        hit.release()

    ours, theirs = socket.socketpair()
    with CacheServer(client_timeout=600) as server, ours, theirs:
        with forked(parent, server.socket, theirs):
            ours.settimeout(60)
            assert ours.recv(1) == b"!"
            assert server.pool("leased_chunks") == 4
        wait_until(lambda: is_idle(server))
        ours.send(b"!")


def test_replies_that_point_outside_the_pool_end_the_session(caplog):
    lies = {
        "lookup": lambda reply: struct.pack("<BqqII", 0, 9, 9, 0, 0),
        "next": lambda reply: reply[:27] + struct.pack("<q", 1 << 40) + reply[35:],
        "allocate": lambda reply: reply[:5] + struct.pack("<q", -16) + reply[13:],
    }
    with CacheServer() as server, Engine(cache=server.socket, **PLAIN) as other:
        other.save(prompt(0, 4))
        for name, lie in lies.items():

            def change(call, reply, name=name, lie=lie):
                return lie(reply) if call == name else None

            with Relay(server, change) as relay, Engine(cache=relay.socket, **PLAIN) as engine:
                if name == "lookup":
                    assert engine.found(prompt(0, 4)) == 0
                elif name == "next":
                    assert_fails(
                        engine, engine.store.load(engine.store.lookup(prompt(0, 4)), range(8)), 8
                    )
                else:
                    engine.save(prompt(1, 4))
                    assert other.found(prompt(1, 4)) == 0
                assert not engine.store.flush()
        assert caplog.text.count("lost the server: the server") == 3
        assert other.restore(prompt(0, 4)) == 4


def test_a_running_store_logs_why_a_new_server_refuses_it(caplog):
    future = struct.pack("<I16sII5s", 16, b"tokenferry cache", 2, 5, b"9.8.7")
    with (
        CacheServer() as server,
        Relay(server, lambda call, reply: future) as relay,
        Engine(cache=server.socket.with_name("later"), **PLAIN) as engine,
    ):
        assert "no server answers" in caplog.text
        server.socket.with_name("later").symlink_to(relay.socket)
        wait_until(lambda: not engine.stat("connected") and "cannot join" in caplog.text)
    assert "9.8.7" in caplog.text


def test_rubbish_ends_only_its_own_connection():
    version = struct.pack("<I16sII", 16, b"tokenferry cache", 1, 0)
    with CacheServer() as server, Engine(cache=server.socket, **PLAIN) as engine:
        engine.save(prompt(0, 4))
        for seed, rubbish in enumerate(
            [b"\xff" * 4, b"\0" * 4, b"\1\0\0\0ab", b"GET / HTTP/1.0"] * 2
        ):
            with socket.socket(socket.AF_UNIX) as client:
                client.connect(str(server.socket))
                if seed < 4:
                    send(client, version + struct.pack("<32s?I1sq", bytes([seed]), 0, 1, b"m", 64))
                    files = receive(client)[1]
                    for file in files:
                        with pytest.raises(PermissionError):
                            os.ftruncate(file, 0)
                        os.close(file)
                    assert len(files) == 2
                client.sendall(rubbish)
                assert client.recv(1) == b""
        assert engine.restore(prompt(0, 4)) == 4
        wait_until(lambda: server.stats()["clients"] == 1)


def soak(path, number, key_file, end, moved):
    """Each of the clients leaves now and then, and comes back."""
    kinds = [PLAIN, {"layers": 5, "key_file": key_file}, {"width": 512, "key_file": key_file}]
    choose = random.Random(number)
    while time.monotonic() < end:
        with Engine(cache=path, model=f"m{number % 3}", **kinds[number % 3]) as engine:
            for _ in range(choose.randrange(200)):
                seed = choose.randrange(choose.choice([10, 10_000]))
                tokens, tenant = prompt(seed, choose.randrange(1, 64)), f"t{seed % 7}"
                chunks = engine.restore(tokens, tenant=tenant)
                with moved.get_lock():
                    moved.value += chunks
                engine.save(tokens, tenant=tenant)
                time.sleep(choose.expovariate(3))
                if time.monotonic() > end:
                    return


@pytest.mark.slow
def test_sixteen_clients_of_three_models_for_ten_minutes(key_file, tmp_path):
    def held():
        """Without the pool, which is of one size."""
        process = Path(f"/proc/{server.process.pid}")
        private = re.search(r"RssAnon:\s+(\d+)", (process / "status").read_text())[1]
        return int(private) / 1024, len(list((process / "fd").iterdir()))

    seconds = float(os.environ.get("SOAK_SECONDS", "600"))
    end, moved = time.monotonic() + seconds, multiprocessing.Value("q")
    with (
        CacheServer("16MiB", disk=tmp_path, disk_capacity="128MiB") as server,
        contextlib.ExitStack() as stack,
    ):
        clients = [
            stack.enter_context(forked(soak, server.socket, number, key_file, end, moved))
            for number in range(16)
        ]
        samples = []
        while time.monotonic() < end:
            samples.append(held())
            time.sleep(seconds / 100)
        for client in clients:
            client.join(120)
        assert [client.exitcode for client in clients] == [0] * 16
        wait_until(lambda: is_idle(server) and server.stats()["clients"] == 0)
        wait_until(lambda: held()[1] < 16)
        tiers = server.stats()["tiers"]
    count = len(samples)
    early, late = (
        [max(sample[n] for sample in part) for n in (0, 1)]
        for part in (samples[count // 4 : count // 2], samples[3 * count // 4 :])
    )
    print(f"{moved.value:,} chunks checked; MiB and descriptors: {early}, then {late}; {tiers}")
    assert moved.value > 0
    assert tiers["disk"]["errors"] == 0 < tiers["disk"]["evicted_chunks"]
    assert late[0] < early[0] + 8
    assert late[1] <= early[1] + 16
