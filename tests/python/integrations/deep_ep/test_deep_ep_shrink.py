"""`enable_shrink` and the mask calls, as vLLM's fault tolerance makes them."""

import pytest
import torch
import torch.distributed as dist
from elastic_job import Job, strike

from tokenferry import InvalidArgument, PeerLost
from tokenferry.experts._elastic.group import Elastic
from tokenferry.integrations.deep_ep import Buffer

IDS = torch.tensor([[0, 1], [2, 3], [4, 5], [1, 4], [-1, 3], [-1, -1]])


def make():
    return Buffer(dist.group.WORLD, low_latency_mode=True, enable_shrink=True)


def layer(buffer, meanwhile=lambda: None):
    """Expert e multiplies by e + 1. Returns the tokens that are NaN, and checks the others."""
    x, weights = torch.randn(6, 128), torch.rand(6, 2)
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, IDS, 8, 6, use_fp8=False, return_recv_hook=True
    )
    hook()
    meanwhile()
    factors = torch.tensor([1.0, 2.0]) + 2 * buffer.rank
    y = buffer.low_latency_combine(rows * factors[:, None, None], IDS, weights, handle)[0]
    lost = y.isnan().all(1)
    torch.testing.assert_close(y[~lost], (x * (weights * (IDS + 1)).sum(1, keepdim=True))[~lost])
    return lost.nonzero().flatten().tolist()


def mask(buffer):
    status = torch.zeros(buffer.group_size, dtype=torch.int32)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


def clean(buffer):
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()


def loses_ranks(rank):
    buffer = make()
    assert (layer(buffer), mask(buffer)) == ([], [0, 0, 0])

    if rank == 2:  # Masked by the others, and told so.
        with pytest.raises(PeerLost, match="this rank was dropped"):
            layer(buffer)
    else:
        buffer.low_latency_update_mask_buffer(2, True)
        assert (layer(buffer), mask(buffer)) == ([2, 3], [0, 0, 1])
        with pytest.raises(InvalidArgument, match="comes back only when"):
            buffer.low_latency_update_mask_buffer(2, False)
    clean(buffer)
    assert (layer(buffer), mask(buffer)) == ([], [0, 0, 0])

    in_mid_layer = layer(buffer, lambda: rank == 0 and strike("kill"))
    assert (in_mid_layer, mask(buffer)) == ([0, 1, 2, 3, 4], [1, 0, 0])
    return layer(buffer)


def test_the_tokens_of_a_masked_ranks_experts_are_nan_and_the_others_right():
    with Job(3) as job:
        job.start(loses_ranks)
        assert job.result(1) == job.result(2) == [0, 3]


def has_two_buffers(rank):
    """Rank 0 lacks the last result of one buffer, and rank 1 meets the loss in the other."""
    first, second = make(), make()
    assert layer(first) == layer(first) == layer(second) == []
    run = Elastic.run

    def lose_the_result(self, *arguments):
        Elastic.run = run
        run(self, *arguments)
        self.membership.interrupt("a rank was lost", self.membership.view)
        raise PeerLost("a rank was lost")

    if rank == 2:
        layer(first)
        strike("kill")
    layer(first, lambda: rank == 0 and setattr(Elastic, "run", lose_the_result))
    return layer(second), layer(first)


def test_two_buffers_go_on_from_the_same_call():
    with Job(3) as job:
        job.start(has_two_buffers)
        assert job.result(0) == job.result(1) == ([2, 3], [2, 3])


def test_refusals():
    with pytest.raises(InvalidArgument, match="must be made with enable_shrink"):
        Buffer(None).low_latency_clean_mask_buffer()
    buffer = Buffer(None, enable_shrink=True)
    with pytest.raises(InvalidArgument, match="must be another"):
        buffer.low_latency_update_mask_buffer(0, True)
    counts, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(IDS, 6)
    with pytest.raises(InvalidArgument, match="only low-latency calls"):
        buffer.dispatch(torch.ones(6, 8), None, counts, None, in_rank, per_expert)
    buffer.destroy()
