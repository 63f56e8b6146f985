"""A decode store that polls finds what a prefill store writes after its misses."""

import pytest
from cache_server import CacheServer
from hybrid import Hybrid
from redis_server import Server
from tiered import Engine, prompt

from tokenferry import IntegrityError, LayerGroup

GROUPS = [LayerGroup([0]), LayerGroup([1], window=12), LayerGroup([2], state=True)]


@pytest.fixture
def redis(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("r")) as running:
        yield running


def test_the_first_lookup_after_a_flush_hits(redis, key_file, tmp_path):
    with CacheServer(remote=redis.url, disk=tmp_path) as server:
        own, served = {"remote": redis.url}, {"cache": server.socket}
        ways = [(own, own), (own, served), (served, own), (served, served)]
        for seed, (writer, reader) in enumerate(ways):
            for make in (Engine, lambda **options: Hybrid(GROUPS, **options)):
                with (
                    make(key_file=key_file, **writer) as prefill,
                    make(key_file=key_file, **reader) as decode,
                ):
                    for chunks in (0, 2, 4):
                        assert [decode.restore(prompt(seed, 6)) for _ in range(3)] == [chunks] * 3
                        prefill.save(prompt(seed, chunks + 2))
                        assert prefill.store.flush()
                    assert decode.restore(prompt(seed, 6)) == 6


@pytest.mark.parametrize("harm", ["evict", "damage"])
def test_a_failed_load_hides_no_later_value_from_a_store_that_cannot_erase(redis, key_file, harm):
    redis.admin.execute_command("ACL", "SETUSER", "default", "-unlink")
    options = {"remote": redis.url, "key_file": key_file}
    with Engine(**options) as prefill, Engine(**options) as decode:
        prefill.save(prompt(0, 1))
        assert prefill.store.flush()
        (name,) = redis.admin.keys()
        hit = decode.store.lookup(prompt(0, 1))
        redis.admin.delete(name) if harm == "evict" else redis.admin.setrange(
            name, 1000, b"rubbish"
        )
        with pytest.raises(IntegrityError):
            decode.store.load(hit, range(2)).wait()
        if harm == "damage":
            redis.admin.delete(name)
            assert decode.found(prompt(0, 1)) == 0
        prefill.save(prompt(0, 1))
        assert prefill.store.flush()
        assert decode.restore(prompt(0, 1)) == 1
