"""The back end that carries bytes between hosts, and the test hosts themselves."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import own_hosts, run_ranks
from usage import open_files

from tokenferry import PeerLost
from tokenferry.experts._ranks import Ranks


def connected(group=None, timeout=60):
    ranks = Ranks(group, torch.device("cpu"), timeout)
    assert ranks.link is None
    assert ranks.connect() is None
    return ranks


def part(sender, receiver, size):
    seeded = torch.Generator().manual_seed(100 * size + 10 * sender + receiver)
    return torch.randint(256, (size,), dtype=torch.uint8, generator=seeded)


def trade(ranks, sizes=(1000, 3)):
    """Has two all-to-alls under way at once, each with several parts for every peer."""
    parts = [(peer, size) for peer in range(ranks.size) if peer != ranks.rank for size in sizes]
    expected = []
    for extra in range(2):
        sends = [(peer, part(ranks.rank, peer, size + extra)) for peer, size in parts]
        receives = [(peer, torch.zeros(size + extra, dtype=torch.uint8)) for peer, size in parts]
        ranks.link.start(sends, receives, 0)
        expected += receives
    for _ in range(2):
        ranks.link.finish()
    for peer, got in expected:
        assert torch.equal(got, part(peer, ranks.rank, len(got)))


def _a_subgroup_has_a_link_of_its_own(rank):
    pair = dist.new_group([0, 2])
    if rank != 1:
        files = open_files()
        ranks = connected(pair)
        trade(ranks)
        dist.barrier(pair)
        ranks.disconnect()
        assert open_files() == files
    dist.barrier(dist.new_group())  # The program's next group still has one name on all ranks.


def _bytes_cross_the_shaped_link(rank):
    hosts, ranks, size = own_hosts(), connected(), 500_000
    with hosts.capture(rank) as frames:
        before = hosts.sent_bytes()[rank]
        start = time.monotonic()
        dist.barrier()
        trade(ranks, [size])
        dist.barrier()
        assert time.monotonic() - start > 3 * size / 12.5e6  # Less the bucket's burst.
    assert 4 * size <= hosts.sent_bytes()[rank] - before < 6 * size
    assert part(rank, (rank + 1) % 3, size)[:16].numpy().tobytes() in frames
    ranks.disconnect()


def _a_rank_that_leaves_is_named_at_once(rank):
    ranks, start = connected(), time.monotonic()
    dist.barrier()  # Until the others have connected too.
    if rank == 2:
        ranks.disconnect()
    else:
        with pytest.raises(PeerLost, match="rank 2 exited or left") as lost:
            trade(ranks)
        assert lost.value.ranks == [2]
        assert time.monotonic() - start < 30
    dist.barrier()
    ranks.disconnect()


def _a_cut_link_ends_at_the_timeout(rank):
    ranks = connected(timeout=2)
    dist.barrier()
    time.sleep(0.3)  # Until every rank has left the barrier.
    own_hosts().cut(2)
    with pytest.raises(PeerLost, match="did not answer within 2 s") as lost:
        trade(ranks)
    return lost.value.ranks


def _all_of_them(rank):
    _a_subgroup_has_a_link_of_its_own(rank)
    _bytes_cross_the_shaped_link(rank)
    _a_rank_that_leaves_is_named_at_once(rank)
    return _a_cut_link_ends_at_the_timeout(rank)


def test_links_between_three_hosts():
    assert run_ranks(3, _all_of_them, hosts=[1, 1, 1], rate="100mbit") == [[2], [2], [0, 1]]
