"""The best layer-wise restore that plain PyTorch allows, from KV that is stored as it is."""

import mmap
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from tokenferry.bench.cache import Cache, words
from tokenferry.errors import Error

# Whole layers, so that the link stays busy while a scatter waits for attention to free some SMs.
STAGED_LAYERS = 2

# Starts a restore, and returns its `wait_layer`, which must be called for each layer in turn.
Start = Callable[[], Callable[[int], object]]


@contextmanager
def pipeline(cache: Cache) -> Iterator[Start]:
    """Holds the cache's contents in host memory until the block ends."""
    host: list[torch.Tensor] = []
    with ExitStack() as stack:
        stack.callback(host.clear)
        for content in map(words, cache.contents()):
            host.append(_host_like(content, stack).copy_(content))
        del content
        # The cached pages are a permutation, so the scatter can be PyTorch's faster gather.
        order = cache.device_ids.argsort()
        targets = [words(tensor)[: len(order)] for tensor in cache.tensors]
        make = _on_gpu if cache.device.type == "cuda" else _on_cpu
        yield make(host, targets, order, cache.shape.tensors)


def _on_cpu(
    host: list[torch.Tensor], targets: list[torch.Tensor], order: torch.Tensor, per_layer: int
) -> Start:
    """One copy on all cores, just in time. A thread beside the model would only take its cores."""

    def wait_layer(layer: int) -> None:
        for index in range(layer * per_layer, (layer + 1) * per_layer):
            torch.index_select(host[index], 0, order, out=targets[index])

    return lambda: wait_layer


def _on_gpu(
    host: list[torch.Tensor], targets: list[torch.Tensor], order: torch.Tensor, per_layer: int
) -> Start:
    """One stream does nothing but copy whole tensors; an urgent second one scatters them."""
    device = order.device
    copier, scatterer = torch.cuda.Stream(device), torch.cuda.Stream(device, priority=-1)
    ring = [torch.empty_like(targets[0]) for _ in range(STAGED_LAYERS * per_layer)]
    copied, placed = ([torch.cuda.Event() for _ in host] for _ in range(2))

    def start() -> Callable[[int], object]:
        model = torch.cuda.current_stream(device)
        copier.wait_stream(model)
        for index, (source, target) in enumerate(zip(host, targets, strict=True)):
            slot = ring[index % len(ring)]
            with torch.cuda.stream(copier):
                if index >= len(ring):
                    copier.wait_event(placed[index - len(ring)])
                slot.copy_(source, non_blocking=True)
                copied[index].record(copier)
            with torch.cuda.stream(scatterer):
                scatterer.wait_event(copied[index])
                torch.index_select(slot, 0, order, out=target)
                placed[index].record(scatterer)
        return lambda layer: model.wait_event(placed[(layer + 1) * per_layer - 1])

    return start


def _host_like(tensor: torch.Tensor, stack: ExitStack) -> torch.Tensor:
    """Huge pages, pinned for a GPU until `stack` closes.

    `pin_memory=True` would round each size up to a power of two, and keep the memory when freed.
    """
    memory = mmap.mmap(-1, tensor.nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # A kernel may lack huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    host = torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape).zero_()
    if tensor.is_cuda:
        runtime, device = torch.cuda.cudart(), tensor.device
        if status := int(runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 0)):
            raise Error(f"bench ttft: cannot pin {host.nbytes} bytes: CUDA error {status}")

        @stack.callback
        def unpin() -> None:
            torch.cuda.synchronize(device)
            runtime.cudaHostUnregister(host.data_ptr())

    return host
