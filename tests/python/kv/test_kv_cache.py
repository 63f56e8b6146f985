"""Stores that share the pool and the tiers of `tokenferry cache serve`."""

import os
import pickle
import re
import shutil
import signal
import socket
import stat
import struct
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cache_server import CacheServer, Relay, receive, send
from in_process import answer, refusal, run
from paths import DATA, SUPPORT
from redis_server import Server, free_ports, wait_until
from tiered import CHUNK, Engine, prompt

from tokenferry import AccessDenied, Error, InvalidArgument, KVStore, LayerGroup, Quota
from tokenferry.kv._lookup_client import LookupClient, describe


@pytest.fixture(scope="module")
def server():
    with CacheServer() as running:
        yield running


@pytest.fixture
def join(server, key_file, request):
    """Makes an engine of a model that no other test has."""
    defaults = {"cache": server.socket, "key_file": key_file, "model": request.node.name}
    return lambda *device, **options: Engine(*device, **defaults | options)


def pseudonym(tenant, key_file):
    return run("audit", "pseudonym", tenant, "--key-file", key_file).strip()


def held(server, tier):
    return {
        (one["model"], one["tenant"]): one["chunks"]
        for one in server.stats()["holdings"]
        if one["tier"] == tier
    }


@pytest.mark.usefixtures("kv_backend")
@pytest.mark.parametrize("seal", [True, False])
def test_a_store_restores_what_another_has_saved_even_after_that_has_gone(join, device, seal):
    with join(device, seal=seal, pack=seal) as first, join(device, seal=seal) as second:
        first.save(prompt(0, 5))
        assert second.restore(prompt(0, 7)) == 5
        second.save(prompt(0, 7))
        assert (first.stat("saved_chunks"), second.stat("saved_chunks")) == (5, 2)
        assert first.store.flush()
    with join(device, seal=seal) as third:
        assert third.restore(prompt(0, 7)) == 7


def test_models_layouts_seals_and_key_files_share_the_pool_and_no_chunk(join, tmp_path):
    run("keygen", tmp_path / "other")
    kinds = [{}, {"model": "other"}, {"layers": 5}, {"width": 640}, {"seal": False}]
    kinds += [{"key_file": tmp_path / "other"}, {"seal": False, "key_file": None}]
    engines = [join(**kind) for kind in kinds]
    for chunks, engine in enumerate(engines, 1):
        assert engine.found(prompt(0, 9)) == 0
        engine.save(prompt(0, chunks))
    assert [engine.restore(prompt(0, 9)) for engine in engines] == list(range(1, len(kinds) + 1))
    for engine in engines:
        engine.store.close()


def test_stats_are_those_of_an_own_pool(key_file):
    with (
        CacheServer("1MiB") as server,
        Engine(key_file=key_file, capacity="1MiB") as own,
        Engine(key_file=key_file, cache=server.socket) as shared,
    ):
        for engine in (own, shared):
            engine.save(prompt(0, 4))
            with engine.store.lookup(prompt(0, 3)):
                assert engine.stat("leased_chunks") == 3
            engine.restore(prompt(0, 6))
        assert shared.store.stats() == own.store.stats() | {"connected": 1}


def test_the_server_has_no_pytorch_no_driver_no_name_and_no_kv_in_the_clear(server, join):
    kv = Engine(pool=1).expected(prompt(1, 1))[0, 0].numpy().tobytes()
    files = Path(f"/proc/{server.process.pid}/fd").iterdir()
    pool = next(file for file in files if "memfd" in str(file.readlink()))
    seen = []
    with Relay(server, lambda call, reply: seen.append(reply)) as relay:
        for seal in (True, False):
            with join(cache=relay.socket, seal=seal, pack=False) as engine:
                engine.save(prompt(1, 1), tenant="a customer")
                assert engine.restore(prompt(1, 1), tenant="a customer") == 1
            assert (kv in pool.read_bytes()) != seal
    assert kv[:32] not in b"".join(seen)
    assert "a customer" not in str(server.stats())
    assert not re.search("libtorch|libcuda", Path(f"/proc/{server.process.pid}/maps").read_text())


def test_reset_hides_the_chunks_from_this_store_alone(join):
    with join() as first, join() as second:
        first.save(prompt(0, 4))
        hit = first.store.lookup(prompt(0, 4))
        first.store.reset()
        assert (first.found(prompt(0, 4)), first.stat("saved_chunks")) == (0, 0)
        for store in (first.store, second.store):
            with pytest.raises(InvalidArgument, match="another store, or from before reset"):
                store.load(hit, range(8))
        first.save(prompt(0, 6))
        assert (first.restore(prompt(0, 6)), second.restore(prompt(0, 6))) == (6, 4)


def test_a_store_without_the_newest_key_misses_and_then_keeps_its_own(join, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    run("keygen", old)
    shutil.copy(old, new)
    run("keys", "rotate", new)
    with join(key_file=old) as behind, join(key_file=new) as ahead:
        behind.save(prompt(0, 2))
        ahead.save(prompt(0, 4))
        assert behind.restore(prompt(0, 4)) == 0
        behind.save(prompt(0, 3))
        assert (behind.restore(prompt(0, 4)), ahead.restore(prompt(0, 4))) == (3, 4)


@pytest.mark.usefixtures("kv_backend")
def test_layer_groups(server, key_file, request):
    def open_store(pages):
        groups = [LayerGroup([0]), LayerGroup([1], window=8), LayerGroup([2], state=True)]
        options = {"page_tokens": 4, "chunk_tokens": 4, "groups": groups, "key_file": key_file}
        return KVStore(list(pages), model=request.node.name, cache=server.socket, **options)

    saved, loaded = torch.randn(3, 6, 4, 64).bfloat16(), torch.zeros(3, 6, 4, 64).bfloat16()
    with open_store(saved) as first, open_store(loaded) as second:
        first.save(range(24), [range(6), range(6), [-1, -1, 2, -1, 4, -1]]).wait()
        with LookupClient(describe(first)) as scheduler:
            assert scheduler.lookup(range(24)).stops == (12, 20)
        second.load(second.lookup(range(24)), [range(6)] * 3).wait()
    for layer, pages in enumerate((slice(0, 5), slice(3, 5), slice(4, 5))):
        assert torch.equal(loaded[layer, pages], saved[layer, pages])


def test_a_lookup_client_finds_and_leases_without_the_pool(server, join):
    def pools():
        return Path("/proc/self/maps").read_text().count("memfd:tokenferry")

    with join(shard=(1, 2)) as engine:
        for chunks in (4, 2):
            engine.save(prompt(0, chunks), tenant="t", extra=b"x")
            before = pools()
            with LookupClient(pickle.loads(pickle.dumps(describe(engine.store)))) as scheduler:
                assert pools() <= before
                assert scheduler.lookup(prompt(0, 9)).tokens == 0
                with scheduler.lookup(prompt(0, 9), tenant="t", extra=b"x") as hit:
                    assert (hit.tokens, server.pool("leased_chunks")) == (chunks * CHUNK, chunks)
                wait_until(lambda: server.pool("leased_chunks") == 0)
            engine.store.reset()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_disk_takes_chunks_of_any_size_past_the_pool_and_keeps_them(key_file, tmp_path, how):
    kinds = {"small": {"key_file": key_file}, "wide": {"seal": False, "width": 1024}}
    with CacheServer("256KiB", disk=tmp_path) as server:
        engines = [Engine(model=name, cache=server.socket, **kind) for name, kind in kinds.items()]
        for engine in engines:
            engine.save(prompt(0, 60))
            assert how == signal.SIGTERM or engine.store.flush()
        before = held(server, "disk")
        assert server.stop(how) == (0 if how == signal.SIGTERM else -how)
        assert server.socket.exists() == (how == signal.SIGKILL)
        server.start()
        assert held(server, "disk") == dict.fromkeys(before, 60)
        assert before.keys() > {("small", pseudonym("default", key_file))}
        for engine in engines:
            wait_until(lambda engine=engine: engine.stat("connected"))
            assert engine.restore(prompt(0, 60)) == 60
            assert engine.stat("disk_errors") == 0
            engine.store.close()
    with pytest.raises(InvalidArgument, match="written by a cache server"):
        Engine(disk=tmp_path, seal=False)


@pytest.mark.parametrize("labels", [None, b"\xff 1 2\n" * 3])
def test_the_stored_sample_opens_with_or_without_its_labels(tmp_path, labels):
    folder = shutil.copytree(DATA / "disk-server-v1", tmp_path / "kv")
    if labels:
        (folder / "tokenferry-labels").write_bytes(labels)
    kinds = {"sealed": {"key_file": DATA / "keys-v1.txt"}, "plain": {"seal": False}}
    with CacheServer(disk=folder) as server:
        assert {model for model, _ in held(server, "disk")} == ({None} if labels else {*kinds})
        for model, kind in kinds.items():
            with Engine(cache=server.socket, model=model, **kind) as engine:
                assert engine.restore(prompt(0, 3)) == 2
        assert {model for model, _ in held(server, "disk")} == {*kinds}


def test_threads_and_slices_after_a_change_of_folder(server, join, monkeypatch):
    def work(number):
        scope = {"first": 32 * number, "tenant": f"t{number}"}
        for seed in range(5):
            engine.save(prompt(seed, 12), **scope)
            assert engine.restore(prompt(seed, 12), **scope) == 12

    monkeypatch.chdir(server.socket.parent)
    quotas = {f"t{number}": Quota(rate="100GB") for number in range(2)}
    with join(cache="socket", quotas=quotas, short_loads_pass=True) as engine:
        monkeypatch.undo()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))


def test_bench_cache():
    options = ["--size", "1MiB", "--noise", "--seconds", "0", "--device", "cpu", "--json"]
    figures = answer("bench", "cache", *options)
    for case in (*figures["restores"].values(), figures["lookup"]):
        assert min(case["own"]["median"], case["server"]["median"]) > 0
    assert len(figures["restores"]) == 2


def test_a_server_and_a_store_of_its_own_share_a_remote_tier(key_file, tmp_path):
    with Server(tmp_path) as redis, CacheServer(remote=redis.url) as server:
        for seal in (True, False):
            options = {"key_file": key_file, "seal": seal}
            with (
                Engine(cache=server.socket, **options) as shared,
                Engine(remote=redis.url, **options) as own,
            ):
                for seed, (source, target) in enumerate(((shared, own), (own, shared))):
                    source.save(prompt(seed, 5))
                    assert source.store.flush()
                    assert target.restore(prompt(seed, 5)) == 5


def test_quotas_stats_and_metrics_follow_the_tenant(key_file):
    small, large = (pseudonym(tenant, key_file) for tenant in ("small", "large"))
    (port,) = free_ports(1)
    with (
        CacheServer(quota=f"{small}=20KiB", metrics_port=port) as server,
        Engine(cache=server.socket, key_file=key_file, pack=False) as engine,
    ):
        for tenant in ("small", "large"):
            engine.save(prompt(0, 8), tenant=tenant)
        assert held(server, "pool") == {("m", small): 3, ("m", large): 8}
        text = run("cache", "stats", "--socket", server.socket)
        assert "Clients: 1" in text
        assert re.search(rf"pool +m +{large} +8 ", text)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
            metrics = page.read().decode()
        stored = engine.stat("stored_bytes")
        assert f'tokenferry_cache_stored_bytes{{tier="pool"}} {stored}.0' in metrics
        assert f'tokenferry_cache_held_bytes{{model="m",tenant="{small}",tier="pool"}}' in metrics


def test_a_server_makes_its_sockets_folder_and_tells_its_disks_size(tmp_path):
    with CacheServer(disk=tmp_path, disk_capacity="64MiB") as server:
        assert 2**25 < server.stats()["tiers"]["disk"]["capacity_bytes"] <= 2**26
        server.stop()
        shutil.rmtree(server.socket.parent)
        server.start()
        assert server.socket.parent.stat().st_mode & 0o027 == 0
        assert re.search(r"the disk holds .* of 6\d\.\d MiB", server.greeting)


def test_containers_that_share_only_the_folder(key_file):
    apart = ["unshare", "--mount", "--pid", "--ipc", "--net", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*apart, "true"], check=False).returncode:
        pytest.skip("new namespaces are not permitted")
    own_shm = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
    with (
        CacheServer(prefix=[*apart, *own_shm]) as server,
        Engine(cache=server.socket, key_file=key_file) as engine,
    ):
        engine.save(prompt(0, 4))
        program = (
            "import sys; from tiered import *; e = Engine(cache=sys.argv[1], key_file=sys.argv[2])"
            "\nassert e.restore(prompt(0, 4)) == 4; e.save(prompt(1, 3))"
        )
        command = [*apart, *own_shm, sys.executable, "-c", program, server.socket, key_file]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(SUPPORT)})
        assert engine.restore(prompt(1, 3)) == 3


def test_the_sockets_permissions_admit_a_client(server):
    assert stat.S_IMODE(server.socket.stat().st_mode) == 0o600
    with CacheServer(mode="006") as others_only:
        others_only.socket.parent.chmod(0o755)
        if not (child := os.fork()):
            try:
                if os.getuid() == 0:
                    os.chown(others_only.socket, 65534, 65534)
                    os.setuid(65534)
                with pytest.raises(AccessDenied, match="do not admit this user"):
                    Engine(cache=others_only.socket, seal=False, pages=4)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0


def test_the_socket_may_have_the_longest_path_and_leaves_no_draft(server):
    folder = server.socket.with_name("d" * (104 - len(str(server.socket.parent))))
    folder.mkdir()
    with CacheServer(socket=folder / "s"), Engine(cache=folder / "s", seal=False) as engine:
        assert engine.stat("connected")
        assert sorted(path.name for path in folder.iterdir()) == ["s", "s.lock"]


def test_another_protocol_is_refused_by_name_in_both_directions(server, join):
    def version(number):
        return struct.pack("<I16sII5s", 16, b"tokenferry cache", number, 5, b"9.8.7")

    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(server.socket))
        send(client, version(2) + b"a greeting of the future")
        reply, files = receive(client)
    assert b"(protocol 1) and the client tokenferry 9.8.7 (protocol 2)" in reply
    assert not files
    with (
        Relay(server, lambda call, reply: version(2)) as relay,
        pytest.raises(Error, match=r"the server is tokenferry 9.8.7 \(protocol 2\) and the client"),
    ):
        join(cache=relay.socket)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"disk": "kv"}, "give disk and remote to the server"),
        ({"remote": "unix:///nowhere"}, "give disk and remote to the server"),
        ({"quotas": {"t": Quota(pool=1)}}, "give a quota's pool to the server"),
        ({"key_file": None}, "needs a key_file"),
        ({"cache": ""}, "must have 1 to 107 bytes"),
        ({"cache": "x" * 108}, "must have 1 to 107 bytes"),
        ({"cache": 7}, "cache must be a path"),
        ({"width": 1 << 18, "pages": 2}, "must hold two chunks"),
    ],
)
def test_a_store_that_cannot_share_is_refused(join, options, words):
    with pytest.raises(Error, match=words):
        join(**options)


def test_the_commands_refuse_in_one_line(server, tmp_path):
    free = server.socket.with_name("free")

    def serve(*options, path=free):
        return refusal("cache", "serve", "--socket", path, "--capacity", "1MiB", *options)

    assert "another server is running" in serve(path=server.socket)
    server.socket.with_name("socket.lock").unlink()
    assert "another server is running" in serve(path=server.socket)
    (file := server.socket.with_name("file")).write_text("kept")
    assert "is no socket" in serve(path=file)
    assert file.read_text() == "kept"
    assert "cannot open and lock" in serve(path=file / "socket")
    assert "must be a pseudonym" in serve("--quota", "acme=1GiB")
    assert "PSEUDONYM=SIZE" in serve("--quota", "1GiB")
    assert "must be octal" in serve("--mode", "rw")
    assert "cache serve: no pool of this capacity" in serve("--capacity", "100000TB")
    assert "needs a disk" in serve("--disk-capacity", "1GiB")
    with Engine(disk=tmp_path, seal=False) as engine:
        engine.save(prompt(0, 1))
    assert "cache serve: disk" in serve("--disk", tmp_path)
    assert "no answer from a server" in refusal("cache", "stats", "--socket", file)
    assert server.stats()["clients"] == 0
