"""The disk tier: restarts, its capacity, and what damage to it costs."""

import gc
import os
import random
import resource
import shutil
import subprocess
import sys

import pytest
import torch
from paths import DATA, SUPPORT
from ranks import CONTEXT
from tiered import CHUNK, PAGE, Engine, prompt

from tokenferry import AccessDenied, Error, IntegrityError, InvalidArgument, _native

pytestmark = pytest.mark.usefixtures("kv_backend")


@pytest.fixture
def disk(tmp_path, key_file):
    return {"disk": tmp_path / "kv", "key_file": key_file}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def fill(disk, count=4, chunks=6, **options):
    with Engine(**disk, **options) as engine:
        for seed in range(count):
            engine.save(prompt(seed, chunks))


@pytest.mark.parametrize("seal", [True, False])
@pytest.mark.parametrize("pack", [True, False])
def test_a_restart_finds_everything_and_then_serves_it_from_the_pool(device, disk, seal, pack):
    fill(disk, seal=seal, pack=pack)
    with Engine(device, **disk, seal=seal, pack=pack) as engine:
        assert (engine.stat("disk_chunks"), engine.stat("chunks")) == (24, 0)
        for _ in range(2):
            assert [engine.restore(prompt(seed, 9)) for seed in range(5)] == [6, 6, 6, 6, 0]
            assert (engine.stat("disk_loaded_chunks"), engine.stat("chunks")) == (24, 24)
        assert engine.found(prompt(0, 6), tenant="other") == 0
        engine.save(prompt(0, 9))
        assert engine.store.flush()
        assert (engine.stat("disk_written_chunks"), engine.stat("disk_errors")) == (3, 0)


def test_a_context_larger_than_the_pool_passes_through_it(device, disk):
    with Engine(device, **disk, pool=3) as engine:
        engine.save(prompt(0, 60))
        assert engine.store.flush()
        assert engine.restore(prompt(0, 60)) == 60
        assert engine.stat("chunks") < 6


def test_only_an_unsealed_folder_shows_the_kv(disk, tmp_path):
    for seal in (True, False):
        folder = tmp_path / str(seal)
        with Engine(**disk | {"disk": folder}, pack=False, seal=seal) as engine:
            engine.save(prompt(0, 2))
            row = engine.bits[0, 0, 0].numpy().tobytes()
        assert (row in contents(folder)["tokenferry-data-0"]) is not seal
        assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}


@pytest.mark.parametrize("capacities", [(200_000, 200_000), (400_000, 100_000)])
def test_the_folder_keeps_to_its_capacity_also_when_that_shrinks(disk, capacities):
    for round_, capacity in enumerate(capacities):
        with Engine(**disk, disk_capacity=capacity, pool=6) as engine:
            for seed in range(20 * round_):
                engine.restore(prompt(seed, 5))
            for seed in range(20 * round_, 20 * round_ + 20):
                engine.save(prompt(seed, 5))
                assert engine.store.flush()
                assert sum(map(len, contents(disk["disk"]).values())) <= capacity
            assert engine.stat("disk_evicted_chunks") > 0
            assert engine.stat("disk_bytes") > 0.8 * capacity
            assert engine.stat("disk_errors") == 0


def test_models_and_shards_share_a_folder_without_meeting(disk):
    fill(disk)
    with Engine(**disk, width=64) as engine:
        assert engine.found(prompt(0, 6)) == 0
        engine.save(prompt(0, 2))
    with Engine(**disk, shard=(0, 2)) as first, Engine(**disk, shard=(1, 2)) as second:
        first.save(prompt(0, 6))
        assert second.found(prompt(0, 6)) == 0
    with Engine(**disk) as engine:
        assert engine.restore(prompt(0, 6)) == 6


def test_reset_empties_the_folder_for_good(disk):
    fill(disk)
    with Engine(**disk) as engine:
        hit = engine.store.lookup(prompt(0, 6))
        engine.store.reset()
        with pytest.raises(InvalidArgument, match="before reset"):
            engine.store.load(hit, range(12))
        engine.save(prompt(9, 1))
    with Engine(**disk) as engine:
        assert (engine.found(prompt(0, 6)), engine.restore(prompt(9, 1))) == (0, 1)


def test_a_store_that_is_dropped_finishes_its_writes_and_frees_the_folder(disk):
    Engine(**disk).start_save(prompt(0, 30))
    gc.collect()
    with Engine(**disk) as engine:
        assert engine.restore(prompt(0, 30)) == 30


def test_a_wrong_key_or_a_second_store_is_refused_and_changes_nothing(disk, tmp_path):
    fill(disk)
    before = contents(disk["disk"])
    _native.generate_key_file(os.fsencode(tmp_path / "other"))
    small = disk | {"disk_capacity": 20_000}
    with pytest.raises(AccessDenied, match="another key_file"):
        Engine(**small | {"key_file": tmp_path / "other"})
    with pytest.raises(InvalidArgument, match="with seal"):
        Engine(**small, seal=False)
    assert contents(disk["disk"]) == before
    with Engine(**disk) as engine:
        with pytest.raises(Error, match="in use by another store"):
            Engine(**small)
        assert contents(disk["disk"]) == before
        assert engine.restore(prompt(3, 6)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_file": None}, "needs a key_file"),
        ({"disk": None, "disk_capacity": "1GB"}, "disk_capacity needs disk"),
        ({"disk_capacity": 100}, "must hold one chunk"),
        ({"disk_capacity": "much"}, "must be a size"),
        ({"disk": ""}, "empty path"),
        ({"disk": 7}, "must be a path"),
        ({"disk": __file__}, "must be a folder that can be written"),
    ],
)
def test_bad_options_are_refused(disk, options, message):
    with pytest.raises(InvalidArgument, match=message):
        Engine(**disk | options)


def damage(path, rng):
    data = bytearray(path.read_bytes())
    at = rng.randrange(len(data))
    kind = rng.choice(["flip", "zeros", "noise", "cut", "remove"])
    if kind == "remove":
        return path.unlink()
    size = min(1 if kind == "flip" else 600, len(data) - at)
    new = {"flip": bytes([data[at] ^ 4]), "zeros": bytes(size), "noise": rng.randbytes(size)}
    return path.write_bytes(data[:at] + (new[kind] + data[at + size :] if kind in new else b""))


@pytest.mark.parametrize("seal", [True, False])
@pytest.mark.parametrize("name", ["tokenferry-index", "tokenferry-data-0"])
@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_damage_costs_only_misses_and_the_next_save_mends_it(disk, tmp_path, caplog, seal, name):
    fill(disk, seal=seal)
    errors = 0
    for seed in range(20):
        copy = disk | {"disk": shutil.copytree(disk["disk"], tmp_path / str(seed))}
        damage(copy["disk"] / name, random.Random(seed))
        with Engine(**copy, seal=seal) as engine:
            for tokens in (prompt(n, 6) for n in range(4)):
                try:
                    engine.restore(tokens)
                except IntegrityError as error:
                    lost = sorted(error.pages)
                    assert engine.restore(tokens) == lost[0] * PAGE // CHUNK
                engine.save(tokens)
            errors += engine.stat("disk_errors")
        with Engine(**copy, seal=seal) as engine:
            assert [engine.restore(prompt(n, 6)) for n in range(4)] == [6] * 4, seed
    assert errors >= 5
    assert "disk tier: " in caplog.text


def test_a_full_disk_is_counted_and_old_chunks_make_room(disk, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Engine(**disk, pool=6) as engine:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
            engine.save(prompt(0, 4))
            whole = engine.store.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not whole
        assert engine.stat("disk_unwritten_chunks") == 4
        assert engine.restore(prompt(0, 4)) == 4
    assert "File too large" in caplog.text

    with Engine(**disk, pool=6) as engine:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (102_400, limits[1]))
            for seed in range(10):
                engine.save(prompt(seed, 4))
            whole = engine.store.flush()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert whole
        assert engine.stat("disk_errors") > 0
    with Engine(**disk) as engine:
        assert engine.restore(prompt(9, 4)) == 4
        assert engine.stat("disk_errors") == 0


@pytest.mark.parametrize("seal", [True, False])
def test_the_stored_sample_of_format_1_opens_whole(device, tmp_path, seal):
    folder = shutil.copytree(DATA / "disk-v1" / ("sealed" if seal else "plain"), tmp_path / "kv")
    keys = {"key_file": DATA / "keys-v1.txt"} if seal else {}
    with Engine(device, disk=folder, layers=2, width=64, seal=seal, **keys) as engine:
        assert engine.restore(list(range(3 * CHUNK))) == 3
        assert engine.restore([7] * CHUNK, tenant="blue", extra=b"adapter") == 1
        assert (engine.stat("disk_chunks"), engine.stat("disk_errors")) == (4, 0)


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
@pytest.mark.parametrize("points", [20, pytest.param(200, marks=pytest.mark.slow)])
def test_what_was_flushed_survives_a_kill_at_any_later_point(disk, points, backend):
    program = SUPPORT / "kv_killed.py"
    command = [sys.executable, program, disk["disk"], disk["key_file"], str(points), backend]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= points


def save_and_leave_a_child(disk, pipe):
    torch.set_num_threads(1)
    if pipe is None:
        save_and_leave_a_child.engine = Engine(**disk, pages=512)
        return save_and_leave_a_child.engine.start_save(prompt(0, 250))
    with Engine(**disk):
        if os.fork() == 0:
            pipe.send("forked")
            pipe.poll(60)
            os._exit(0)
        return pipe.poll(60)


def test_a_worker_flushes_as_it_ends_and_its_child_does_not_keep_the_folder(disk):
    ours, theirs = CONTEXT.Pipe()
    for pipe in (None, theirs):
        worker = CONTEXT.Process(target=save_and_leave_a_child, args=(disk, pipe))
        worker.start()
        if pipe is not None:
            ours.recv()
            worker.kill()
        worker.join()
    with Engine(**disk, pages=512) as engine:
        assert engine.restore(prompt(0, 250)) == 250
    ours.send("done")
