import contextlib

import pytest
import torch
from vllm_hybrid_replay import HybridReplay
from vllm_replay import Replay


@pytest.fixture(params=["native", pytest.param("torch", marks=pytest.mark.slow)])
def backend(request):
    return request.param


@pytest.fixture
def cpu_replay():
    """Makes replayed engines, hybrid ones if `kinds` is given, and closes them after the test."""
    with contextlib.ExitStack() as stack:
        # The model's tensors are tiny, and PyTorch's idle threads would spin in the store's way.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)

        def make(kinds=None, device="cpu", **options):
            engine = HybridReplay(device, kinds, **options) if kinds else Replay(device, **options)
            return stack.enter_context(contextlib.closing(engine))

        yield make


@pytest.fixture
def replay(device, kv_backend, cpu_replay):
    """The same, on each device and with each back end."""
    return lambda kinds=None, **options: cpu_replay(kinds, device, **options)
