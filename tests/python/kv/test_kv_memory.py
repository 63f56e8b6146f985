"""Page tensors that get new memory: a transfer is right, or refused."""

import time
from contextlib import nullcontext

import pytest
import torch

from tokenferry import Error, InvalidArgument, KVStore, Quota

pytestmark = pytest.mark.usefixtures("kv_backend")

TOKENS = range(8)


def make(device, **options):
    pages = [torch.randn(16, 2, 256, device=device) for _ in range(2)]
    store = KVStore(pages, model="m", capacity="1MiB", page_tokens=2, chunk_tokens=4, **options)
    store.save(TOKENS, range(4), tenant="a").wait()
    return store, pages, pages[1][:4].clone()


def load(store):
    with store.lookup(TOKENS, tenant="a") as hit:
        return store.load(hit, range(4, 8))


def free_and_allocate(tensor):
    """Returns a tensor that may have got the old memory."""
    storage, size = tensor.untyped_storage(), tensor.nbytes
    storage.resize_(0)
    neighbour = torch.ones_like(tensor)
    storage.resize_(size + 64)  # With the same size and address, nothing would have moved.
    return neighbour


def assign_data(tensor):
    tensor.data = tensor.transpose(0, 2).contiguous().transpose(0, 2)


MOVES = {
    "resize": lambda tensor: tensor.resize_(4096, 2, 256),
    "share_memory": lambda tensor: tensor.share_memory_(),
    "free_and_allocate": free_and_allocate,
    "set": lambda tensor: tensor.set_(tensor.clone()),
    "data": assign_data,
    "same_address": lambda tensor: tensor.as_strided_(tensor.shape, (256, 16 * 256, 1)),
}


@pytest.mark.parametrize("move", MOVES)
def test_the_store_follows_a_tensor_that_moves_between_transfers(device, move):
    store, pages, saved = make(device)
    with store:
        left = MOVES[move](pages[1])
        pages[1].zero_()
        load(store).wait()
        assert torch.equal(pages[1][4:8], saved)
        assert move != "free_and_allocate" or (left == 1).all()

        MOVES[move](pages[0])
        pages[0].fill_(7)
        store.save(range(1, 9), range(4)).wait()
        pages[0].zero_()
        store.load(store.lookup(range(1, 9)), range(8, 12)).wait()
        assert (pages[0][8:12] == 7).all()


def test_memory_that_does_not_hold_the_pages_is_refused_until_it_does(device):
    store, pages, saved = make(device)
    with store:
        size = pages[1].nbytes
        pages[1].untyped_storage().resize_(size - 4)
        words = rf"pages\[1\] must have a storage of {size} bytes or more, got {size - 4}"
        with pytest.raises(InvalidArgument, match=f"load: a page tensor has new memory.*{words}"):
            load(store)
        with pytest.raises(InvalidArgument, match=f"save: .*{words}"):
            store.save(range(1, 9), range(4))
        with pytest.raises(InvalidArgument, match=f"rebind: {words}"):
            store.rebind(pages)
        with pytest.raises(InvalidArgument, match=f"KVStore: {words}"):
            KVStore(pages, model="m", capacity="1MiB")
        pages[1].data = torch.zeros(16, 2, 128, device=device)
        with pytest.raises(InvalidArgument, match=r"load: .*must be float32 \[2, 256\]"):
            load(store)
        pages[1].data = torch.zeros(16, 2, 256, device=device)
        load(store).wait()
        assert torch.equal(pages[1][4:8], saved)


@pytest.mark.parametrize("call", ["wait", "wait_layer", "reset", "rebind", "close", "load"])
def test_a_load_that_has_not_run_fails_when_its_memory_is_freed(device, call):
    store, pages, _ = make(device, quotas={"a": Quota(rate=1)})
    waiting = load(store)
    neighbour = free_and_allocate(pages[1])
    calls = {
        "wait": lambda: None,
        "wait_layer": lambda: waiting.wait_layer(0),
        "reset": store.reset,
        "rebind": lambda: store.rebind(pages),
        "close": store.close,
        "load": lambda: load(store).cancel(),
    }
    with pytest.raises(Error, match="new memory") if call == "wait_layer" else nullcontext():
        calls[call]()
    with pytest.raises(Error, match="load: a page tensor got new memory before the transfer had"):
        waiting.wait()
    store.close()
    assert (neighbour == 1).all()


def test_a_save_whose_memory_is_freed_stores_nothing(device):
    store, pages, _ = make(device, quotas={"a": Quota(rate=1)})
    with store:
        store.save(range(1, 9), range(4), tenant="a")
        free_and_allocate(pages[1])
        with pytest.raises(Error, match="save: a page tensor got new memory"):
            store.flush()
        assert store.lookup(range(1, 9), tenant="a").tokens == 0


def test_a_waiting_save_survives_a_tensor_that_is_pointed_elsewhere_and_a_load_does_not(device):
    store, pages, saved = make(device, quotas={"a": Quota(rate=1)})
    with store:
        lost = load(store)
        store.save(range(1, 9), range(4), tenant="a")
        pages[1].data = torch.zeros_like(pages[1])
        assert store.flush()
        with pytest.raises(Error, match="load: a page tensor got new memory"):
            lost.wait()
        again = store.load(store.lookup(range(1, 9), tenant="a"), range(4))
    again.wait()
    assert torch.equal(pages[1][:4], saved)


def test_pages_that_shrink_in_place_bound_the_ids(device):
    store, pages, _ = make(device)
    with store:
        for tensor in pages:
            tensor.resize_(6, 2, 256)
        with pytest.raises(InvalidArgument, match="page_ids must be from 0 to 5"):
            load(store)


@pytest.mark.parametrize("move", ["set", "data", "share_memory"])
def test_views_move_with_their_base_or_are_refused(device, move):
    kv = torch.randn(2, 16, 2, 256, device=device)
    saved = kv[:, :4].clone()
    with KVStore([tuple(kv)], model="m", capacity="1MiB", page_tokens=2, chunk_tokens=4) as store:
        store.save(TOKENS, range(4), tenant="a").wait()
        MOVES[move](kv)
        if move != "share_memory":
            for call in (lambda: load(store), lambda: store.save(range(1, 9), range(4))):
                with pytest.raises(InvalidArgument, match=r"pages\[0\] is a view.*rebind"):
                    call()
            store.rebind([tuple(kv)])
        load(store).wait()
        assert torch.equal(kv[:, 4:8], saved)


def let_end_unseen(transfer):
    while not transfer._native.done():
        time.sleep(0.001)


@pytest.mark.parametrize("noticed_by", ["wait", "wait_layer", "done", "load", "close"])
def test_a_move_fails_a_load_unless_its_end_was_seen_before(device, noticed_by):
    store, pages, _ = make(device)
    with store:
        seen, unseen = load(store), load(store)
        let_end_unseen(unseen)
        assert seen.done()
        pages[1].data = torch.zeros_like(pages[1])
        others = {"done": unseen.done, "load": lambda: load(store).wait(), "close": store.close}
        others.get(noticed_by, lambda: None)()
        with pytest.raises(Error, match="load: a page tensor got new memory"):
            unseen.wait_layer(0) if noticed_by == "wait_layer" else unseen.wait()
        seen.wait()


@pytest.mark.parametrize("call", ["save", "load"])
def test_a_queued_transfer_leaves_freed_memory_alone_though_no_call_comes(device, call):
    store, pages, _ = make(device, quotas={"a": Quota(rate=1)})
    with store:
        queued = load(store) if call == "load" else store.save(range(1, 9), range(4), tenant="a")
        neighbour = free_and_allocate(pages[1])
        store._native.hurry()
        let_end_unseen(queued)
        assert (neighbour == 1).all()
        assert store.lookup(range(1, 9), tenant="a").tokens == 0
        with pytest.raises(Error, match=f"{call}: a page tensor got new memory"):
            queued.wait()
        with pytest.raises(Error, match="new memory") if call == "save" else nullcontext():
            store.flush()
