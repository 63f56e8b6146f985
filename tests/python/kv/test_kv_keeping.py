"""Reserved shares and pins keep chunks from eviction, in a store's own pool and in a server's."""

import itertools
import struct

import pytest
from cache_server import CacheServer, Relay
from either_cache import cache_options
from hybrid import Hybrid
from in_process import refusal
from redis_server import wait_until
from tiered import CHUNK, Engine, prompt

from tokenferry import InvalidArgument, LayerGroup, Quota

STORED = 3 * (CHUNK * 128 * 2 + 96)  # One chunk of an Engine.
POOL = 128 << 10  # 20 of them.
GROUPS = [LayerGroup([0, 1]), LayerGroup([2], window=12), LayerGroup([3], state=True)]
SEEDS = itertools.count(1000)

either = pytest.mark.parametrize("served", [False, True], ids=["own", "server"])


def flood(engine, chunks=2, tenant="other"):
    """Several pools' worth of prompts, each of which must be taken, and is used again."""
    for seed in itertools.islice(SEEDS, 24):
        engine.save(prompt(seed, chunks), tenant=tenant)
        assert engine.restore(prompt(seed, chunks), tenant=tenant) == chunks
    return seed


@either
def test_a_reserved_share_is_kept_and_its_rest_is_lent(served, key_file):
    with (
        cache_options(served, key_file, POOL, reserved=8 * STORED) as options,
        Engine(**options) as engine,
    ):
        engine.save(prompt(0, 3), tenant="acme")
        flood(engine)
        assert engine.stat("chunks") == 20
        assert engine.restore(prompt(0, 3), tenant="acme") == 3
        engine.save(prompt(1, 5), tenant="acme")
        flood(engine)
        assert [engine.restore(prompt(n, 5), tenant="acme") for n in (0, 1)] == [3, 5]

        # It may take more, and loses only what is beyond its share: the least recently used.
        last = flood(engine, tenant="acme")
        assert (
            sum(engine.found(prompt(last - n, 2), tenant="acme") for n in range(23, -1, -1)) == 20
        )
        flood(engine)
        held = [engine.found(prompt(last - n, 2), tenant="acme") for n in range(6)]
        assert held == [2, 2, 2, 2, 0, 0]


@either
def test_a_share_and_a_pin_keep_windows_and_states(served, key_file):
    with (
        cache_options(served, key_file, POOL, reserved=32 << 10) as options,
        Hybrid(GROUPS, **options) as engine,
    ):
        engine.save(prompt(0, 4), 2, 4, tenant="acme")
        for seed in (1, 2):
            engine.save(prompt(seed, 5), 1, 4)
        assert engine.store.pin(prompt(1, 6), 600) == 4 * CHUNK
        flood(engine, 4)
        assert engine.stops(prompt(0, 4), tenant="acme") == [2, 4]
        assert engine.restore(prompt(0, 4), tenant="acme") == 4
        assert (engine.stops(prompt(1, 5)), engine.stops(prompt(2, 5))) == ([4], [])
        assert engine.restore(prompt(1, 5)) == 4


def test_reserved_shares_must_fit(tmp_path):
    for quotas in (
        {"a": Quota(reserved=POOL), "b": Quota(reserved=1)},
        {"a": Quota(pool=5, reserved=6)},
        {"a": Quota(reserved=-1)},
    ):
        with pytest.raises(InvalidArgument, match="reserved"):
            Engine(capacity=POOL, quotas=quotas)
    with pytest.raises(InvalidArgument, match="reserved"):
        Engine(cache=tmp_path / "s", seal=False, quotas={"a": Quota(reserved=1)})
    serve = ("cache", "serve", "--socket", tmp_path / "s", "--capacity", "1MiB", "--reserve")
    assert "reserved" in refusal(*serve, f"{'a' * 16}=2MiB")
    assert "pseudonym" in refusal(*serve, "acme=1KiB")


@either
def test_a_pin_keeps_its_prefix_until_its_time_is_up(served, key_file):
    with cache_options(served, key_file, POOL) as options, Engine(**options) as engine:
        scope = {"tenant": "acme", "extra": b"adapter"}
        engine.save(prompt(0, 5), **scope)
        assert engine.store.pin(prompt(0, 5), 600) == 0
        assert engine.store.pin(prompt(0, 2), 600, **scope) == 2 * CHUNK
        assert engine.store.pin(prompt(0, 9), 0.05, **scope) == 5 * CHUNK  # It shortens no pin.
        wait_until(lambda: engine.stat("leased_chunks") == 2)
        flood(engine)
        assert engine.restore(prompt(0, 5), **scope) == 2

        # Pins take half of the pool, and a chunk counts once.
        engine.save(prompt(1, 10))
        assert [engine.store.pin(prompt(1, 10), 600) for _ in range(3)] == [8 * CHUNK] * 3
        assert engine.store.pin(prompt(flood(engine), 2), 600, tenant="other") == 0
        assert engine.restore(prompt(1, 10)) == 8
        assert engine.store.drop("default")["pool_chunks"] == 8
        assert engine.store.pin(prompt(flood(engine), 2), 600, tenant="other") == 2 * CHUNK

        for seconds in (0, -1, 3601, 10**400, float("nan"), "1", True):
            with pytest.raises(InvalidArgument, match="seconds"):
                engine.store.pin(prompt(0, 2), seconds)


def test_pins_leave_room_in_each_share():
    quotas = {"acme": Quota(reserved=12 * STORED), "small": Quota(pool=4 * STORED)}
    with Engine(capacity=20 * STORED, pack=False, quotas=quotas) as engine:
        pinned = {}
        for tenant in ("small", "default", "acme"):
            engine.save(prompt(0, 10), tenant=tenant)
            pinned[tenant] = engine.store.pin(prompt(0, 10), 600, tenant=tenant) // CHUNK
        assert pinned == {"small": 2, "default": 2, "acme": 6}
        for tenant in pinned:
            flood(engine, tenant=tenant)
        engine.store.reset()
        assert engine.stat("leased_chunks") == 0


def test_a_pin_outlives_its_client_and_a_wrong_reply_counts_for_nothing(caplog):
    def inflate(call, reply):
        return b"\0" + struct.pack("<q", 4) if call == "pin" else None

    with CacheServer(POOL) as server:
        options = {"seal": False, "pack": False}
        with Engine(cache=server.socket, **options) as engine:
            engine.save(prompt(0, 3))
            assert engine.store.pin(prompt(0, 3), 600) == 3 * CHUNK
        with Engine(cache=server.socket, **options) as engine:
            flood(engine)
            assert engine.restore(prompt(0, 3)) == 3
        with Relay(server, inflate) as relay, Engine(cache=relay.socket, **options) as engine:
            assert engine.store.pin(prompt(0, 3), 600) == 0
    assert "not asked for" in caplog.text
