"""Lack of memory, and the unused rows of a static batch."""

import subprocess
import sys
import threading
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ep_reference import BACKENDS, check_sum, make_tokens, run_experts
from ep_scenarios import OPTIONS, Layer, assert_names
from ranks import run_ranks

from tokenferry import ExpertGroup, InvalidArgument, KVStore, PeerLost, _native


def transposed(rows):
    return rows.T.contiguous().T


def dispatching(group, x, ids, weights):
    return partial(group.dispatch, transposed(x), ids, weights)


def combining(group, x, ids, weights):
    batch = group.dispatch(x, ids, weights)
    return partial(group.combine, transposed(batch.x), batch)


def applying(group, x, ids, weights):
    return partial(group.apply, x, ids, weights, run_experts, parts=2)


def returning_gradients(group, x, ids, weights):
    batch = group.dispatch(x, ids, weights.float().requires_grad_())
    return batch.weights.sum().backward


def sending_gradients(group, x, ids, weights):
    return group.apply(x.clone().requires_grad_(), ids, weights, run_experts).sum().backward


# A call, and an allocation that it makes at its start.
ALLOCATIONS = [
    (dispatching, "torch.Tensor.contiguous"),
    (combining, "torch.Tensor.contiguous"),
    (applying, "torch.stack"),
    (returning_gradients, "torch.where"),
    (sending_gradients, "torch.Tensor.contiguous"),
]
DOWNLOAD = (dispatching, "tokenferry.experts._torch.device.Device.download")


def rank_zero_lacks_memory(rank, device):
    inputs = make_tokens(rank, 20, **OPTIONS).to(device)
    cases = [(backend, *case) for backend in BACKENDS for case in ALLOCATIONS]
    for backend, prepare, allocation in [*cases, ("torch", *DOWNLOAD)]:
        with ExpertGroup(device=device, backend=backend, timeout=600, **OPTIONS) as group:
            call = prepare(group, *inputs)
            dist.barrier()
            if rank == 0:
                lack = RuntimeError("DefaultCPUAllocator: can't allocate memory")
                with patch(allocation, side_effect=lack), pytest.raises(RuntimeError):
                    call()
                with pytest.raises(PeerLost, match="this rank raised RuntimeError"):
                    group.check()
            else:
                with pytest.raises(PeerLost) as lost:
                    call()
                assert_names(lost.value.ranks, 0, backend)
            dist.barrier()  # Ends long before the group's timeout, with rank 0 still in the group.


def test_a_rank_that_cannot_start_a_call_tells_its_peers(device):
    run_ranks(2, rank_zero_lacks_memory, device)


def rank_zero_is_refused(rank, device):
    tokens = make_tokens(rank, 20, **OPTIONS)
    x, ids, weights = tokens.to(device)
    for backend in BACKENDS:
        with ExpertGroup(device=device, backend=backend, **OPTIONS) as group:
            for bad in (
                {"x": x[:, :5]},
                {"x": None},
                {"x": x.to_sparse()},
                {"topk_ids": ids.to("meta")},
                {"topk_ids": ids.to_sparse()},
                {"topk_ids": ids + 99},
                {"placement": 3},
            ) * (rank == 0):
                given = {"x": x, "topk_ids": ids, "topk_weights": weights} | bad
                with pytest.raises(InvalidArgument):
                    group.apply(**given, experts=run_experts, parts=2)
            check_sum(group.apply(x, ids, weights, run_experts), tokens, exact=False)
            dist.barrier()


def test_refused_arguments_leave_the_group_usable(device):
    run_ranks(2, rank_zero_is_refused, device)


@pytest.fixture
def nan_in_new_tensors():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.usefixtures("nan_in_new_tensors")
def test_unused_rows_are_zeroed_only_where_experts_may_train(device):
    options = OPTIONS | {"max_tokens": 8, "dtype": torch.float32}
    x, ids, weights = make_tokens(0, 3, **options).to(device)
    layer = Layer(device)
    with ExpertGroup(device=device, static=True, **options) as group:
        for outer, inner in ((torch.no_grad,) * 2, (torch.inference_mode, torch.enable_grad)):
            with outer(), inner():
                batch = group.dispatch(x, ids, weights)
            assert batch.x[batch.offsets[-1] :].isnan().all()
        # No input of the dispatch requires a gradient: only the experts train.
        group.apply(x, ids, weights, layer.experts).sum().backward()
    rows = (x[:, None] * layer.scales[ids] + layer.scales[ids]).tanh()
    plain = (rows * weights.masked_fill(ids < 0, 0)[..., None]).sum()
    torch.testing.assert_close(layer.scales.grad, torch.autograd.grad(plain, layer.scales)[0])


def test_any_thread_can_empty_pytorchs_cache():
    with patch("torch.cuda.empty_cache") as empty_cache:
        thread = threading.Thread(target=_native.release_cached_memory)
        thread.start()
        thread.join()
    empty_cache.assert_called_once_with()


def test_the_cache_is_left_alone_once_the_interpreter_exits():
    program = """if True:
        import atexit
        atexit.register(lambda: _native.release_cached_memory())  # The last to run.
        import torch
        from tokenferry import _native
        torch.cuda.empty_cache = lambda: print("emptied")
        _native.release_cached_memory()
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "emptied\n"), done.stderr


@pytest.mark.gpu
def test_a_store_finds_room_when_pytorchs_cache_holds_the_gpu():
    pages = [torch.randn(32, 4, 32, device="cuda")]
    options = {"model": "m", "page_tokens": 4, "chunk_tokens": 8, "capacity": "64MiB"}

    def save():
        with KVStore(pages, backend="native", **options) as store:
            store.save(range(16), range(4)).wait()
            assert store.stats()["saved_chunks"] == 2

    save()  # Loads the kernels, which takes memory too.
    blocks, size = [], 2**30
    while size >= 2**20:
        try:
            blocks.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        except torch.OutOfMemoryError:
            size //= 2
    blocks.clear()
    held = torch.cuda.memory_reserved()
    try:
        save()
        assert torch.cuda.memory_reserved() < held
    finally:
        torch.cuda.empty_cache()
