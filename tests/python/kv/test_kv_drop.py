"""Erasing a tenant, and refusing one that has been revoked."""

import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cache_server import CacheServer, Relay
from drops import chunks_in, drop, files, values
from either_cache import cache_options, pseudonym
from hybrid import Hybrid
from in_process import refusal, run
from paths import DATA
from redis_server import Server, cluster
from tiered import CHUNK, Engine, prompt

from tokenferry import (
    AccessDenied,
    Error,
    IntegrityError,
    InvalidArgument,
    LayerGroup,
    Quota,
    observe,
)

POOL = 128 << 10  # 20 chunks.
PLAIN = {"seal": False, "pack": False}

either = pytest.mark.parametrize("served", [False, True], ids=["own", "server"])


@pytest.fixture
def redis(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as running:
        yield running


@pytest.fixture
def keys(tmp_path):
    run("keygen", tmp_path / "keys")
    return tmp_path / "keys"


def pools():
    """All shared memory of this process, which has its stores' pools and spare buffers."""
    data = b""
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            if "memfd:" in line and end - start <= 1 << 20:
                data += os.pread(memory.fileno(), end - start, start)
    return data


def drops_in(log):
    entries = map(json.loads, log.read_text().splitlines())
    return [entry for entry in entries if entry["event"] == "drop"]


@either
def test_a_drop_leaves_no_byte_in_any_tier(served, key_file, redis, tmp_path):
    folder, log = tmp_path / "kv", tmp_path / "log"
    long, short, kept = prompt(70, 30), prompt(71, 4), prompt(72, 3)
    tiers = {"disk": folder, "disk_capacity": "256KiB", "remote": redis.url}
    with (
        cache_options(served, key_file, POOL, **tiers) as options,
        Engine(seal=False, **options) as engine,
        observe(audit_log=log, key_file=key_file) as observer,
    ):
        engine.save(long, tenant="acme")  # Through a spare buffer, and soon evicted in part.
        assert engine.restore(long, tenant="acme") == 30
        assert engine.store.flush()
        engine.save(short, tenant="acme")
        engine.save(kept)
        assert engine.store.flush()
        assert engine.store.pin(short, 600, tenant="acme") == 4 * CHUNK
        hit, before = engine.store.lookup(short, tenant="acme"), engine.store.stats()
        assert all(chunks_in(data, short) == 4 for data in (pools(), files(folder), values(redis)))
        remote_bytes = len(values(redis))

        erased = engine.store.drop("acme")
        after = engine.store.stats()
        assert (after["chunks"], after["disk_chunks"], after["leased_chunks"]) == (3, 3, 0)
        assert erased == {
            "pool_chunks": before["chunks"] - 3,
            "pool_bytes": before["stored_bytes"] - after["stored_bytes"],
            "disk_chunks": before["disk_chunks"] - 3,
            "disk_bytes": before["disk_bytes"] - after["disk_bytes"],
            "remote_chunks": 34,
            "remote_bytes": remote_bytes - len(values(redis)),
        }
        for data in (pools(), files(folder), values(redis)):
            assert [chunks_in(data, tokens) for tokens in (long, short, kept)] == [0, 0, 3]
        with pytest.raises(IntegrityError if served else InvalidArgument):
            engine.store.load(hit, range(8)).wait()
        assert (engine.restore(short, tenant="acme"), engine.restore(kept)) == (0, 3)
        engine.save(short, tenant="acme")
        assert engine.restore(short, tenant="acme") == 4
        observer.close()
    (entry,) = drops_in(log)
    assert entry.items() >= (erased | {"tenant": pseudonym("acme", key_file)}).items()
    assert entry["complete"]


def test_the_command_erases_a_revoked_tenant_that_an_earlier_server_wrote(keys, tmp_path):
    groups = [LayerGroup([0]), LayerGroup([1], window=12), LayerGroup([2], state=True)]
    with CacheServer(disk=tmp_path / "kv") as server:
        options = {"cache": server.socket, "key_file": keys}
        with Hybrid(groups, **options) as hybrid, Engine(**options) as engine:
            for tenant in ("acme", "default"):
                hybrid.save(prompt(0, 4), tenant=tenant)
                engine.save(prompt(0, 4), tenant=tenant)
            assert engine.store.flush()
            each = engine.stat("disk_chunks") // 2
        server.stop()
        server.start()
        run("keys", "revoke", keys, "--tenant", "acme")
        run("keys", "issue", keys, tmp_path / "auditor", "--auditor")
        who = ("--tenant", "acme", "--key-file", tmp_path / "auditor")
        assert "is in use" in drop("--disk", tmp_path / "kv", *who)[1]
        counts, _ = drop("--socket", server.socket, *who, "--audit-log", tmp_path / "log")
        assert (counts["pool_chunks"], counts["disk_chunks"]) == (0, each)
        assert {one["tenant"] for one in server.stats()["holdings"]} == {pseudonym("default", keys)}
        with Hybrid(groups, **options) as hybrid:
            assert hybrid.restore(prompt(0, 4)) == 4

        def rename(call, reply):
            return reply.replace(b"pool", b"moon") if call == "drop" else None

        with Relay(server, rename) as relay:
            assert "cannot be right" in refusal("cache", "drop", "--socket", relay.socket, *who)
        server.stop()
        assert "no answer" in refusal("cache", "drop", "--socket", server.socket, *who)
    counts, _ = drop("--disk", tmp_path / "kv", "--tenant", "default", "--key-file", keys)
    assert counts["disk_chunks"] == each
    assert not any(files(tmp_path / "kv"))
    assert [entry["disk_chunks"] for entry in drops_in(tmp_path / "log")] == [each]
    run("audit", "verify", tmp_path / "log", "--key-file", keys)


def test_the_command_erases_the_shards_of_a_stopped_store(key_file, keys, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kv")
    with cluster(tmp_path_factory.mktemp("r"), 2) as nodes:
        options = {"disk": folder, "remote": nodes[0].url, "key_file": key_file, "pages": 400}
        for shard in range(2):
            with Engine(shard=(shard, 2), width=8, **options) as engine:
                engine.save(prompt(0, 200), tenant="acme")
                engine.save(prompt(0, 5))
        counts, error = drop("--disk", folder, "--tenant", "acme", "--key-file", keys)
        assert (counts["disk_chunks"], "another key file" in error) == (0, True)
        who = ("--tenant", "acme", "--key-file", key_file)
        counts, error = drop("--disk", folder, "--remote", nodes[0].url, *who)
        assert (counts["disk_chunks"], counts["remote_chunks"], error) == (400, 400, "")
        assert sum(node.admin.dbsize() for node in nodes) == 10
        with Engine(shard=(1, 2), width=8, **options) as engine:
            assert (engine.found(prompt(0, 9), tenant="acme"), engine.restore(prompt(0, 9))) == (
                0,
                5,
            )
            assert engine.stat("disk_errors") == 0
    assert "--socket" in refusal("cache", "drop", *who)
    assert "--key-file" in refusal("cache", "drop", "--disk", folder, "--tenant", "acme")
    assert "disk tier" in refusal("cache", "drop", "--disk", keys.parent, *who)


def test_a_remote_tier_that_cannot_erase_is_no_success(redis, tmp_path):
    with Engine(remote=redis.url, disk=tmp_path, **PLAIN) as engine:
        engine.save(prompt(0, 2))
        redis.admin.execute_command("ACL", "SETUSER", "default", "-scan")
        with pytest.raises(Error, match=r"may stay: remote: .*scan"):
            engine.store.drop("default")
        assert (engine.stat("chunks"), engine.stat("disk_chunks")) == (0, 0)
        redis.admin.execute_command("ACL", "SETUSER", "default", "+scan")
        assert engine.store.drop("default")["remote_chunks"] == 2


def test_chunks_of_format_1_name_no_tenant_and_are_reported(redis, tmp_path):
    folder = shutil.copytree(DATA / "disk-v1/plain", tmp_path / "kv")
    index, data = (folder / "tokenferry-index").read_bytes(), files(folder)
    for at in range(64, len(index), 64):  # The same chunks, as release 0.1.0 puts them on a server.
        offset = int.from_bytes(index[at + 32 : at + 40], "little")
        blocks = int.from_bytes(index[at + 40 : at + 44], "little")
        name = f"tokenferry:1:plain:{index[at : at + 32].hex()}"
        redis.admin.set(name, data[offset : offset + 4096 * blocks])
    options = {"layers": 2, "width": 64, "seal": False}
    with Engine(remote=redis.url, **options) as engine:
        assert engine.restore(list(range(3 * CHUNK))) == 3
        with pytest.raises(Error, match="remote: 4 chunks name no tenant"):
            engine.store.drop("default")
    with Engine(disk=folder, **options) as engine:
        engine.save(list(range(4 * CHUNK)))  # The new chunk shows whose the three before it are.
    where = ("--disk", folder, "--remote", redis.url, "--tenant", "default", "--no-key-file")
    counts, error = drop(*where)
    assert (counts["disk_chunks"], counts["disk_unattributed_chunks"]) == (4, 1)
    assert (counts["remote_unattributed_chunks"], "--unattributed" in error) == (4, True)
    counts, error = drop(*where, "--unattributed")
    assert (counts["disk_chunks"], counts["remote_chunks"], error) == (1, 4, "")
    assert (any(files(folder)), redis.admin.dbsize()) == (False, 0)


@pytest.mark.parametrize("name", ["disk-tenants-v2", "disk-tenants-v3"])
@pytest.mark.parametrize("seal", [True, False])
def test_the_stored_samples_open_and_name_their_tenants(tmp_path, seal, name):
    sample = DATA / name / ("sealed" if seal else "plain")
    options = {"disk": shutil.copytree(sample, tmp_path / "kv"), "key_file": DATA / "keys-v1.txt"}
    with Engine(layers=2, width=64, seal=seal, **options) as engine:
        assert engine.restore(list(range(2 * CHUNK))) == 2
        assert engine.restore([7] * CHUNK, tenant="blue") == 1
        assert [engine.store.drop(who)["disk_chunks"] for who in ("blue", "default")] == [1, 2]


def test_another_clients_earlier_saves_bring_nothing_back(tmp_path):
    filling, resume = threading.Event(), threading.Event()

    def stall(call, reply):
        if call == "allocate":
            filling.set()
            resume.wait(60)

    who = ("--tenant", "acme", "--no-key-file")
    with (
        CacheServer(disk=tmp_path, client_timeout=1) as server,
        Relay(server, stall) as relay,
        Engine(cache=relay.socket, **PLAIN) as engine,
    ):
        try:
            engine.start_save(prompt(80, 2), tenant="acme")
            engine.start_save(prompt(81, 2), 4, tenant="acme")  # The server has not heard of it.
            assert filling.wait(60)
            assert "did not end" in drop("--socket", server.socket, *who)[1]
        finally:
            resume.set()
        engine.store.flush()
        assert [engine.found(prompt(seed, 2), tenant="acme") for seed in (80, 81)] == [0, 0]
        assert drop("--socket", server.socket, *who)[1] == ""
        assert chunks_in(pools() + files(tmp_path), prompt(80, 2)) == 0


@either
def test_drops_amid_transfers_give_no_wrong_byte(served, key_file, tmp_path):
    stop = threading.Event()

    def work(tenant, first):
        rounds = 0
        while not stop.is_set() or rounds == 0:
            tokens = prompt(first + rounds % 5, 6)
            engine.save(tokens, first, tenant=tenant)
            try:
                assert engine.restore(tokens, first, tenant=tenant) == 6 or tenant == "acme"
            except (IntegrityError, InvalidArgument):
                assert tenant == "acme"
            rounds += 1

    with (
        cache_options(served, key_file, POOL, disk=tmp_path) as options,
        Engine(seal=False, **options) as engine,
        ThreadPoolExecutor(2) as threads,
    ):
        workers = [threads.submit(work, "acme", 0), threads.submit(work, "other", 20)]
        try:
            for seed in range(100, 115):
                engine.start_save(prompt(seed, 3), 40, tenant="acme")
                engine.store.drop("acme")
                assert engine.found(prompt(seed, 3), tenant="acme") == 0
        finally:
            stop.set()
        for worker in workers:
            worker.result()


def test_a_drop_does_not_wait_for_its_tenants_rate():
    with Engine(quotas={"slow": Quota(rate=1)}) as engine:
        for seed in range(3):
            engine.start_save(prompt(seed, 2), 4 * seed, tenant="slow")
        assert engine.store.drop("slow")["pool_chunks"] == 6


@either
def test_a_reset_reads_the_key_file_again(served, keys, tmp_path, caplog):
    first = shutil.copy(keys, tmp_path / "first")
    with (
        cache_options(served, keys, POOL, disk=tmp_path / "kv") as options,
        Engine(**options) as engine,
    ):
        engine.save(prompt(0, 2), tenant="acme")
        run("keys", "revoke", keys, "--tenant", "acme")
        run("keys", "rotate", keys)
        engine.store.reset()
        for call in (engine.found, engine.save, lambda t, **scope: engine.store.pin(t, 1, **scope)):
            with pytest.raises(AccessDenied, match="revoked"):
                call(prompt(0, 2), tenant="acme")
        assert engine.store.drop("acme")["pool_chunks"] == 2 * served

        keys.unlink()
        engine.store.reset()
        assert "is gone" in caplog.text
        run("keygen", keys)
        with pytest.raises(AccessDenied, match="another key ring"):
            engine.store.reset()
        engine.save(prompt(0, 2))
        assert engine.restore(prompt(0, 2)) == 2
    if not served:
        with pytest.raises(AccessDenied, match="later key_file"):
            Engine(disk=tmp_path / "kv", key_file=first)
