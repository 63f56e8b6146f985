"""Layer groups: what a hit is, and what saves and loads move."""

import json
import random
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hybrid import CHUNK, PAGE_BYTES, Hybrid, prompt
from paths import DATA
from pools import map_new_pool, pools
from redis_server import Server

from tokenferry import IntegrityError, InvalidArgument, KVStore, LayerGroup, Quota, observe

MIXED = [
    LayerGroup([1, 4], window=12),
    LayerGroup([0, 3]),
    LayerGroup([2], page_tokens=4, state=True),
]


def random_groups(rng):
    layers = rng.sample(range(6), 6)
    cuts = sorted(rng.sample(range(1, 6), rng.randrange(4)))
    rules = [{}, {"state": True}, {"window": rng.randint(1, 30)}, {"window": rng.choice([8, 16])}]
    return [
        LayerGroup(layers[first:end], rng.choice([None, 1, 4, 8]), **rng.choice(rules))
        for first, end in zip([0, *cuts], [*cuts, 6], strict=True)
    ]


class Reference:
    """Bounds a hit's stops. A stop needs pages that some save has given, and is certain once each
    group's pages for it were given together, or in order as the sequence grew."""

    def __init__(self, engine):
        self.engine, self.given, self.certain = engine, set(), set()
        self.numbers = range(len(engine.groups))

    def name(self, number, tokens, page):
        end = (page + 1) * self.engine.page_tokens[number]
        return number, page, tokens[: -(-end // CHUNK) * CHUNK].tobytes()

    def save(self, tokens, given):
        for number, pages in enumerate(given):
            self.given |= {self.name(number, tokens, page) for page in pages}
            for stop in range(CHUNK, len(tokens) + 1, CHUNK):
                if set(self.engine.needs(number, stop)) <= set(pages):
                    self.certain.add((number, tokens[:stop].tobytes()))

    def stops(self, tokens, numbers):
        bounds = range(CHUNK, len(tokens) + 1, CHUNK)
        least = {
            n for n in bounds if all((g, tokens[:n].tobytes()) in self.certain for g in numbers)
        }
        most = {
            n
            for n in bounds
            if all(
                self.name(g, tokens, page) in self.given
                for g in numbers
                for page in self.engine.needs(g, n)
            )
        }
        return least, most


def play(engine, rng, lossless, restarts):
    reference = Reference(engine)
    full = [n for n, group in enumerate(engine.groups) if not (group.window or group.state)]
    prompts, loads = [prompt(0, 7)], 0
    for step in range(30):
        tokens = rng.choice(prompts)[: rng.randint(CHUNK, 8 * CHUNK)]
        chunks, order = len(tokens) // CHUNK, rng.sample(range(256), 256)
        action = rng.choice(["branch", "save", "grow", "load", "load", "load", "restart"])
        if action == "branch":
            prompts.append(np.concatenate([tokens, prompt(step + 1, 7)])[: 7 * CHUNK])
        elif action == "restart" and restarts:
            engine.restart()
        elif action in ("save", "grow"):
            stops = rng.sample(range(1, chunks + 1), rng.randint(0, min(chunks, 3)))
            given = engine.for_stops(tokens, *stops)
            for pages in given:
                if isinstance(pages, set) and rng.random() < 0.3:
                    pages ^= {rng.randrange(chunks)}
            done = 0
            for end in [*range(CHUNK, len(tokens), CHUNK * 2)] * (action == "grow") + [len(tokens)]:
                fresh = [
                    pages if n in full else {page for page in pages if page * size >= done}
                    for n, (pages, size) in enumerate(zip(given, engine.page_tokens, strict=True))
                ]
                engine.start_save(tokens[:end], fresh, order).wait()
                done = end
            reference.save(tokens, given)
        else:
            with engine.store.lookup(tokens) as hit:
                least, most = reference.stops(tokens, reference.numbers)
                assert (least if lossless else set()) <= set(hit.stops) <= most
                assert hit.stops == tuple(sorted(hit.stops))
                assert hit.tokens == max(hit.stops, default=0) <= hit.shared_tokens
                if lossless and full:
                    assert hit.shared_tokens == max(reference.stops(tokens, full)[0], default=0)
                stop = rng.choice(hit.stops or [0])
                unit = max(
                    1 if group.state else size
                    for group, size in zip(engine.groups, engine.page_tokens, strict=True)
                )
                engine.load(
                    hit, tokens, rng.choice([0, rng.randrange(0, stop + 1, unit)]), stop, order
                )
                loads += stop > 0
    engine.store.flush()
    assert engine.stat("leased_chunks") == 0
    return loads


@pytest.mark.parametrize("seeds", [6, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("below", ["nothing", "disk", "remote"])
def test_random_use_agrees_with_a_reference(
    device, kv_backend, key_file, tmp_path_factory, below, seeds
):
    folder = tmp_path_factory.mktemp("g")
    with Server(folder) if below == "remote" else nullcontext() as server:
        loads = 0
        for seed in range(kv_backend == "torch", 2 * seeds, 2 if kv_backend == "native" else 4):
            rng = random.Random(f"{below} {seed}")
            options = {
                "model": str(seed),
                "capacity": rng.choice(["4MiB", "32KiB", "14KiB"]),
                "seal": rng.random() < 0.5,
                "pack": rng.random() < 0.5,
                "key_file": key_file,
                "quotas": rng.choice([None, None, {"default": Quota(rate="1000GB")}]),
            }
            if below == "remote":
                options["remote"] = server.url
            if below == "disk":
                options["disk"] = folder / str(seed)
                options["disk_capacity"] = rng.choice(["64MiB", "64MiB", "100KiB"])
            roomy = options["capacity"] == "4MiB" or below != "nothing"
            lossless = roomy and options.get("disk_capacity") != "100KiB"
            with Hybrid(random_groups(rng), device, **options) as engine:
                loads += play(engine, rng, lossless, below != "nothing")
    assert loads > seeds


def test_a_hit_is_where_all_groups_can_serve():
    with Hybrid(MIXED) as engine:
        tokens = prompt(0, 9)
        given = engine.for_stops(tokens, 2, 5, 7)
        given[2].remove(engine.needs(2, 7 * CHUNK)[0])
        engine.start_save(tokens, given).wait()
        with engine.store.lookup(prompt(0, 12)) as hit:
            assert (hit.tokens, hit.stops, hit.shared_tokens) == (40, (16, 40), 72)
            for stop in (8, 18, 32):
                with pytest.raises(InvalidArgument, match=f"one of the hit's stops, got {stop}"):
                    engine.store.load(hit, engine.ids_to_load(stop), stop=stop)
            ids = engine.ids_to_load(40)
            ids[0][-6] = -1
            with pytest.raises(InvalidArgument, match=r"page_ids\[0\] must be from 0 .* got -1"):
                engine.store.load(hit, ids)
        assert hit.stops == (16, 40)
        assert engine.stops(tokens, tenant="other") == []


def test_a_caller_that_has_all_else_can_load_only_the_state():
    with Hybrid(MIXED) as engine:
        tokens = prompt(0, 3)
        engine.save(tokens, 3)
        ids = engine.place(24, [[], [], [5]], [99])
        expected = engine.filled(tokens, ids)
        engine.store.load(engine.store.lookup(tokens), ids, start=24).wait()
        assert torch.equal(engine.memory, expected)


def test_pages_that_no_hit_can_use_are_not_stored():
    with Hybrid([LayerGroup([0], window=24), LayerGroup([1], state=True)]) as engine:
        tokens = prompt(0, 10)
        engine.start_save(tokens, [range(12, 20), [0, 1, 2]]).wait()
        assert engine.stat("chunks") == 0
        engine.start_save(tokens[:32], [range(8, 16), []]).wait()  # It may yet grow,
        engine.start_save(tokens, [range(16, 20), [19]]).wait()  # and this completes it.
        assert engine.restore(tokens) == 5
        assert engine.stat("raw_bytes") == (12 + 1) * PAGE_BYTES - (PAGE_BYTES - 114)


@pytest.mark.parametrize("window", [1024, 1000, 128])
def test_a_restore_moves_the_full_layers_and_one_window(device, backend, tmp_path, window):
    """Five windowed layers to a full one, in six groups as vLLM makes them, at 32K tokens."""
    pages = torch.randn(6, 2048, 16, 32, device=device).bfloat16()
    groups = [LayerGroup([n], window=window if n < 5 else None) for n in range(6)]
    tokens, ids = np.arange(32768), np.tile(np.arange(2048), (6, 1))
    options = {"model": "m", "capacity": "16MiB", "pack": False, "backend": backend}
    with (
        observe(trace=tmp_path / "trace.json"),
        KVStore(list(pages), groups=groups, **options) as store,
    ):
        store.save(tokens, ids).wait()
        saved = pages.clone()
        pages.zero_()
        store.load(store.lookup(tokens), ids).wait()
    first = (32768 - window) // 16
    saved[:5, :first] = 0
    assert torch.equal(pages, saved)
    (trace,) = tmp_path.iterdir()
    (load,) = (event["args"] for event in json.loads(trace.read_text()) if event["name"] == "load")
    assert (load["tokens"], load["bytes"]) == (32768, (2048 + 5 * (2048 - first)) * 1024)
    assert load["stored_bytes"] <= 1.1 * (32768 + 5 * window) * 64


@pytest.mark.parametrize("tiered", [False, True])
def test_each_layer_is_whole_after_its_wait(device, kv_backend, tmp_path, tiered):
    options = {"disk": tmp_path, "seal": False, "capacity": "12KiB"} if tiered else {}
    with Hybrid(MIXED, device, **options) as engine:
        tokens = prompt(0, 8)
        save = engine.start_save(tokens)
        for layer in range(5):
            save.wait_layer(layer)
        save.wait()
        ids = engine.ids_to_load(64)
        engine.memory.zero_()
        expected = engine.filled(tokens, ids)
        load = engine.store.load(engine.store.lookup(tokens), ids)
        for layer in range(5):
            load.wait_layer(layer)
            (number,) = (n for n, group in enumerate(MIXED) if layer in group.layers)
            own = MIXED[number].layers.index(layer), [page for page in ids[number] if page >= 0]
            assert torch.equal(engine.memory[own], expected[own])
        load.wait()


def test_a_failed_load_names_the_pages_of_each_group(device, kv_backend):
    before = pools()
    with Hybrid(MIXED, device) as engine, map_new_pool(before) as pool:
        tokens = prompt(0, 4)
        engine.save(tokens, 2, 4)
        pool[engine.stat("stored_bytes") - 20] ^= 1  # The last stop's state is written last.
        ids = engine.ids_to_load(32)
        with pytest.raises(IntegrityError) as failure:
            engine.store.load(engine.store.lookup(tokens), ids).wait()
        assert failure.value.group_pages == [[], [], ids[2][-1:]]
        assert failure.value.pages == ids[2][-1:]
        assert engine.restore(tokens) == 2
        engine.save(tokens, 4)
        assert engine.restore(tokens) == 4


def test_a_window_may_lie_in_the_pool_on_disk_and_on_the_server(
    kv_backend, key_file, tmp_path_factory
):
    groups, tokens = [LayerGroup([0], window=40)], prompt(0, 6)
    folder = tmp_path_factory.mktemp("g")
    with Server(folder) as server:
        tiers = {"disk": folder / "kv", "remote": server.url}
        for tier, chunks in (("disk", (3, 5)), ("remote", (2, 4, 6))):
            with Hybrid(groups, key_file=key_file, **{tier: tiers[tier]}) as engine:
                for n in chunks:
                    engine.start_save(tokens[: n * CHUNK], [range(4 * n - 4, 4 * n)]).wait()
        with Hybrid(groups, key_file=key_file, **tiers) as engine:
            engine.start_save(tokens[: 4 * CHUNK], [range(12, 16)]).wait()
            with engine.store.lookup(tokens) as hit:
                engine.load(hit, tokens, start=10)
            assert hit.stops == (48,)
            assert [engine.stat(f"{tier}_loaded_chunks") for tier in tiers] == [2, 2]


def test_a_long_lookup_asks_the_server_for_every_stop_of_one_group_only(key_file, tmp_path_factory):
    groups = [LayerGroup([n], 8, state=True) for n in range(5)]
    tokens = prompt(0, 400)
    with (
        Server(tmp_path_factory.mktemp("g")) as server,
        Hybrid(groups, key_file=key_file, remote=server.url) as engine,
    ):
        engine.save(tokens, 100, 400)
        engine.restart()
        server.admin.config_resetstat()
        assert engine.stops(tokens) == [100, 400]
        assert server.admin.info("commandstats")["cmdstat_getrange"]["calls"] == 400 + 4 * 2


def test_cancel_rebind_and_moved_pages(device, kv_backend):
    with Hybrid(MIXED, device) as engine:
        tokens = prompt(0, 8)
        engine.start_save(tokens).cancel()
        engine.restore(tokens)
        engine.save(tokens)
        engine.store.load(engine.store.lookup(tokens), engine.ids_to_load(64)).cancel()
        engine.memory = torch.zeros_like(engine.memory[:, :100])
        engine.store.rebind(engine.views())
        assert engine.restore(tokens) == 8
        if device == "cpu":
            engine.memory.share_memory_()
            assert engine.restore(tokens) == 8
        with pytest.raises(InvalidArgument, match="a page of layer 0 must be"):
            engine.store.rebind(engine.views()[2:] + engine.views()[:2])
        engine.store.reset()
        assert (engine.restore(tokens), engine.stat("raw_bytes")) == (0, 0)


def test_keys_follow_the_groups_and_one_full_group_is_no_group(tmp_path):
    pages, tokens, ids = [torch.ones(8, 4), torch.ones(8, 4)], range(8), [0, 1, 2, 3]
    options = {"model": "m", "chunk_tokens": 4, "seal": False, "capacity": "1MiB", "disk": tmp_path}
    with KVStore(pages, page_tokens=2, **options) as store:
        store.save(tokens, ids).wait()
        assert store.lookup(tokens).stops == (4, 8)
    with KVStore(pages, groups=[LayerGroup([1, 0], 2)], **options) as store:
        assert store.lookup(tokens).tokens == 8
    for layers in ([0], [1]), ([1], [0]):
        for rule in {}, {"window": 2}, {"window": 4}, {"state": True}:
            groups = [LayerGroup(layers[0]), LayerGroup(layers[1], **rule)]
            with KVStore(pages, page_tokens=2, groups=groups, **options) as store:
                assert store.lookup(tokens).shared_tokens == 0
                store.save(tokens, [ids, ids]).wait()


def test_the_stored_sample_of_layer_groups_opens_whole(device, tmp_path):
    folder = shutil.copytree(DATA / "disk-groups-v2", tmp_path / "kv")
    with Hybrid(MIXED, device, disk=folder, key_file=DATA / "keys-v1.txt") as engine:
        tokens = np.arange(3 * CHUNK)
        with engine.store.lookup(tokens) as hit:
            assert hit.stops == (8, 24)
            for stop in hit.stops:
                engine.load(hit, tokens, stop=stop)
        assert (engine.stat("disk_chunks"), engine.stat("disk_errors")) == (10, 0)


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ([], "groups must be a list of one or more LayerGroup"),
        ([[0, 1]], "each of groups must be"),
        ([LayerGroup([0])], "each layer must be in one group, got none for 1"),
        ([LayerGroup([0, 1]), LayerGroup([1])], "got 1 twice"),
        ([LayerGroup([0, 1]), LayerGroup([])], "each group must have a layer"),
        ([LayerGroup([0, 2])], "a group's layer must be from 0 to 1, got 2"),
        ([LayerGroup([0, 1.0])], "a group's layer must be"),
        ([LayerGroup([0, 1], 0)], "page_tokens must be from 1"),
        ([LayerGroup([0, 1], 24)], "chunk_tokens must be a multiple of page_tokens = 24"),
        ([LayerGroup([0, 1], window=0)], "a group's window must be from 1"),
        ([LayerGroup([0, 1], window=4, state=True)], "a state must have no window"),
    ],
)
def test_bad_groups_are_refused(groups, words):
    with pytest.raises(InvalidArgument, match=f"KVStore: .*{words}"):
        KVStore([torch.ones(4, 4)] * 2, model="m", capacity="1MiB", groups=groups)


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        ([0, 1, 2], r"page_ids\[0\] must be a list"),
        (range(4), "must have a list for each group"),
        ([range(4)] * 2, "a list for each of 3 groups, got 2"),
        ([range(3), range(4), [0, 1]], r"page_ids\[0\] must name 4 pages"),
        ([range(4), [0, -1, 2, 3], [0, 1]], r"page_ids\[1\] must be from 0 to 255, got -1"),
        ([range(4), range(4), [0, -2]], r"page_ids\[2\] must be from -1 to 255, got -2"),
    ],
)
def test_bad_page_ids_are_refused(ids, words):
    with Hybrid(MIXED) as engine, pytest.raises(InvalidArgument, match=f"save: .*{words}"):
        engine.store.save(prompt(0, 1), ids)


def test_a_load_may_start_elsewhere_in_each_group():
    tokens, starts = prompt(1, 4), [26, 8, 0]
    with Hybrid(MIXED) as engine:
        engine.save(tokens, 4)
        ids = engine.place(32, [engine.needs(n, 32, start) for n, start in enumerate(starts)])
        engine.memory.fill_(7)
        expected = engine.filled(tokens, ids)
        with engine.store.lookup(tokens) as hit:
            engine.store.load(hit, ids, start=starts).wait()
            assert torch.equal(engine.memory, expected)
            with pytest.raises(InvalidArgument, match="one position for each of 3 groups, got 2"):
                engine.store.load(hit, ids, start=starts[:2])
            with pytest.raises(InvalidArgument, match="start must be from 0 to 32, got 40"):
                engine.store.load(hit, ids, start=[26, 40, 0])
