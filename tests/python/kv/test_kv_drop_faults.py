"""Amid damage and failures, a drop erases all that may be the tenant's, or says that it has not."""

import os
import shutil
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from drops import chunks_in, drop, files, values
from either_cache import cache_options
from paths import DATA
from redis_server import Server, cluster, wait_until
from tiered import CHUNK, Engine, prompt

from tokenferry import Error

PLAIN = {"seal": False, "pack": False}
ACME = ("--tenant", "acme", "--no-key-file")
SECRET, KEPT = prompt(0, 3), prompt(1, 2)
INDEX, FIRST_FILE = "tokenferry-index", "tokenferry-data-0"
STORED_BYTES = 8192  # Of a chunk on disk.


def fill(engine):
    engine.save(SECRET, tenant="acme")
    assert engine.store.flush()
    engine.save(KEPT)
    assert engine.store.flush()


def stopped(folder):
    with Engine(disk=folder, **PLAIN) as engine:
        fill(engine)
    assert left_in(folder) == (3, 2)
    return folder


def left_in(folder):
    return chunks_in(files(folder), SECRET), chunks_in(files(folder), KEPT)


def flip(path, at, count=1):
    data = bytearray(path.read_bytes())
    data[at : at + count] = bytes(byte ^ 1 for byte in data[at : at + count])
    path.write_bytes(data)


@contextmanager
def failing(path, flags):
    """This process's descriptors of the file allow only what `flags` do, so other calls fail."""
    with ExitStack() as stack:
        for link in list(Path("/proc/self/fd").iterdir()):
            if link.exists() and link.samefile(path):
                kept, limited = os.dup(int(link.name)), os.open(path, flags)
                stack.callback(os.close, kept)
                stack.callback(os.dup2, kept, int(link.name), inheritable=False)
                os.dup2(limited, int(link.name), inheritable=False)
                os.close(limited)
        yield


@pytest.mark.parametrize("served", [False, True], ids=["own", "server"])
def test_a_running_store_erases_data_files_that_have_lost_their_index(served, key_file, tmp_path):
    with (
        cache_options(served, key_file, 1 << 20, disk=tmp_path) as options,
        Engine(seal=False, **options) as engine,
    ):
        fill(engine)
        (tmp_path / INDEX).unlink()
        engine.store.drop("acme")
        assert not any(files(tmp_path))


def test_a_drop_does_not_bring_a_removed_folder_back(tmp_path):
    with Engine(disk=tmp_path / "kv", **PLAIN) as engine:
        fill(engine)
        shutil.rmtree(tmp_path / "kv")
        assert engine.store.drop("acme")["pool_chunks"] == 3
    assert not (tmp_path / "kv").exists()


@pytest.mark.parametrize(
    ("harm", "kept"),
    [
        pytest.param(Path.unlink, 0, id="removed"),
        pytest.param(lambda path: path.write_bytes(b""), 0, id="emptied"),
        pytest.param(lambda path: flip(path, 3), 2, id="header"),
        pytest.param(lambda path: flip(path, 64), 2, id="first slot"),
    ],
)
def test_the_command_erases_a_shard_whose_index_is_damaged(tmp_path, harm, kept):
    sound, harmed = stopped(tmp_path / "0"), stopped(tmp_path / "1")
    harm(harmed / INDEX)
    assert drop("--disk", tmp_path, *ACME)[1] == ""
    assert (left_in(sound), left_in(harmed)) == ((0, 2), (0, kept))
    with Engine(disk=harmed, **PLAIN) as engine:
        assert engine.restore(KEPT) == kept


@pytest.mark.parametrize("chunk", [0, 1])
@pytest.mark.parametrize(("at", "count"), [(8, 1), (10, 1), (24, 1), (24, 8), (0, 64)])
def test_a_damaged_head_hides_no_chunk(tmp_path, chunk, at, count):
    flip(stopped(tmp_path) / FIRST_FILE, chunk * STORED_BYTES + at, count)
    counts, error = drop("--disk", tmp_path, *ACME)
    assert (counts["disk_chunks"], error, left_in(tmp_path)) == (3, "", (0, 2))


def test_a_servers_only_chunk_of_a_prompt_is_erased_though_its_name_is_damaged(key_file, tmp_path):
    with (
        cache_options(True, key_file, 1 << 20, disk=tmp_path) as options,
        Engine(seal=False, **options) as engine,
    ):
        engine.save(SECRET[:CHUNK], tenant="acme")
        assert engine.store.flush()
    flip(tmp_path / FIRST_FILE, 24)
    counts, error = drop("--disk", tmp_path, "--tenant", "acme", "--key-file", key_file)
    assert (counts["disk_chunks"], error, any(files(tmp_path))) == (1, "", False)


def test_in_format_2_any_chunk_of_a_sequence_shows_its_tenant(tmp_path):
    folder = shutil.copytree(DATA / "disk-tenants-v2/plain", tmp_path / "kv")
    flip(folder / FIRST_FILE, 24)
    who = ("--tenant", "default", "--key-file", DATA / "keys-v1.txt")
    assert drop("--disk", folder, *who)[0]["disk_chunks"] == 2
    assert not any(files(folder)[:8192])


def test_chunks_that_cannot_be_read_are_erased(tmp_path):
    with Engine(disk=stopped(tmp_path), **PLAIN) as engine:
        engine.save(prompt(2, 1))
        assert engine.store.flush()
        with failing(tmp_path / FIRST_FILE, os.O_WRONLY):
            assert engine.store.drop("acme")["disk_chunks"] == 5
        assert left_in(tmp_path) == (0, 0)
        assert engine.stat("disk_chunks") == chunks_in(files(tmp_path), prompt(2, 1)) == 1


def test_an_index_that_cannot_be_written_keeps_no_kv(tmp_path):
    with Engine(disk=tmp_path, **PLAIN) as engine:
        fill(engine)
        with failing(tmp_path / INDEX, os.O_RDONLY), pytest.raises(Error, match=INDEX):
            engine.store.drop("acme")
        assert left_in(tmp_path) == (0, 2)


def test_a_file_that_cannot_be_written_fails_the_drop_and_spares_no_other(tmp_path):
    later = shutil.copy(stopped(tmp_path) / FIRST_FILE, tmp_path / "tokenferry-data-1")
    with Engine(disk=tmp_path, disk_capacity="20GiB", **PLAIN) as engine:
        assert engine.restore(KEPT) == 2
        with failing(tmp_path / FIRST_FILE, os.O_RDONLY), pytest.raises(Error, match=FIRST_FILE):
            engine.store.drop("acme")
        assert not any(later.read_bytes())
        engine.store.drop("acme")
        assert left_in(tmp_path) == (0, 2)


def test_a_subfolder_that_cannot_be_read_fails_the_drop_and_spares_no_other(tmp_path):
    stopped(tmp_path / "0")
    (tmp_path / "0/up").symlink_to(tmp_path)
    (tmp_path / "1").symlink_to(tmp_path / "unmounted")
    counts, error = drop("--disk", tmp_path, *ACME)
    assert (counts["disk_chunks"], left_in(tmp_path / "0")) == (3, (0, 2))
    assert f"cannot read {tmp_path / '1'}" in error


def test_a_remote_value_whose_name_is_damaged_is_reported(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as redis:
        with Engine(remote=redis.url, **PLAIN) as engine:
            engine.save(SECRET, tenant="acme")
        redis.admin.setrange(redis.admin.randomkey(), 24, bytes(range(8)))
        counts, error = drop("--remote", redis.url, *ACME)
        assert (counts["remote_chunks"], "1 chunks name no tenant" in error) == (2, True)
        assert drop("--remote", redis.url, *ACME, "--unattributed")[1] == ""
        assert values(redis) == b""


def command(node, *words):
    return node.admin.execute_command("CLUSTER", *words)


def views(nodes):
    """Each node's idea of every node's role, epoch and slots. They differ for a while."""
    return {
        frozenset(
            (words[0], b"slave" in words[2], words[6], *words[8:])
            for words in map(bytes.split, command(node, "NODES").splitlines())
        )
        for node in nodes
    }


def fail_over(primary, replica, _other):
    command(replica, "FAILOVER", "TAKEOVER")


def move_a_slot(primary, _replica, other):
    """An empty one, so that no request is redirected."""
    slot = next(n for n in range(8192) if command(primary, "COUNTKEYSINSLOT", n) == 0)
    command(other, "SETSLOT", slot, "IMPORTING", command(primary, "MYID"))
    command(other, "SETSLOT", slot, "NODE", command(other, "MYID"))


@pytest.mark.parametrize("change", [fail_over, move_a_slot])
def test_a_cluster_that_changes_during_the_scan_fails_the_drop(
    tmp_path_factory, monkeypatch, change
):
    folder = tmp_path_factory.mktemp("r")
    with (
        cluster(folder, 2) as (primary, other),
        Server(folder, cluster_enabled="yes") as replica,
        Engine(remote=f"{primary.url}?socket_timeout=60", **PLAIN) as engine,
    ):
        nodes = (primary, replica, other)
        for node in nodes:
            node.admin.config_set("repl-diskless-sync-delay", 0)
        name = command(primary, "MYID")
        for node in (primary, other):
            command(replica, "MEET", "127.0.0.1", node.port, node.bus_port)
        wait_until(lambda: name in command(replica, "NODES"))
        command(replica, "REPLICATE", name)
        engine.save(prompt(0, 40), tenant="acme")
        assert engine.store.flush()
        wait_until(lambda: replica.admin.dbsize() == primary.admin.dbsize())
        wait_until(lambda: len(views(nodes)) == 1)

        from tokenferry._remote import Remote  # Its client is optional.

        listing, changes = Remote._list, [change]

        def list_after_change(remote, position):
            if position and changes:
                changes.pop()(*nodes)
                wait_until(lambda: len(views(nodes)) == 1)
            return listing(remote, position)

        monkeypatch.setattr(Remote, "_list", list_after_change)
        with pytest.raises(Error, match=r"may stay: remote: .*changed during the scan"):
            engine.store.drop("acme")
        engine.store.drop("acme")
        wait_until(lambda: not any(node.admin.dbsize() for node in nodes))
