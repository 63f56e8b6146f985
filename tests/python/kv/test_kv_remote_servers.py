"""The remote tier's timeouts, and servers that are set up in other ways than the usual."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from paths import ROOT, SUPPORT
from redis_server import Relay, Server, cluster, wait_until
from tiered import Engine, prompt

from tokenferry import AccessDenied, InvalidArgument

MANUAL = ROOT / "docs/guides/tiers.md"
PLAIN = {"seal": False, "pack": False}


@pytest.fixture
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as running:
        yield running


def large_engine(url, megabytes, **options):
    """Its chunks have about this size."""
    return Engine(remote=url, pool=2, pages=2, layers=megabytes, width=62_500, **PLAIN, **options)


def hand_over(url, chunks=4):
    with Engine(remote=url, **PLAIN) as prefill:
        prefill.save(prompt(0, chunks))
        assert prefill.store.flush()
    with Engine(remote=url, **PLAIN) as decode:
        assert decode.restore(prompt(0, chunks)) == chunks
        assert decode.stat("remote_errors") == 0


@pytest.mark.parametrize("first", ["lookup", "save", "start-up"])
def test_after_the_first_timeout_only_probes_go_to_a_silent_server(server, first):
    hand_over(server.url)
    silent, requests = threading.Event(), []
    if first == "start-up":
        silent.set()
    with Relay(server) as relay:
        relay.alter = lambda data: b"" if silent.is_set() else data
        with Engine(remote=relay.url + "?socket_timeout=0.3", **PLAIN) as engine:
            silent.set()
            if first == "lookup":
                assert engine.found(prompt(0, 1)) == 0
            elif first == "save":
                engine.save(prompt(1, 1))
                assert not engine.store.flush()
            # Each probe is counted as an error, and asks for one name.
            relay.alter_request = lambda data: requests.append(data) or data
            wait_until(lambda: engine.found(prompt(0, 4)) or engine.stat("remote_errors") >= 3)
            assert len(set(re.findall(rb"plain:[0-9a-f]{16,}", b"".join(requests)))) <= 1
            silent.clear()
            wait_until(lambda: engine.restore(prompt(0, 4)) == 4)


def test_lookups_do_not_return_to_a_cluster_while_one_node_is_frozen(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("r"), 2) as nodes:
        hand_over(nodes[0].url, chunks=16)
        with Engine(remote=nodes[0].url + "?socket_timeout=0.5", **PLAIN) as engine:
            nodes[1].process.send_signal(signal.SIGSTOP)
            assert engine.found(prompt(0, 16)) == 0
            # The healthy node would see these, which no probe asks for.
            with nodes[0].admin.monitor() as monitor:
                wait_until(lambda: engine.found(prompt(1, 16)) or engine.stat("remote_errors") >= 3)
                nodes[0].admin.echo("end")
                asked = iter(lambda: monitor.next_command()["command"], "ECHO end")
                names = {line.split()[1] for line in asked if line.startswith("GETRANGE")}
            assert names <= {name.decode() for name in nodes[0].admin.scan_iter()}
            nodes[1].process.send_signal(signal.SIGCONT)
            wait_until(lambda: engine.restore(prompt(0, 16)) == 16)


def test_lookups_stop_waiting_when_another_request_has_failed(server):
    with (
        Relay(server) as relay,
        Engine(remote=relay.url + "?socket_timeout=120", **PLAIN) as engine,
        ThreadPoolExecutor(1) as thread,
    ):
        asked = threading.Event()
        relay.alter = lambda data: asked.set() or b""
        waiting = thread.submit(engine.found, prompt(0, 1))
        asked.wait()
        relay.alter = lambda data: b"-ERR broken\r\n"
        assert engine.found(prompt(1, 1)) == 0
        assert waiting.result(timeout=60) == 0
        server.stop()  # It frees the thread that still reads.


def test_a_call_that_holds_the_gil_is_no_outage(server):
    def hold_the_gil_in_mid_value(data):
        if len(data) > 9999:
            relay.alter_request = relay.alter = bytes
            ctypes.PyDLL(None).usleep(1_500_000)  # Longer than the socket's timeout too.
        return data

    with Relay(server) as relay:
        url = relay.url + "?socket_timeout=0.3"
        with large_engine(url, 11) as saver, large_engine(url, 11) as loader:
            relay.alter_request = hold_the_gil_in_mid_value
            saver.save(prompt(0, 1))
            assert saver.store.flush()
            assert relay.alter_request is bytes
            relay.alter = hold_the_gil_in_mid_value
            assert loader.restore(prompt(0, 1)) == 1
            assert relay.alter is bytes
            assert saver.stat("remote_errors") + loader.stat("remote_errors") == 0


def test_a_process_that_was_stopped_blames_no_server(server):
    hand_over(server.url)
    program = (
        "import sys; from tiered import Engine, prompt\n"
        "with Engine(remote=sys.argv[1], seal=False, pack=False) as engine:\n"
        "    print(engine.found(prompt(0, 4)), engine.stat('remote_errors'))"
    )
    with Relay(server) as relay:

        def stop_the_client(data):
            if re.search(rb"plain:[0-9a-f]{16}", data):
                relay.alter_request = bytes
                os.kill(child.pid, signal.SIGSTOP)
                time.sleep(1.5)
                os.kill(child.pid, signal.SIGCONT)
                time.sleep(0.05)
            return data

        relay.alter_request = stop_the_client
        command = [sys.executable, "-c", program, relay.url + "?socket_timeout=1"]
        with subprocess.Popen(command, cwd=SUPPORT, stdout=subprocess.PIPE) as child:
            assert child.stdout.read().split() == [b"4", b"0"]
        assert relay.alter_request is bytes


def test_a_large_value_gets_the_time_that_the_manual_gives_it(server):
    """24 MB may take 0.5 s and 6 times as much again. It takes at least 1.2 s."""
    with Relay(server) as relay, large_engine(relay.url + "?socket_timeout=0.5", 24) as engine:
        relay.alter_request = lambda data: time.sleep(len(data) / 20e6) or data
        engine.save(prompt(0, 1))
        assert engine.store.flush()
        assert engine.stat("remote_errors") == 0
    assert server.admin.strlen(server.admin.randomkey()) > 24e6


def test_a_server_without_hello_works(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r"), rename_command=["HELLO", ""]) as server:
        server.admin.execute_command("ACL", "SETUSER", "kv", "on", ">secret", "~*", "+@all")
        hand_over(server.url.replace("//", "//kv:secret@"))


def test_a_proxy_that_hangs_up_on_all_but_the_commands_for_strings_works(server):
    def strict(data):
        if set(re.findall(rb"\*\d\r\n\$\d+\r\n([A-Z]+)\r\n", data)) - {b"GETRANGE", b"SET"}:
            raise OSError
        return data

    with Relay(server) as relay:
        relay.alter_request = strict
        hand_over(relay.url)


def test_a_cluster_that_was_down_at_start_up_is_still_known_for_one(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("r"), 2) as nodes, Relay(nodes[0]) as relay:
        hand_over(nodes[0].url, chunks=16)
        relay.alter = lambda data: b"-LOADING\r\n" * 64
        with Engine(remote=relay.url, **PLAIN) as engine:
            relay.alter = bytes
            wait_until(lambda: engine.restore(prompt(0, 16)) == 16)
        with pytest.raises(InvalidArgument, match="URL's database"):
            Engine(remote=nodes[0].url + "/1", **PLAIN)


@pytest.mark.parametrize("database", ["", "/1"])
def test_a_sentinel_is_refused_by_name(tmp_path_factory, database):
    with (
        Server(tmp_path_factory.mktemp("r"), sentinel=True) as sentinel,
        pytest.raises(InvalidArgument, match="Sentinel, give the address of the primary"),
    ):
        Engine(remote=sentinel.url + database, **PLAIN)


def test_a_server_without_set_is_refused_by_name(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("r"), rename_command=["SET", ""]) as server,
        pytest.raises(InvalidArgument, match=r"unknown command .SET"),
    ):
        Engine(remote=server.url, **PLAIN)


@pytest.mark.parametrize("limit", ["proto-max-bulk-len", "client-query-buffer-limit"])
def test_a_chunk_above_a_limit_of_the_server_is_refused_by_name(server, tmp_path, limit):
    server.admin.config_set(limit, "2mb")
    with pytest.raises(InvalidArgument, match=rf"values of 30\d+ bytes.*{limit}") as raised:
        large_engine(server.url, 3, disk=tmp_path)
    # The refused store has let go of its folder, though the traceback still holds it.
    large_engine(server.url, 1, disk=tmp_path).store.close()
    assert raised.traceback
    assert server.admin.dbsize() == 0


def test_a_server_that_evicts_only_values_with_an_expiry_keeps_taking_chunks(server):
    with Engine(remote=server.url, width=1024, **PLAIN) as engine:
        server.admin.config_set("maxmemory-policy", "volatile-lru")
        server.admin.config_set("maxmemory", server.admin.info()["used_memory"] + 2_000_000)
        for seed in range(20):
            engine.save(prompt(seed, 4))
            assert engine.store.flush()
    assert server.admin.info()["evicted_keys"] > 0


def test_a_value_lives_for_the_ttl_after_its_last_save_or_lookup(server):
    url = server.url + "?ttl=1000&socket_timeout=5"

    def lives():
        return sorted(-(-server.admin.ttl(name) // 100) * 100 for name in server.admin.scan_iter())

    with Engine(remote=url, **PLAIN) as saver, Engine(remote=url, **PLAIN) as reader:
        saver.save(prompt(0, 3))
        assert saver.store.flush()
        assert lives() == [1000] * 3
        for name in server.admin.scan_iter():
            server.admin.expire(name, 100)
        assert reader.found(prompt(0, 1)) == 1
        assert lives() == [100, 100, 1000]
        saver.save(prompt(0, 2))
        assert saver.store.flush()
        assert lives() == [100, 1000, 1000]
        server.admin.config_set("min-replicas-to-write", 1)
        assert reader.restore(prompt(0, 3)) == 3


def test_the_manuals_acl_is_enough_for_a_database_and_a_ttl(server, caplog):
    (rules,) = re.findall("^user (kv .*)", MANUAL.read_text(), re.MULTILINE)
    server.admin.execute_command("ACL", "SETUSER", *rules.split())
    url = server.url.replace("//", "//kv:secret@") + "/3?ttl=60"
    hand_over(url)
    assert server.admin.info()["db3"]["keys"] == 4
    assert (server.admin.acl_log(), caplog.text) == ([], "")

    server.admin.execute_command("ACL", "SETUSER", "kv", "-set", "-expire")
    with Engine(remote=url, **PLAIN) as engine:
        assert "a trial write failed" in caplog.text
        assert engine.restore(prompt(0, 4)) == 4
    for command in ("getrange", "select"):
        server.admin.execute_command("ACL", "SETUSER", "kv", f"-{command}")
        with pytest.raises(AccessDenied, match=command):
            Engine(remote=url, **PLAIN)
