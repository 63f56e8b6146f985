"""The KV store: results, keys and eviction."""

import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from usage import assert_flat, resident_bytes

from tokenferry import Error, InvalidArgument, KVStore

pytestmark = pytest.mark.usefixtures("kv_backend")

CHUNK = 8  # Tokens, in two pages.
CHUNK_BYTES = 2 * (96 + CHUNK * 32 * 4)


def make_store(device, chunks=16, **options):
    pages = [torch.randn(32, 4, 32, device=device) for _ in range(2)]
    options = {"model": "m", "page_tokens": 4, "chunk_tokens": CHUNK} | options
    return KVStore(pages, **({"capacity": chunks * CHUNK_BYTES} | options)), pages


def sequence(first, chunks):
    return list(range(first, first + chunks * CHUNK))


def found(store, tokens, **scope):
    with store.lookup(tokens, **scope) as hit:
        return hit.tokens


def random_bits(shape, order, dtype, device):
    """Any bit pattern, as integers of the type's size, with dimensions in `order` in memory."""
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
    limit = 2 ** (8 * dtype.itemsize - 1)
    bits = torch.randint(
        -limit, limit, [shape[dim] for dim in order], dtype=integers, device=device
    )
    return bits.permute(np.argsort(order).tolist())


@settings(max_examples=60)
@given(data=st.data())
def test_restores_any_layout_bit_for_bit_and_touches_nothing_else(device, data):
    page_tokens, chunk_pages = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 4))
    bits, pages = [], []
    for _ in range(data.draw(st.integers(1, 3))):
        pages.append([])
        for _ in range(data.draw(st.integers(1, 2))):
            shape = [24, *data.draw(st.lists(st.sampled_from([1, 2, 3, 16]), max_size=3))]
            order = data.draw(st.permutations(range(len(shape))))
            dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn]))
            bits.append(random_bits(shape, order, dtype, device))
            pages[-1].append(bits[-1].view(dtype))
    tokens = list(range(data.draw(st.integers(0, 24 * page_tokens))))
    source, target = (data.draw(st.permutations(range(24))) for _ in range(2))
    whole = len(tokens) // (page_tokens * chunk_pages) * chunk_pages
    begin, end = sorted(data.draw(st.integers(0, whole)) for _ in range(2))

    sizes = {"page_tokens": page_tokens, "chunk_tokens": page_tokens * chunk_pages}
    form = {"pack": data.draw(st.booleans()), "seal": data.draw(st.booleans())}
    with KVStore(pages, model="m", capacity="4MiB", **sizes, **form) as store:
        store.save(tokens, source).wait()
        expected = [torch.full_like(tensor, 7) for tensor in bits]
        for tensor, wanted in zip(bits, expected, strict=True):
            wanted[target[begin:end]] = tensor[source[begin:end]]
            tensor.fill_(7)
        with store.lookup(tokens) as hit:
            assert hit.tokens == whole * page_tokens
            store.load(hit, target, start=begin * page_tokens, stop=end * page_tokens).wait()
    assert all(map(torch.equal, bits, expected))


@pytest.mark.parametrize(("tensors", "token"), [(2, (4, 128)), (1, (576,))])
def test_each_layer_is_there_after_its_wait_while_a_save_runs(device, tensors, token):
    # On a GPU: many pieces a layer, and a pool of more than one pin.
    count, capacity = (8192, "1700MiB") if device == "cuda" else (256, "64MiB")
    layers = [
        torch.randn(tensors, 3 * count, 16, *token, device=device).bfloat16() for _ in range(3)
    ]
    source, target, other = torch.randperm(3 * count, device=device).chunk(3)
    tokens = torch.arange(16 * count)
    with KVStore([tuple(layer) for layer in layers], model="m", capacity=capacity) as store:
        store.save(tokens, source)
        store.flush()
        with store.lookup(tokens) as hit:
            save = store.save(tokens + 1, other)
            load = store.load(hit, target)
        for index, layer in enumerate(layers):
            load.wait_layer(index)
            assert torch.equal(layer[:, target], layer[:, source])
        save.wait()
        with store.lookup(tokens + 1) as hit:
            store.load(hit, target).wait()
        assert all(torch.equal(layer[:, target], layer[:, other]) for layer in layers)
        assert load.done()


@pytest.mark.parametrize(
    "form",
    [
        tuple,
        lambda values: [np.int16(value) for value in values],
        lambda values: np.array(values, np.uint64),
        lambda values: np.array(values, ">i4"),
        lambda values: np.array(values[::-1], np.int32)[::-1],
        lambda values: np.frombuffer(np.array(values, np.int32).tobytes(), np.int32),
        lambda values: torch.tensor(values).repeat_interleave(2)[::2],
        lambda values: torch.tensor(values, dtype=torch.int16),
    ],
)
def test_tokens_and_pages_may_come_in_any_form(form):
    store, _ = make_store("cpu")
    store.save(form(sequence(0, 2)), form([3, 2, 1, 0])).wait()
    assert found(store, sequence(0, 2)) == found(store, form(sequence(0, 2))) == 16


def test_finds_the_longest_prefix_and_saves_only_what_is_new(device):
    store, pages = make_store(device)
    tokens = sequence(0, 4)
    store.save(tokens[:20], range(5)).wait()
    first = pages[0][:4].clone()
    pages[0].zero_()
    store.save(tokens, range(8)).wait()
    stats = store.stats()
    assert (stats["saved_chunks"], stats["raw_bytes"]) == (4, 4 * 2 * CHUNK * 32 * 4)
    assert stats["stored_bytes"] == 4 * CHUNK_BYTES
    assert [found(store, t) for t in (tokens, [*tokens, 5], tokens[:-1], [])] == [32, 32, 24, 0]
    assert found(store, [*tokens[:9], 99, *tokens[10:]]) == 8
    assert found(store, tokens[8:]) == 0
    store.load(store.lookup(tokens), range(8)).wait()
    assert torch.equal(pages[0][:4], first)


def test_tenants_adapters_and_images_are_kept_apart():
    store, _ = make_store("cpu")
    tokens, extra = sequence(0, 3), {0: b"adapter", 17: b"image"}
    store.save(tokens, range(6), tenant="a", extra=extra).wait()
    assert found(store, tokens, tenant="a", extra=extra) == 24
    assert found(store, tokens, tenant="a\0", extra=extra) == found(store, tokens, extra=extra) == 0
    assert found(store, tokens, tenant="a", extra=b"adapter") == 16
    assert found(store, tokens, tenant="a", extra={0: b"adapter", 17: b"other"}) == 16
    assert found(store, tokens, tenant="a", extra={17: b"image"}) == 0


def test_a_load_can_start_inside_a_chunk_that_the_engine_partly_holds(device):
    store, pages = make_store(device)
    store.save(sequence(0, 3), range(6)).wait()
    held = pages[1][6:].clone()
    store.load(store.lookup(sequence(0, 3)), [-1, -1, -1, 10, 11], start=12, stop=20).wait()
    held[4:6] = pages[1][3:5]
    assert torch.equal(pages[1][6:], held)


def test_a_lease_or_a_load_keeps_chunks_from_eviction(device):
    store, pages = make_store(device, chunks=4)
    store.save(sequence(0, 3), range(6)).wait()
    with store.lookup(sequence(0, 3)) as hit:
        store.save(sequence(100, 3), range(6, 12)).wait()
        assert found(store, sequence(100, 3)) == CHUNK
        assert store.stats()["skipped_chunks"] == 2
        load = store.load(hit, range(20, 26))
    store.save(sequence(200, 4), range(12, 20)).wait()
    load.wait()
    assert all(torch.equal(layer[20:26], layer[:6]) for layer in pages)
    store.save(sequence(300, 9), range(18)).wait()
    assert [found(store, sequence(first, 9)) for first in (0, 300)] == [0, 4 * CHUNK]


def test_a_save_too_large_for_the_pool_keeps_a_prefix_when_a_late_layer_is_larger(device):
    pages = [torch.zeros(4, 4, width, device=device) for width in (512, 512, 512, 512, 1024)]
    with KVStore(pages, model="m", page_tokens=4, chunk_tokens=8, capacity=138_000) as store:
        store.save(sequence(0, 2), range(4)).wait()
        assert found(store, sequence(0, 2)) == CHUNK


def test_pages_may_be_reused_once_a_save_is_cancelled(device):
    pages = [torch.empty(256, 16, 256, device=device) for _ in range(8)]
    with KVStore(pages, model="m", capacity="80MiB") as store:
        for round_number in range(10):
            tokens = torch.arange(4096) + round_number
            for layer in pages:
                layer.fill_(round_number)
            save = store.save(tokens, range(256))
            save.wait_layer(round_number % 8)
            save.cancel()
            assert save.done()
            for layer in pages:
                layer.fill_(-1)
            with store.lookup(tokens) as hit:
                store.load(hit, range(256)).wait()
                assert all((layer == (round_number if hit.tokens else -1)).all() for layer in pages)


def test_rebind_keeps_the_cache_and_reset_drops_it(device):
    store, pages = make_store(device)
    store.save(sequence(0, 2), range(4))
    for bad, words in [
        (pages[:1], "must have 2 layers, got 1"),
        ([p.half() for p in pages], r"layer 0 must be float32 \[4, 32\], got float16 \[4, 32\]"),
    ]:
        with pytest.raises(InvalidArgument, match=f"rebind: .*{words}"):
            store.rebind(bad)
    others = [torch.zeros(32, 4, 4, device=device).permute(2, 1, 0) for _ in pages]
    store.rebind(others)
    hit = store.lookup(sequence(0, 2))
    store.load(hit, range(4)).wait()
    assert all(torch.equal(new, old[:4]) for new, old in zip(others, pages, strict=True))
    store.reset()
    assert found(store, sequence(0, 2)) == store.stats()["stored_bytes"] == 0
    with pytest.raises(InvalidArgument, match="from before reset"):
        store.load(hit, range(4))


def test_hits_and_transfers_outlive_the_store(device):
    store, pages = make_store(device)
    store.save(sequence(0, 2), range(4)).wait()
    hit = store.lookup(sequence(0, 2))
    load = store.load(hit, range(4, 8))
    del store
    gc.collect()
    assert load.done()
    assert torch.equal(pages[1][:4], pages[1][4:8])
    hit.release()
    assert hit.tokens == 16


def test_the_pool_is_its_capacity_and_not_a_power_of_two():
    capacity = 300 * 10**6
    before = resident_bytes()
    store, _ = make_store("cpu", capacity="300 MB")
    assert resident_bytes() - before == pytest.approx(capacity, rel=0.02)
    assert store.stats()["pool_bytes"] == capacity
    store.close()
    assert resident_bytes() - before < 0.02 * capacity
    with pytest.raises(InvalidArgument, match="lookup: the store is closed"):
        store.lookup([1])


@pytest.mark.parametrize("backend", ["native", pytest.param("torch", marks=pytest.mark.slow)])
def test_memory_is_flat_over_ten_thousand_calls(device):
    store, _ = make_store(device)

    def save_and_load(number):
        store.save(sequence(number, 3), range(6)).wait()
        with store.lookup(sequence(number, 3)) as hit:
            store.load(hit, range(6, 12)).wait()

    assert_flat(save_and_load, device)
    assert store.stats()["evicted_chunks"] == 3 * 10_500 - 16


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": ""}, "model must name the weights"),
        ({"model": None}, "model must be a str"),
        ({"shard": (2, 2)}, "shard index must be from 0 to 1, got 2"),
        ({"shard": 1}, r"shard must be \(index, count\)"),
        ({"page_tokens": 0}, "page_tokens must be from 1"),
        ({"chunk_tokens": 6}, "multiple of page_tokens = 4, got 6"),
        ({"capacity": 100}, f"hold one chunk, which may take {CHUNK_BYTES} bytes, got 100"),
        ({"capacity": -1}, "hold one chunk"),
        ({"capacity": "64 gigs"}, "a size such as '64GiB'"),
        ({"capacity": "1,5GiB"}, "a size such as '64GiB'"),
        ({"pack": 1}, "pack must be a bool"),
    ],
)
def test_refuses_bad_options(change, words):
    with pytest.raises(InvalidArgument, match=f"KVStore: .*{words}"):
        make_store("cpu", **change)


@pytest.mark.parametrize(
    ("pages", "words"),
    [
        ([], "at least one layer"),
        ([()], "at least one tensor"),
        (torch.zeros(2, 4, 16), "a list with one entry a layer, got Tensor"),
        ([torch.zeros(4, 16), None], r"pages\[1\] must be a Tensor"),
        ([torch.zeros(0, 16)], "not be empty"),
        ([torch.zeros(())], "1 to 8 dimensions"),
        ([torch.zeros([1] * 9)], "at most 8 dimensions"),
        ([torch.zeros(1, 16).expand(4, 16)], "dimension 0 has stride 0"),
    ],
)
def test_refuses_bad_pages(pages, words):
    with pytest.raises(InvalidArgument, match=f"KVStore: .*{words}"):
        KVStore(pages, model="m", capacity="1MiB")


def test_a_pool_that_cannot_be_had_is_an_error_and_not_a_kill(device):
    with pytest.raises(Error, match=r"no pool of this capacity: cannot allocate .* are available"):
        make_store(device, capacity="500TiB")


def test_a_list_that_an_item_empties_as_it_goes_is_refused():
    class Token:
        def __index__(self):
            tokens[0] = 1
            return 1

        def __del__(self):
            tokens.clear()

    tokens = [Token(), 2, 3]
    store, _ = make_store("cpu")
    with pytest.raises(InvalidArgument, match="must not change"):
        store.lookup(tokens)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda s, h: s.save(sequence(50, 2), [0, 1, 2]), "name 4 pages for 16 tokens, got 3"),
        (lambda s, h: s.save(sequence(50, 1), [0, 32]), "from 0 to 31, got 32 at position 1"),
        (
            lambda s, h: s.save([0] * 9 + [-3] * 7, range(4)),
            "not be negative, got -3 at position 9",
        ),
        (lambda s, h: s.lookup([0] * 9 + [-1]), "not be negative, got -1 at position 9"),
        (lambda s, h: s.lookup([1, 2**31]), "fit int32, got 2147483648 at position 1"),
        (lambda s, h: s.lookup(torch.tensor([1, 2**40])), "fit int32, got 1099511627776"),
        (lambda s, h: s.lookup([1, 2.0]), "fit int32, got float at position 1"),
        (lambda s, h: s.lookup(torch.ones(8)), "whole numbers, got torch.float32"),
        (lambda s, h: s.lookup(torch.ones(1, 8).long()), r"one dimension, got shape \[1, 8\]"),
        (lambda s, h: s.lookup("text"), "a list, array or tensor, got str"),
        (lambda s, h: s.lookup([1], tenant=5), "tenant must be a str"),
        (lambda s, h: s.lookup([1], extra="x"), "extra must be a bytes"),
        (lambda s, h: s.lookup([1], extra={-1: b"x"}), "must not be negative, got -1"),
        (lambda s, h: s.load(h, [8, 9, 10, -1]), "from 0 to 31, got -1 at position 3"),
        (lambda s, h: s.load(h, [8, 9, 10, 8]), "got 8 twice"),
        (lambda s, h: s.load(h, range(8, 14), stop=20), "stop must be from 0 to 16, got 20"),
        (lambda s, h: s.load(h, range(8, 12), start=8, stop=4), "start must be from 0 to 4"),
        (lambda s, h: s.load(h, range(8, 12), start=2), "multiples of page_tokens = 4, got 2"),
        (lambda s, h: s.load(h, range(4)).wait_layer(2), "layer must be from 0 to 1, got 2"),
        (lambda s, h: s.load(16, range(4)), "hit must be a Hit"),
        (lambda s, h: (h.release(), s.load(h, range(4))), "has been released"),
        (lambda s, h: make_store("cpu")[0].load(h, range(4)), "from another store"),
    ],
)
def test_a_refused_call_changes_nothing(device, call, words):
    store, pages = make_store(device)
    store.save(sequence(0, 2), range(4)).wait()
    hit, before = store.lookup(sequence(0, 2)), [layer.clone() for layer in pages]
    with pytest.raises(InvalidArgument, match=words):
        call(store, hit)
    store.flush()
    assert all(map(torch.equal, pages, before))
    assert (store.stats()["chunks"], found(store, sequence(0, 2))) == (2, 16)


@pytest.mark.gpu
def test_transfers_run_behind_the_current_stream():
    store, pages = make_store("cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        pages[1][:4] = 5
        store.save(sequence(0, 2), range(4)).wait()
        torch.cuda._sleep(10**8)
        pages[1].zero_()
        store.load(store.lookup(sequence(0, 2)), range(4, 8)).wait_layer(1)
        assert (pages[1][4:8] == 5).all()
