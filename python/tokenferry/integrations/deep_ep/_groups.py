"""The expert groups behind a Buffer, made as needed, since only its calls tell the shapes."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry._backends import choose_backend
from tokenferry.errors import InvalidArgument
from tokenferry.experts import ExpertGroup, _Setup
from tokenferry.experts._engine import Engine
from tokenferry.experts._ranks import position
from tokenferry.integrations.deep_ep._streams import accelerator, capturing

# A limit only: no memory is sized by it.
_MOST_TOKENS = 1 << 24
MOST_DESTINATIONS = 32


@cache
def _is_native(device: torch.device) -> bool:
    return choose_backend("Buffer", "auto", device) == "native"


def _on_ucx(engine: Engine) -> bool:
    return isinstance(engine, _native.ExpertGroup) and engine.ucx_link() is not None


class Groups:
    """Making one is collective, which works because all ranks make the same calls."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.ranks = position(group)
        self._group = group
        self._made: dict[tuple[object, ...], ExpertGroup] = {}
        self._closed = False
        self.device = accelerator()
        first = self.for_counts("Buffer", self.device)
        self.hosts: list[list[int]] = first.hosts()
        # None until a call needs to know: a static group may take UCX where this one keeps NCCL.
        self._static_on_ucx: bool | None = True if _on_ucx(first) else None

    def for_counts(self, operation: str, device: torch.device) -> Engine:
        """Takes single words to ranks."""
        return self._get(operation, device, torch.float32, 1, self.ranks, 1, _MOST_TOKENS)

    def by_rank(
        self, operation: str, device: torch.device, dtype: torch.dtype, hidden: int
    ) -> Engine:
        """Each rank is one expert, so a token arrives once on a rank."""
        destinations = min(self.ranks, MOST_DESTINATIONS)
        return self._get(operation, device, dtype, hidden, self.ranks, destinations, _MOST_TOKENS)

    def for_rows(
        self,
        operation: str,
        x: torch.Tensor,
        num_experts: int,
        top_k: int,
        tokens: int | None = None,
        **more: Any,
    ) -> Engine:
        """`more` is for `ExpertGroup`. Quantised rows come back in BF16."""
        dtype = torch.bfloat16 if x.dtype.itemsize == 1 else x.dtype
        sizes = (x.shape[1], num_experts, top_k, tokens or _MOST_TOKENS)
        return self._get(operation, x.device, dtype, *sizes, 0, **more)

    def can_fix_shapes(self, device: torch.device) -> bool:
        """Collective. Between hosts, the first call may make a static group to find out."""
        if len(self.hosts) == 1 or not _is_native(device):
            return _is_native(device)
        if self._static_on_ucx is None and not capturing(device):
            sizes: dict[str, Any] = {"num_experts": self.ranks, "hidden": 8, "top_k": 1}
            try:
                with ExpertGroup(
                    self._group, device=device, static=True, max_tokens=1, _setup=_Setup(), **sizes
                ) as trial:
                    self._static_on_ucx = _on_ucx(trial._native)
            except InvalidArgument:  # On GPUs, all ranks refuse it unless all have UCX.
                self._static_on_ucx = False
        return bool(self._static_on_ucx)

    def padded(
        self, operation: str, x: torch.Tensor, num_experts: int, top_k: int, tokens: int
    ) -> _native.ExpertGroup | None:
        """Each expert has a row for every token of every rank. None where the engine cannot."""
        if not self.can_fix_shapes(x.device) or top_k > MOST_DESTINATIONS:
            return None
        sizes = (x.shape[1], num_experts, top_k, tokens, self.ranks * tokens)
        native = self._get(operation, x.device, x.dtype, *sizes)
        assert isinstance(native, _native.ExpertGroup)
        return native

    def by_slot(self, operation: str, x: torch.Tensor, num_experts: int, slots: int) -> Engine:
        """Each of up to `slots` rows goes to one expert."""
        return self._get(operation, x.device, x.dtype, x.shape[1], num_experts, 1, slots)

    def check(self) -> None:
        self.require_open("check")
        for group in self._made.values():
            group.check()

    def abandon(self, why: str) -> None:
        """Ends all groups, since a call may use several, and the peers may wait in any."""
        for group in self._made.values():
            group._native.abandon(why)

    def close(self) -> None:
        self._closed = True
        while self._made:
            self._made.popitem()[1].close()

    def require_open(self, operation: str) -> None:
        if self._closed:
            raise InvalidArgument(f"{operation}: the buffer is destroyed")

    def _get(
        self,
        operation: str,
        device: torch.device,
        dtype: torch.dtype,
        hidden: int,
        num_experts: int,
        top_k: int,
        max_tokens: int,
        expert_rows: int = 0,
        **more: object,
    ) -> Engine:
        self.require_open(operation)
        options: dict[str, Any] = {
            "device": device,
            "dtype": dtype,
            "hidden": hidden,
            "num_experts": num_experts,
            "top_k": top_k,
            "max_tokens": max_tokens,
            "static": expert_rows > 0,
            "invariant": expert_rows > 0,  # Rows return singly, to be weighted at home.
            "_setup": _Setup(expert_rows=expert_rows),
        } | more
        key = tuple(options.items())
        if capturing(device) and not (options["static"] and key in self._made):
            raise InvalidArgument(
                f"{operation}: a CUDA graph can capture only low-latency calls, or those with"
                " do_cpu_sync=False, on one host or over UCX, after one with the same sizes has run"
                " outside it"
            )
        if key not in self._made:
            self._made[key] = ExpertGroup(self._group, **options)
        return self._made[key]._native
