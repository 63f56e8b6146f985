"""Checksums by which an elastic model notices that ranks have different checkpoints.

No rank reads a whole checkpoint. Each sums the weights that it loads first, and leaves its experts'
sums in the job's store. Whoever reads one of those experts later compares it with its sum.
"""

import json
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from tokenferry.errors import InvalidArgument
from tokenferry.experts._elastic.store import Keys
from tokenferry.integrations.transformers._experts import BaseExperts
from tokenferry.integrations.transformers._rereading import bits

_THREADS = 8


def dense_checksum(model: nn.Module, layers: list[BaseExperts]) -> int:
    """Of all weights but the experts'. A quantiser's own tensor types are left out."""
    experts = tuple(f"{layer.name}." for layer in layers)
    dense = {
        key: [tensor]
        for key, tensor in model.state_dict().items()
        if type(tensor) is torch.Tensor and not key.startswith(experts)
    }
    return zlib.crc32(json.dumps(_checksums(dense)).encode())


class ExpertChecksums:
    def __init__(self, keys: Keys, rank: int, layers: list[BaseExperts]) -> None:
        self._keys, self._rank = keys, rank
        self._own = _checksums(
            {
                _label(layer.name, expert): layer.weights_of(expert)
                for layer in layers
                for expert in layer.own
            }
        )
        self._known: dict[int, dict[str, int]] = {}

    def publish(self, gone: Iterable[int]) -> None:
        """Before the first call. The keys of ranks that are `gone` may be an earlier model's."""
        self._keys.set(_key(self._rank), json.dumps(self._own).encode())
        for rank in gone:
            self._keys.delete(_key(rank))

    def check_own(self) -> None:
        """For a rank that joins."""
        self._compare(self._own, [self._rank])

    def check(
        self, name: str, experts: Mapping[int, list[torch.Tensor]], first_lists: list[list[int]]
    ) -> None:
        """For `experts` that were read for the layer `name`."""
        found = _checksums({_label(name, expert): one for expert, one in experts.items()})
        self._compare(found, [r for r, held in enumerate(first_lists) if experts.keys() & held])

    def _compare(self, found: dict[str, int], first_owners: list[int]) -> None:
        for rank in first_owners:
            if rank not in self._known:
                self._known[rank] = json.loads(self._keys.get(_key(rank)) or b"{}")
            for label, checksum in found.items():
                if self._known[rank].get(label, checksum) != checksum:
                    raise InvalidArgument(
                        "load_spread: each rank must load the checkpoint that the others have, but"
                        f" {label} differs from what rank {rank} loaded at the start"
                    )


def _checksums(weights: Mapping[str, list[torch.Tensor]]) -> dict[str, int]:
    def checksum(tensors: list[torch.Tensor]) -> int:
        value = 0
        for tensor in tensors:
            value = zlib.crc32(bits(tensor).numpy().data, value)
        return value

    with ThreadPoolExecutor(_THREADS) as pool:
        return dict(zip(weights, pool.map(checksum, weights.values()), strict=True))


def _label(name: str, expert: int) -> str:
    return f"expert {expert} of {name}"


def _key(rank: int) -> str:
    return f"checksums-{rank}"
