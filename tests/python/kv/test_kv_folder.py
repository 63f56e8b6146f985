"""A disk folder that changes under its store, and what the tiers promise to keep."""

import os
import shutil
import time

import pytest
import torch
from test_kv_disk import contents
from tiered import CHUNK, PAGE, Engine, prompt

from tokenferry import Error, IntegrityError

pytestmark = pytest.mark.usefixtures("kv_backend")

INDEX, DATA = "tokenferry-index", "tokenferry-data-0"
CHANGES = {
    "removed": shutil.rmtree,
    "moved": lambda folder: folder.rename(folder.with_name("old")),
    "emptied": lambda folder: [path.unlink() for path in folder.iterdir()],
    "index removed": lambda folder: (folder / INDEX).unlink(),
    "data removed": lambda folder: (folder / DATA).unlink(),
    "index cut": lambda folder: os.truncate(folder / INDEX, 0),
    "index zeroed": lambda folder: overwrite(
        folder / INDEX, bytes((folder / INDEX).stat().st_size)
    ),
    "data cut": lambda folder: os.truncate(folder / DATA, 0),
}


def overwrite(path, content):
    time.sleep(0.02)  # A file's times move in ticks of up to 10 ms.
    path.write_bytes(content)


def on_disk(folder, **options):
    return Engine(disk=folder, **{"seal": False, "pack": False} | options)


@pytest.mark.parametrize("flushes_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_flush_reports_lost_chunks_and_the_next_save_writes_them(tmp_path, change, flushes_first):
    folder = tmp_path / "kv"
    with on_disk(folder) as engine:
        engine.save(prompt(0, 3))
        assert engine.store.flush()
        CHANGES[change](folder)
        if flushes_first:
            assert not engine.store.flush()
            assert engine.stat("disk_chunks") == 0
        engine.save(prompt(0, 3))
        assert engine.store.flush() == flushes_first
        assert engine.stat("disk_errors") > 0
        engine.save(prompt(1, 3))
        assert engine.store.flush()
    with on_disk(folder) as engine:
        assert [engine.restore(prompt(seed, 3)) for seed in (0, 1)] == [3, 3]


@pytest.mark.parametrize("still_open", [False, True])
@pytest.mark.parametrize("change", ["removed", "moved", "index removed", "link"])
def test_a_store_leaves_the_files_of_its_successor_alone(tmp_path, caplog, change, still_open):
    folder = tmp_path / "kv"
    if change == "link":
        for name in ("first", "second"):
            (tmp_path / name).mkdir()
        folder.symlink_to("first")
    with on_disk(folder) as old:
        old.save(prompt(0, 3))
        assert old.store.flush()
        if change == "link":
            folder.unlink()
            folder.symlink_to("second")
        else:
            CHANGES[change](folder)
        new = on_disk(folder)
        new.save(prompt(1, 3))
        new.store.flush() if still_open else new.store.close()
        before = contents(folder)
        for seed in (2, 3):
            old.save(prompt(seed, 3))
            assert not old.store.flush()
        with pytest.raises(Error, match="reset: the disk tier could not be emptied"):
            old.store.reset()
        assert old.found(prompt(0, 3)) == 0
    assert contents(folder) == before
    assert "was removed, emptied or replaced" in caplog.text
    new.store.close()
    with on_disk(folder) as engine:
        assert engine.restore(prompt(1, 3)) == 3


@pytest.mark.parametrize("chunks", [2, 3, 5])
@pytest.mark.parametrize("first", ["flush", "save", "reset", "close"])
def test_a_store_leaves_files_alone_that_were_copied_over_its_own(tmp_path, first, chunks):
    folder = tmp_path / "kv"
    with on_disk(tmp_path / "other") as other:
        other.save(prompt(1, chunks))
    with on_disk(folder) as engine:
        engine.save(prompt(0, 3))
        assert engine.store.flush()
        for name in (DATA, INDEX):
            overwrite(folder / name, (tmp_path / "other" / name).read_bytes())
        if first == "save":
            engine.save(prompt(2, 3))
        if first in ("save", "flush"):
            assert not engine.store.flush()
        if first != "close":
            with pytest.raises(Error, match="reset: the disk tier could not be emptied"):
                engine.store.reset()
    assert contents(folder) == contents(tmp_path / "other")


def test_new_times_and_modes_lose_nothing(tmp_path):
    with on_disk(tmp_path) as engine:
        for seed, change in enumerate([os.utime, lambda path: path.chmod(0o640)]):
            engine.save(prompt(seed, 3))
            assert engine.store.flush()
            time.sleep(0.02)
            for path in tmp_path.iterdir():
                change(path)
            assert engine.store.flush()
        assert (engine.stat("disk_chunks"), engine.stat("disk_errors")) == (6, 0)


def test_a_hit_from_before_a_change_is_right_or_fails(tmp_path):
    folder = tmp_path / "kv"
    with on_disk(folder) as engine:
        engine.save(prompt(0, 3))
    with on_disk(folder) as engine, engine.store.lookup(prompt(0, 3)) as hit:
        shutil.rmtree(folder)
        engine.save(prompt(1, 3))
        assert not engine.store.flush()
        with pytest.raises(IntegrityError):
            engine.store.load(hit, range(6)).wait()
        assert engine.store.flush()
    with on_disk(folder) as engine:
        assert [engine.restore(prompt(seed, 3)) for seed in (0, 1)] == [0, 3]


def test_neither_reset_nor_close_brings_a_removed_folder_back(tmp_path):
    with on_disk(tmp_path / "kv") as engine:
        engine.save(prompt(0, 3))
        engine.store.flush()
        shutil.rmtree(tmp_path / "kv")
        engine.store.reset()
    assert not (tmp_path / "kv").exists()


def test_a_save_larger_than_the_pool_is_found_whole_after_its_wait(device, tmp_path):
    with on_disk(tmp_path, device=device, pool=8) as engine:
        for seed in range(12):
            engine.save(prompt(seed, 9 + seed))
            assert engine.found(prompt(seed, 9 + seed)) == 9 + seed


def load_from(engine, tokens, start):
    engine.bits.fill_(-1)
    with engine.store.lookup(tokens) as hit:
        engine.store.load(hit, range(len(tokens) // PAGE), start=start).wait()
    first, end = start // PAGE, len(tokens) // PAGE
    assert torch.equal(engine.bits[:, first:end], engine.expected(tokens)[:, first:])
    assert (engine.bits[:, :first] == -1).all()


@pytest.mark.parametrize(
    ("start", "read", "evicted"),
    [(CHUNK, 8, 8), (4 * CHUNK + PAGE, 8, 8), (5 * CHUNK, 3 * 3, 0)],
)
def test_a_load_from_partway_keeps_what_it_reads_or_evicts_nothing(
    device, tmp_path, start, read, evicted
):
    with on_disk(tmp_path) as engine:
        engine.save(prompt(0, 8))
    with on_disk(tmp_path, device=device, pool=10) as engine:
        for seed in range(1, 12):  # The pool has a chunk of slack.
            engine.save(prompt(seed, 1))
        engine.store.flush()
        for _ in range(3):
            load_from(engine, prompt(0, 8), start)
        stats = engine.store.stats()
        assert (stats["chunks"], stats["disk_loaded_chunks"]) == (11, read)
        assert stats["evicted_chunks"] == evicted
        assert engine.restore(prompt(0, 8)) == 8


def test_damage_before_the_start_fails_no_load_and_stays_out_of_the_pool(tmp_path, key_file):
    with on_disk(tmp_path, seal=True, key_file=key_file) as engine:
        engine.save(prompt(0, 8))
    data = bytearray((tmp_path / DATA).read_bytes())
    data[len(data) // 8 + 1000] ^= 1  # In the second chunk.
    (tmp_path / DATA).write_bytes(data)
    with on_disk(tmp_path, seal=True, key_file=key_file) as engine:
        load_from(engine, prompt(0, 8), 3 * CHUNK)
        assert (engine.stat("chunks"), engine.stat("disk_errors")) == (1, 1)
        assert engine.restore(prompt(0, 8)) == 1
