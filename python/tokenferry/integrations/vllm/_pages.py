"""vLLM's KV tensors as a store's pages, whatever their order in memory."""

import re
from collections.abc import Callable, Mapping

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._options import OPERATION

BROADCAST_BYTES = 32 * 2**20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Pages:
    """`layers` has a tensor for each layer that owns KV, in the model's order, with the scheduler's
    blocks along dimension 0. `index` finds a layer by name, also one that reads another's KV."""

    def __init__(self, caches: Mapping[str, torch.Tensor], blocks: int) -> None:
        self.layers: list[torch.Tensor] = []
        self.index: dict[str, int] = {}
        owners: dict[int, int] = {}
        for name in sorted(caches, key=_by_numbers):
            cache = caches[name]
            if not isinstance(cache, torch.Tensor) or cache.ndim < 2 or len(cache) % blocks:
                got = list(cache.shape) if isinstance(cache, torch.Tensor) else type(cache).__name__
                raise InvalidArgument(
                    f"{OPERATION}: a layer's KV must be a tensor with its {blocks} blocks along"
                    f" dimension 0, got {got} for {name}"
                )
            self.index[name] = owners.setdefault(cache.data_ptr(), len(self.layers))
            if self.index[name] == len(self.layers):
                # A kernel may see each of the scheduler's blocks as several smaller ones.
                self.layers.append(cache.unflatten(0, (blocks, -1)))

    def share(
        self, ids: list[int], broadcast: Callable[[torch.Tensor], object], source: bool
    ) -> None:
        """Copies pages from the source rank to the others, in batches that bound the memory."""
        on_device = torch.tensor(ids).to(self.layers[0].device, non_blocking=True)
        for layer in self.layers:
            bits = layer.view(_INTEGERS[layer.element_size()])  # 8-bit floats cannot be indexed.
            for part in on_device.split(max(1, BROADCAST_BYTES // bits[0].nbytes)):
                buffer = bits.new_empty((len(part), *bits.shape[1:]))
                if source:
                    torch.index_select(bits, 0, part, out=buffer)
                broadcast(buffer.view(torch.uint8))
                if not source:
                    bits.index_copy_(0, part, buffer)


def _by_numbers(name: str) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\d+", name)], name
