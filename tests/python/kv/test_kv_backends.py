"""What is special to the KV store's torch back end, and what the back ends share on disk."""

import gc
import itertools
import subprocess
import sys
import threading
import time

import lazy_device
import pytest
import torch
from paths import SUPPORT
from pools import map_new_pool, pools
from ranks import run_ranks
from tiered import Engine, prompt

from tokenferry import Error, IntegrityError, InvalidArgument, KVStore
from tokenferry.kv._torch.link import Link

FORMS = [{"pack": pack, "seal": seal} for pack in (False, True) for seal in (False, True)]
PLAIN, SEALED = FORMS[0], FORMS[-1]


def copiers():
    return sum(thread.name == "tokenferry-copier" for thread in threading.enumerate())


def test_auto_is_native_where_that_can_run(device):
    for asked, chosen in (("auto", "native"), ("native", "native"), ("torch", "torch")):
        with Engine(device, backend=asked) as engine:
            assert engine.store.backend == chosen


@pytest.mark.parametrize(
    ("pages", "backend", "words"),
    [
        ([torch.zeros(4, 16)], "cuda", "backend must be 'auto', 'native' or 'torch', got 'cuda'"),
        ([torch.zeros(4, 16, device="meta")], "native", "backend='native' cannot run on 'meta'"),
        ([torch.zeros(4, 16, device="meta")], "auto", "a device that has streams"),
        ([torch.zeros(4, 16), torch.zeros(4, 16, device="meta")], "torch", "must be on cpu"),
        ([torch.zeros(4, 16).to_sparse()], "torch", "must be a plain, dense tensor"),
        ([torch.zeros(0, 16)], "torch", "must not be empty"),
    ],
)
def test_a_refused_store_leaves_no_thread(pages, backend, words):
    gc.collect()
    before = copiers()
    with pytest.raises(InvalidArgument, match=f"KVStore: .*{words}"):
        KVStore(pages, model="m", capacity="1MiB", backend=backend)
    assert copiers() == before


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_disk_tier_written_by_one_back_end_opens_whole_in_the_others(
    device, tmp_path, key_file, form
):
    kinds = list(itertools.product({"cpu", device}, ("native", "torch")))
    options = {"disk": tmp_path, "key_file": key_file, "pool": 4} | form
    for seed, (place, backend) in enumerate(kinds):
        with Engine(place, backend=backend, **options) as engine:
            engine.save(prompt(seed, 9))
    for place, backend in kinds:
        with Engine(place, backend=backend, **options) as engine:
            assert all(engine.restore(prompt(seed, 9)) == 9 for seed in range(len(kinds)))
            assert (engine.stat("disk_chunks"), engine.stat("disk_errors")) == (9 * len(kinds), 0)


@pytest.mark.parametrize("pack", [False, True])
def test_unsealed_records_are_the_same_bytes(device, pack):
    # The first tensor's part of a record ends in padding, and the second has two segments.
    shapes = ((8, 3), (8, 10_000))
    pages = [[torch.randn(shape, device=device).bfloat16() for shape in shapes] for _ in range(2)]
    options = {"model": "m", "capacity": "1MiB", "page_tokens": 1, "chunk_tokens": 2, "seal": False}
    found = []
    for backend in ("native", "torch"):
        before = pools()
        with KVStore(pages, backend=backend, pack=pack, **options) as store:
            pool = map_new_pool(before)
            pool[:] = b"\xff" * len(pool)
            store.save(range(8), [5, 0, 3, 7, 1, 2, 6, 4]).wait()
            found.append(pool[: store.stats()["stored_bytes"]])
    assert found[0] == found[1]
    assert len(found[0]) > 200_000


def strided(name, device):
    values = torch.randn(12, 2, 4, 6, 8, device=device)
    return {
        "keys of keys and values": values[:, 0],
        "heads before tokens": values[:, 1].transpose(1, 2),
        "gaps in each run": values[:, :, :, 1:5, 2:7],
        "pages innermost": values.view(8, 48, 12).permute(2, 1, 0),
        "odd bytes": values.view(torch.uint8)[..., 1:30:3],
        "complex": torch.view_as_complex(values.view(12, -1, 2)),
    }[name], values


@pytest.mark.parametrize("form", [PLAIN, SEALED], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "keys of keys and values",
        "heads before tokens",
        "gaps in each run",
        "pages innermost",
        "odd bytes",
        "complex",
    ],
)
def test_a_view_is_restored_and_the_rest_of_its_memory_is_untouched(device, kv_backend, name, form):
    with torch.inference_mode():
        pages, memory = strided(name, device)
    options = {"model": "m", "capacity": "1MiB", "page_tokens": 1, "chunk_tokens": 2} | form
    with KVStore([pages], **options) as store:
        store.save(range(6), [3, 1, 4, 0, 5, 2]).wait()
        before = memory.clone()
        with torch.inference_mode():
            pages[[9, 11, 6, 8]] = pages[[1, 4, 0, 5]]
            expected = memory.clone()
            memory.copy_(before)
        store.load(store.lookup(range(6)), [-1, 9, 11, 6, 8], start=1, stop=5).wait()
    assert torch.equal(memory.view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("form", [PLAIN, SEALED], ids=str)
@pytest.mark.parametrize("pins", [False, True])
def test_no_slot_is_reused_too_early(lazy, monkeypatch, form, eager, pins):
    monkeypatch.setattr(lazy_device, "eager_copies", eager)
    monkeypatch.setattr(Link, "pin", lambda link, memory: pins)
    with Engine(backend="torch", layers=21, **form) as engine:
        engine.save(prompt(0, 3))
        assert engine.restore(prompt(0, 3), first=20) == 3


def test_a_layer_of_several_pieces_is_restored(lazy):
    pages = torch.arange(2200 * 4, dtype=torch.int32).view(2200, 4).repeat(2, 1)
    options = {"model": "m", "capacity": "1MiB", "page_tokens": 1, "chunk_tokens": 1}
    ids = 2200 + torch.randperm(2200)
    for form in (PLAIN, SEALED):
        with KVStore([pages], backend="torch", **options, **form) as store:
            store.save(range(2200), range(2200)).wait()
            pages[2200:] = -1
            store.load(store.lookup(range(2200)), ids).wait()
        assert torch.equal(pages[ids], pages[:2200])


@pytest.mark.parametrize("form", [PLAIN, SEALED], ids=str)
def test_transfers_run_behind_the_current_stream_and_the_stream_behind_each_layer(lazy, form):
    tokens, model, gate = prompt(0, 2), lazy_device.Stream(), threading.Event()
    with Engine(backend="torch", **form) as engine:
        wanted, seen = engine.expected(tokens), torch.zeros_like(engine.bits[:, :4])
        with lazy_device.stream(model):
            engine.bits[:, :4].copy_(wanted)
            save = engine.store.save(tokens, range(4))
        save.wait()
        with lazy_device.stream(model):
            model.queue(gate.wait)
            engine.bits.zero_()
            load = engine.store.load(engine.store.lookup(tokens), range(4, 8))
            for layer in range(3):
                load.wait_layer(layer)  # The host goes on, though the device is stuck.
                seen[layer].copy_(engine.bits[layer, 4:8])
        assert not load.done()
        gate.set()
        (end := lazy_device.Event()).record(model)
        end.synchronize()
        assert torch.equal(seen, wanted)


@pytest.mark.parametrize("form", [PLAIN, SEALED], ids=str)
def test_cancel_returns_only_once_the_device_has_left_the_pages(lazy, form):
    tokens, model, gate = prompt(0, 2), lazy_device.Stream(), threading.Event()
    with Engine(backend="torch", layers=40, **form) as engine:
        engine.save(tokens)
        model.queue(gate.wait)
        with lazy_device.stream(model):
            load = engine.store.load(engine.store.lookup(tokens), range(4, 8))
            load.wait_layer(0)
        threading.Timer(0.05, gate.set).start()
        load.cancel()
        assert gate.is_set()
        assert engine.bits[0, 4:8].any()
        assert not engine.bits[-1, 4:8].any()
        engine.bits.zero_()
        assert engine.restore(tokens, first=8) == 2  # It runs whatever was still queued.
        assert not engine.bits[:, 4:8].any()


def test_a_plain_load_copies_from_the_pool_and_checks_each_entry(lazy, monkeypatch):
    before = pools()
    with Engine(backend="torch", **PLAIN) as engine:
        pool, queued = map_new_pool(before), []
        engine.save(prompt(0, 20))
        with monkeypatch.context() as patch:
            patch.setattr(lazy_device, "fault", queued.append)
            assert engine.restore(prompt(0, 20)) == 20
        # The ids, and for each layer one copy over the link and one that leaves out the headers.
        assert (queued.count("copy_"), queued.count("index_copy_")) == (1 + 2 * 3, 3)
        pool[64] ^= 1
        with pytest.raises(IntegrityError) as error:
            engine.restore(prompt(0, 20))
        assert error.value.pages == [0, 1]
        assert not engine.bits[0, :2].any()


@pytest.mark.parametrize("operator", ["index_select", "index_copy_"])
def test_a_fault_of_the_device_fails_one_transfer(lazy, monkeypatch, operator):
    def fault(name):
        if name == operator and next(calls) == 1:
            raise torch.OutOfMemoryError("out of\nmemory")

    calls = itertools.count()
    monkeypatch.setattr(lazy_device, "fault", fault)
    engine = Engine(backend="torch")
    transfer = engine.start_save(prompt(0, 2))
    if operator == "index_copy_":
        transfer.wait()
        transfer = engine.store.load(engine.store.lookup(prompt(0, 2)), range(4))
    with pytest.raises(Error, match="cpu: out of memory"):
        transfer.wait()
    assert transfer.done()
    engine.save(prompt(0, 2))
    assert engine.restore(prompt(0, 2)) == 2
    if operator == "index_select":
        with pytest.raises(Error, match="out of memory"):
            engine.store.flush()


def test_a_store_may_be_collected_on_its_own_thread(lazy, monkeypatch):
    gc.collect()
    before, dropped = copiers(), threading.Event()
    owner = [Engine(backend="torch")]
    monkeypatch.setattr(lazy_device, "fault", lambda name: dropped.wait() and owner.clear())
    save = owner[0].start_save(prompt(0, 2))
    dropped.set()
    save.wait()
    deadline = time.monotonic() + 10
    while copiers() > before and time.monotonic() < deadline:
        time.sleep(0.01)
    assert copiers() == before


ENDS_WITHOUT_CLOSING = """
import os, sys
from tiered import Engine, prompt
engine = Engine(backend="torch", disk=sys.argv[1], seal=False)
saves = [engine.start_save(prompt(seed, 4), 8 * seed) for seed in range(8)]
if os.fork():
    sys.exit(os.wait()[1] != 0)
del engine, saves
"""


def test_a_process_may_fork_and_end_in_the_middle_of_transfers(tmp_path):
    result = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", ENDS_WITHOUT_CLOSING, tmp_path],
        cwd=SUPPORT,
        capture_output=True,
        text=True,
        timeout=100,
        check=False,
    )
    assert (result.returncode, result.stderr) == (0, "")
    with Engine(disk=tmp_path, seal=False) as engine:
        assert [engine.restore(prompt(seed, 4)) for seed in range(8)] == [4] * 8


def on_mock_npus(rank):
    import mock_npu

    mock_npu.install("Ascend950PR_9599")
    copy_streams = {}
    for chip, form in itertools.product(
        ("Ascend950PR_9599", "Ascend910B3", "Ascend910_9391"), FORMS
    ):
        mock_npu.set_chip(chip)
        values = torch.randn(2, 12, 2, 4, 6, 8).bfloat16()
        memory = values.to("npu")
        pages = [(layer[:, 0], layer[:, 1].transpose(1, 2)) for layer in memory]
        options = {"model": "m", "capacity": "1MiB", "page_tokens": 1, "chunk_tokens": 2} | form
        with KVStore(pages, **options) as store:
            assert (store.backend, store.stats()["pinned"]) == ("torch", 1)
            store.save(range(4), [3, 1, 2, 0]).wait()
            load = store.load(store.lookup(range(4)), [9, 11, 6, 8])
            load.wait_layer(1)
            load.wait()
            copy_streams[chip] = len({id(copier._copies) for copier in store._driver._copiers})
        values[:, [9, 11, 6, 8]] = values[:, [3, 1, 2, 0]]
        assert torch.equal(memory.cpu(), values)
        assert not mock_npu.registered

    odd = torch.zeros(4, 3, dtype=torch.uint8).to("npu")
    with pytest.raises(
        InvalidArgument, match=r"on 'npu:0', pages\[0\] must lie in runs of an even"
    ):
        KVStore([odd], model="m", capacity="1MiB")
    sys.modules["torch_npu"].get_npu_format = lambda tensor: 29
    with pytest.raises(InvalidArgument, match="stored in another form"):
        KVStore(pages, **options)
    return copy_streams


def test_only_the_950_gives_each_transfer_a_copy_stream():
    assert run_ranks(1, on_mock_npus) == [
        {"Ascend950PR_9599": 2, "Ascend910B3": 1, "Ascend910_9391": 1}
    ]
