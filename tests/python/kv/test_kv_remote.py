"""The remote tier, against real servers."""

import json
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
from paths import SUPPORT
from redis_server import Relay, Server, cluster, wait_until
from tiered import Engine, prompt

from tokenferry import AccessDenied, IntegrityError, InvalidArgument, _native, observe


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as running:
        yield running


def hand_over(url, key_file, device="cpu", chunks=40):
    with Engine(device, remote=url, key_file=key_file) as prefill:
        prefill.save(prompt(0, chunks))
        assert prefill.store.flush()
    with Engine(device, remote=url, key_file=key_file, pool=8) as decode:
        assert decode.restore(prompt(0, chunks + 3)) == chunks
        assert (decode.stat("remote_loaded_chunks"), decode.stat("remote_errors")) == (chunks, 0)


@pytest.mark.usefixtures("kv_backend")
def test_one_store_saves_and_another_restores(device, server, key_file):
    hand_over(server.url.replace("redis", "valkey"), key_file, device)
    assert server.admin.dbsize() == 40
    with Engine(remote=f"unix://{server.socket}", key_file=key_file) as engine:
        assert engine.found(prompt(0, 40), tenant="other") == 0
        engine.save(prompt(0, 42))
        assert engine.store.flush()
        assert engine.stat("remote_written_chunks") == 2
    assert "tokenferry-remote" not in [thread.name for thread in threading.enumerate()]


def test_the_server_sees_no_kv_and_another_key_finds_none(server, key_file, tmp_path):
    with Engine(remote=server.url, key_file=key_file, pack=False) as engine:
        engine.save(prompt(0, 1))
        row = engine.bits[0, 0, 0].numpy().tobytes()
    (name,) = server.admin.keys()
    assert row[:16] not in server.admin.get(name)
    _native.generate_key_file(os.fsencode(tmp_path / "other"))
    with Engine(remote=server.url, key_file=tmp_path / "other") as engine:
        assert engine.found(prompt(0, 1)) == 0


@pytest.mark.usefixtures("kv_backend")
def test_a_hit_may_span_the_pool_the_disk_and_the_server(server, key_file, tmp_path):
    with Engine(disk=tmp_path, key_file=key_file) as engine:
        engine.save(prompt(0, 7))
    with Engine(remote=server.url, key_file=key_file) as engine:
        engine.save(prompt(0, 12))
    with Engine(disk=tmp_path, remote=server.url, key_file=key_file) as engine:
        assert [engine.restore(prompt(0, chunks)) for chunks in (3, 20)] == [3, 12]
        assert (engine.stat("disk_loaded_chunks"), engine.stat("remote_loaded_chunks")) == (7, 5)


def test_reset_leaves_the_values_to_others(server, key_file):
    options = {"remote": server.url, "key_file": key_file}
    with Engine(**options) as retrained, Engine(**options) as other:
        retrained.save(prompt(0, 2))
        retrained.store.reset()
        retrained.save(prompt(1, 2))
        assert retrained.store.flush()
        assert retrained.found(prompt(0, 2)) == 0
        assert (other.restore(prompt(0, 2)), other.found(prompt(1, 2))) == (2, 0)


def test_a_cluster_spreads_the_chunks_and_a_lost_node_costs_misses(tmp_path_factory, key_file):
    with cluster(tmp_path_factory.mktemp("r"), 3) as nodes:
        rules = "on >secret ~tokenferry:* +getrange +set +unlink +cluster|slots +command"
        for node in nodes:
            node.admin.execute_command("ACL", "SETUSER", "kv", *rules.split())
        hand_over(nodes[0].url.replace("//", "//kv:secret@"), key_file)
        assert all(node.admin.dbsize() > 0 for node in nodes)
        with Engine(remote=nodes[0].url + "?socket_timeout=0.5", key_file=key_file) as engine:
            nodes[2].stop()
            assert engine.restore(prompt(0, 40)) < 40
            assert engine.stat("remote_errors") > 0


def test_tls_and_an_acl_admit_only_the_right_client(tmp_path_factory, key_file):
    folder = tmp_path_factory.mktemp("r")
    for authority in ("ours", "theirs"):
        _native.generate_certificates(os.fsencode(folder / authority), [b"localhost", b"engine"])
    ours = folder / "ours"
    files = {"tls_cert_file": "localhost.pem", "tls_key_file": "localhost.key"}
    files["tls_ca_cert_file"] = "ca.pem"
    with Server(folder, tls=True, **{k: ours / name for k, name in files.items()}) as server:
        rules = "on >s3cret/# ~tokenferry:* +getrange +set +unlink"
        server.admin.execute_command("ACL", "SETUSER", "kv", *rules.split())
        identity = f"&ssl_certfile={ours}/engine.pem&ssl_keyfile={ours}/engine.key"
        url = f"rediss://kv:s3cret%2F%23@localhost:{server.port}?ssl_ca_certs={ours}/ca.pem"
        hand_over(url.replace("kv:s3cret%2F%23@", "") + identity, key_file)
        server.admin.flushall()
        server.admin.execute_command("ACL", "SETUSER", "default", "off")
        hand_over(url + identity, key_file)
        for wrong in (
            url.replace("%23", "") + identity,
            url.replace("kv:s3cret%2F%23@", "") + identity,
            url.replace("ours/ca", "theirs/ca") + identity,
            url.replace("localhost", "127.0.0.1") + identity,
        ):
            with pytest.raises(AccessDenied) as raised:
                Engine(remote=wrong, key_file=key_file)
            assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "127.0.0.1:{port}",
        "http://127.0.0.1:{port}",
        "redis://kv:s3cret/x@127.0.0.1:{port}",
        "redis://127.0.0.1:{port}/first",
        "redis://127.0.0.1:{port}?socket_timeout=soon",
        "redis://127.0.0.1:{port}?socket_timeout=0",
        "redis://127.0.0.1:{port}?colour=red",
        "redis://127.0.0.1:{port}?ttl=0",
        "redis://127.0.0.1:{port}?ttl=1h",
        "redis://127.0.0.1:{port}?ttl=",
        "redis://127.0.0.1:{port}/99",
        "redis://127.0.0.1:{port}?ssl_ca_certs=ca.pem",
    ],
)
def test_a_bad_url_is_refused_without_being_repeated(server, key_file, url):
    with pytest.raises(InvalidArgument, match="KVStore: remote") as raised:
        Engine(remote=url.format(port=server.port), key_file=key_file)
    assert "s3cret" not in str(raised.value)


def test_a_server_that_is_gone_costs_misses_until_it_is_back(server, key_file, caplog):
    server.stop()
    with Engine(remote=server.url, key_file=key_file) as engine:
        assert "remote tier: " in caplog.text
        engine.save(prompt(0, 4))
        assert not engine.store.flush()
        assert engine.restore(prompt(0, 9)) == 4
        assert engine.stat("remote_unwritten_chunks") == 4
        server.start()
        wait_until(lambda: engine.save(prompt(0, 4)) or engine.store.flush())
    assert server.admin.dbsize() == 4


def test_a_frozen_server_costs_one_timeout_and_loses_no_value(server, key_file):
    hand_over(server.url, key_file, chunks=4)
    with Engine(remote=server.url + "?socket_timeout=0.3", key_file=key_file) as engine:
        hit = engine.store.lookup(prompt(0, 4))
        server.process.send_signal(signal.SIGSTOP)
        with pytest.raises(IntegrityError) as raised:
            engine.store.load(hit, range(8)).wait()
        assert sorted(raised.value.pages) == list(range(8))
        errors = engine.stat("remote_errors")
        assert sum(engine.found(prompt(0, 4)) for _ in range(200)) == 0
        assert engine.stat("remote_errors") < errors + 5
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: engine.restore(prompt(0, 4)) == 4)


def test_a_full_server_still_serves_hits(server, key_file, caplog):
    hand_over(server.url, key_file, chunks=4)
    server.admin.config_set("maxmemory", 1)
    with Engine(remote=server.url, key_file=key_file) as engine:
        engine.save(prompt(1, 2))
        assert not engine.store.flush()
        assert engine.restore(prompt(0, 4)) == 4
    assert "maxmemory" in caplog.text


@pytest.mark.parametrize("seal", [True, False])
@pytest.mark.parametrize("harm", ["flip", "table", "cut", "swap", "evict", "list"])
def test_a_damaged_value_is_a_miss_and_the_next_save_mends_it(server, key_file, seal, harm):
    options = {"remote": server.url, "key_file": key_file, "seal": seal}
    with Engine(**options) as engine:
        engine.save(prompt(0, 2))
        engine.store.flush()
        others = server.admin.keys()
        engine.save(prompt(0, 3))
    (name,) = set(server.admin.keys()) - set(others)
    value = server.admin.get(name)
    with Engine(**options) as engine:
        hit = engine.store.lookup(prompt(0, 3))
        server.admin.delete(name)
        if harm == "list":
            server.admin.rpush(name, value)
        elif harm != "evict":
            at = 20 if harm == "table" else len(value) // 2
            flipped = value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :]
            swapped = server.admin.get(others[0])
            server.admin.set(name, {"cut": value[:at], "swap": swapped}.get(harm, flipped))
        if harm != "table":
            with pytest.raises(IntegrityError):
                engine.store.load(hit, range(6)).wait()
        wait_until(lambda: engine.restore(prompt(0, 3)) == 2)
        assert engine.stat("remote_errors") > 0
        wait_until(lambda: engine.save(prompt(0, 3)) or engine.store.flush())
    with Engine(**options) as engine:
        assert engine.restore(prompt(0, 3)) == 3


@pytest.mark.parametrize(
    "reply", ["noise", b":7\r\n", b"*1\r\n_\r\n", b"$99999\r\nx", b"-\x1b[2J\r\n"]
)
def test_rubbish_from_the_server_gives_no_wrong_byte(server, key_file, caplog, reply):
    hand_over(server.url, key_file, chunks=4)
    rng = random.Random(0)
    with Relay(server) as relay:
        options = {"remote": relay.url + "?socket_timeout=0.2", "key_file": key_file}
        with Engine(**options) as engine:
            relay.alter = lambda data: rng.randbytes(len(data)) if reply == "noise" else reply * 4
            assert engine.found(prompt(0, 4)) == 0
            assert engine.stat("remote_errors") > 0
            Engine(**options).store.close()
            relay.alter = bytes
            wait_until(lambda: engine.restore(prompt(0, 4)) == 4)
    assert all(record.getMessage().isprintable() for record in caplog.records)


def test_a_process_that_ends_without_closing_still_hands_its_context_over(server, key_file):
    program = (
        "import sys; from tiered import Engine, prompt\n"
        "engine = Engine(remote=sys.argv[1], key_file=sys.argv[2])\n"
        "engine.start_save(prompt(0, 50))"
    )
    command = [sys.executable, "-c", program, server.url, key_file]
    result = subprocess.run(command, cwd=SUPPORT, capture_output=True, check=False)
    assert (result.returncode, result.stderr) == (0, b"")
    with Engine(remote=server.url, key_file=key_file) as engine:
        assert engine.restore(prompt(0, 50)) == 50


@pytest.mark.usefixtures("kv_backend")
def test_cancel_does_not_wait_for_a_slow_server(server, key_file):
    hand_over(server.url, key_file, chunks=4)
    with Relay(server) as relay:
        engine = Engine(remote=relay.url + "?socket_timeout=100", key_file=key_file)
        hit = engine.store.lookup(prompt(0, 4))
        asked, answer = threading.Event(), threading.Event()
        relay.alter = lambda data: asked.set() or (answer.wait() and data)
        transfer = engine.store.load(hit, range(8))
        asked.wait()
        transfer.cancel()
        engine.bits.fill_(7)
        answer.set()
        time.sleep(0.1)
        assert (engine.bits == 7).all()
        assert engine.restore(prompt(0, 4)) == 4
        engine.store.close()


@pytest.mark.slow
def test_the_benchmark_measures_both_tiers_and_leaves_nothing(server, tmp_path, key_file):
    command = [sys.executable, "-m", "tokenferry", "bench", "tiers", "--remote", server.url]
    command += ["--size", "1MB", "--seconds", "0", "--noise", "--device", "cpu", "--json"]
    more = ["--disk", tmp_path, "--open-chunks", "200"]
    figures = json.loads(subprocess.check_output(command + more))
    assert all(figures[tier]["rate_over_floor"] > 0 for tier in ("disk", "remote"))
    assert (server.admin.dbsize(), list(tmp_path.iterdir())) == (0, [])
    hand_over(server.url, key_file)
    assert b"holds a cache" in subprocess.run(command, capture_output=True, check=False).stderr
    assert server.admin.dbsize() == 40


def test_a_server_that_cannot_keep_up_does_not_set_the_pace(server, key_file, caplog):
    options = {"key_file": key_file, "pool": 8}
    with Relay(server) as relay, Engine(remote=relay.url, **options) as engine:
        relay.alter = lambda data: time.sleep(0.3) or data
        for seed in range(14):
            engine.save(prompt(seed, 1))
        relay.alter = bytes
        assert not engine.store.flush()
        assert engine.stat("remote_unwritten_chunks") > 0
    assert "more slowly" in caplog.text


def test_an_outage_is_no_integrity_alarm_and_damage_is(server, key_file, tmp_path):
    hand_over(server.url, key_file, chunks=1)
    (name,) = server.admin.keys()
    value = server.admin.get(name)
    log = tmp_path / "audit.log"
    for changed in (b"", value[:-1] + bytes([value[-1] ^ 1])):
        server.admin.set(name, value)
        with (
            observe(audit_log=log, key_file=key_file),
            Engine(remote=server.url, key_file=key_file) as engine,
        ):
            hit = engine.store.lookup(prompt(0, 1))
            server.admin.set(name, changed)
            with pytest.raises(IntegrityError):
                engine.store.load(hit, range(2)).wait()
    found = [json.loads(line) for line in log.read_text().splitlines()]
    errors = [e.get("error", "refusal") for e in found if e["event"] in ("load", "refusal")]
    assert errors == ["unavailable", "refusal", "integrity"]


def test_a_damaged_value_on_a_read_only_server_costs_only_itself(server, key_file):
    hand_over(server.url, key_file, chunks=1)
    (name,) = server.admin.keys()
    with Engine(remote=server.url, key_file=key_file) as engine:
        engine.save(prompt(1, 2))
    server.admin.setrange(name, 1000, b"rubbish")
    server.admin.config_set("min-replicas-to-write", 1)
    with Engine(remote=server.url, key_file=key_file) as engine:
        with pytest.raises(IntegrityError):
            engine.restore(prompt(0, 1))
        assert (engine.restore(prompt(0, 1)), engine.restore(prompt(1, 2))) == (0, 2)
