"""A tenant's quota of the pool and of the rate of transfers."""

import time

import pytest
import torch
from tiered import CHUNK, Engine, prompt

from tokenferry import InvalidArgument, Quota

pytestmark = pytest.mark.usefixtures("kv_backend")

RAW_CHUNK = 3 * CHUNK * 128 * 2


@pytest.mark.parametrize("tiered", [False, True])
def test_a_tenant_at_its_quota_evicts_only_its_own(device, tmp_path, key_file, tiered):
    options = {"disk": tmp_path, "key_file": key_file} if tiered else {}
    quotas = {"greedy": Quota(pool=int(6.5 * RAW_CHUNK)), "barred": Quota(pool=0)}
    with Engine(device, pool=12, pack=False, quotas=quotas, **options) as engine:
        engine.save(prompt(0, 5))
        for seed in range(1, 10):
            engine.save(prompt(seed, 3), tenant="greedy")
            engine.save(prompt(seed, 1), tenant="barred")
            assert engine.store.flush()
            assert engine.restore(prompt(seed, 3), tenant="greedy") == 3
        assert engine.restore(prompt(8, 3), tenant="greedy") == 3
        assert engine.restore(prompt(1, 3), tenant="greedy") == 3 * tiered
        assert engine.restore(prompt(1, 1), tenant="barred") == tiered
        assert engine.stat("chunks") == 5 + 6
        assert engine.restore(prompt(0, 5)) == 5
        assert engine.store.stats().get("disk_loaded_chunks", 0) == 4 * tiered
        engine.store.reset()
        engine.save(prompt(0, 9), tenant="greedy")
        assert engine.stat("chunks") == 6


def test_a_tenant_over_its_rate_waits_and_holds_nobody_up(device):
    with Engine(device, quotas={"slow": Quota(rate=1)}) as engine:
        engine.save(prompt(0, 2), tenant="slow")
        waiting = [engine.start_save(prompt(seed, 2), 4 * seed, tenant="slow") for seed in (1, 2)]
        engine.save(prompt(3, 2), 12)
        assert engine.restore(prompt(3, 2), 12) == 2
        assert not any(transfer.done() for transfer in waiting)
        waiting[0].cancel()
        engine.store.rebind(list(engine.bits.view(torch.bfloat16)))  # It does not wait for hours.
        assert [engine.restore(prompt(seed, 2)) for seed in (1, 2)] == [0, 0]
        assert [engine.found(prompt(seed, 2), tenant="slow") for seed in (1, 2)] == [0, 2]


def test_transfers_take_at_least_their_bytes_over_the_rate():
    start = time.monotonic()
    with Engine(quotas={"default": Quota(rate=40 * RAW_CHUNK)}) as engine:
        engine.save(prompt(0, 4))
        assert sum(engine.restore(prompt(0, 4)) for _ in range(3)) == 12
    assert time.monotonic() - start >= 12 / 40


@pytest.mark.parametrize(
    "quotas",
    [[], {"a": 5}, {1: Quota()}, {"a": Quota(pool=-1)}, {"a": Quota(rate=0)}, {"a": Quota("x")}],
)
def test_a_bad_quota_is_refused(quotas):
    with pytest.raises(InvalidArgument, match="quota"):
        Engine(quotas=quotas)
