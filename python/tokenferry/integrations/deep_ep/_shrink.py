"""`enable_shrink`: low-latency calls that go on without a rank, and the mask that says so."""

import time
from dataclasses import dataclass
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from tokenferry._arguments import integer
from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts import ExpertGroup, _Setup
from tokenferry.experts._elastic.membership import Membership
from tokenferry.experts._elastic.view import View
from tokenferry.experts._engine import Engine
from tokenferry.experts._ranks import Ranks, position
from tokenferry.integrations.deep_ep import _checks
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._streams import accelerator, capturing

LONGEST_TIMEOUT_S = 100.0
_RETURN_S = 10.0  # How long a cleaning waits for masked ranks to ask to come back.
_CLEANING = -1  # In place of a rank's number of calls.


@dataclass
class _Progress:
    """Of all buffers of a process group, since ranks may meet a loss in different ones."""

    calls: int = 0
    resume: int = 0


_progresses: WeakKeyDictionary[Membership, _Progress] = WeakKeyDictionary()


class ShrinkingGroups(Groups):
    """Ranks count their calls, and after a loss all go on from the highest count. The calls before
    it are void on the ranks that lack them, and so is the combine of an earlier dispatch."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.rank, self.ranks = position(group)
        self._group, self._made, self._closed = group, {}, False
        self.device, self.hosts = accelerator(), [list(range(self.ranks))]
        self._timeout = min(Ranks(group, torch.device("cpu"), None).timeout, LONGEST_TIMEOUT_S)
        self.to_mask: set[int] = set()
        self._open()

    def can_fix_shapes(self, device: torch.device) -> bool:
        return False

    def by_slot(self, operation: str, x: torch.Tensor, num_experts: int, slots: int) -> Engine:
        self.require_open(operation)
        if capturing(x.device):
            raise InvalidArgument(f"{operation}: a CUDA graph cannot capture enable_shrink=True")
        group = self._elastic(x.device, x.dtype, x.shape[1], num_experts, slots)
        return cast(Engine, _MaskedEngine(self, group, num_experts // self.ranks))

    def abandon(self, why: str) -> None:
        for group in self._made.values():
            assert group._elastic is not None
            if group._elastic.engine is not None:
                group._elastic.engine.abandon(why)

    def masked(self) -> list[int]:
        view = self.membership.view
        return sorted(self.to_mask.union(view.gone if view else ()))

    def run(self, group: ExpertGroup, call: Any, since: View | None = None) -> Any:
        """`call(view)`, or None if it is void. `since` is the view of a combine's dispatch."""
        assert group._elastic is not None
        if self.to_mask or self.membership.usable is None:
            self._recover()
        result = None
        while self._progress.calls >= self._progress.resume and (
            since is None or since is self.membership.view
        ):
            try:
                result = group._elastic.run(call, self.membership.view)
                break
            except PeerLost:
                pass
            self._recover()
        self._progress.calls += 1
        if result is None and not self.masked():
            raise PeerLost("a low-latency call was lost in a recovery, though no rank is masked")
        return result

    def clean(self) -> None:
        self.to_mask.clear()
        while True:
            try:
                if not self.membership.dropped and self._cleaned_with_all():
                    break
            except PeerLost:
                if not self.membership.dropped or self.membership.view is None:
                    raise
            if self.membership.dropped:
                while self._made:
                    self._made.popitem()[1].close()
                self._open()
        self._progress.calls = self._progress.resume = 0

    def _cleaned_with_all(self) -> bool:
        membership = self.membership
        deadline = time.monotonic() + min(self._timeout, _RETURN_S)
        while len(membership.joining()) < len(self.masked()) and time.monotonic() < deadline:
            time.sleep(0.02)
        membership.admits = True
        try:
            return set(membership.recover(_CLEANING).states.values()) == {_CLEANING}
        finally:
            membership.admits = False

    def _recover(self) -> None:
        states = self.membership.recover(self._progress.calls, self.to_mask).states
        self.to_mask.clear()
        if self.rank in states and _CLEANING in states.values():
            self.membership.interrupt("another rank cleans its mask", self.membership.view)
            raise PeerLost("another rank is in low_latency_clean_mask_buffer, which all must call")
        self._progress.resume = max(0, *states.values())

    def _open(self) -> None:
        oldest = self._elastic(self.device, torch.float32, 1, self.ranks, 1)._elastic
        assert oldest is not None
        self.membership: Membership = oldest.membership
        self._progress = _progresses.setdefault(self.membership, _Progress())
        self.membership.admits = False

    def _elastic(
        self, device: torch.device, dtype: torch.dtype, hidden: int, experts: int, slots: int
    ) -> ExpertGroup:
        if (key := (device, dtype, hidden, experts, slots)) not in self._made:
            shape: dict[str, Any] = {"num_experts": experts, "hidden": hidden, "max_tokens": slots}
            shape |= {"top_k": 1, "dtype": dtype, "device": device, "timeout": self._timeout}
            # Not connected before its first call, which may be void on this rank alone.
            setup = _Setup(lazy=bool(self._made), owner=ShrinkingGroups)
            self._made[key] = ExpertGroup(self._group, **shape, elastic=True, _setup=setup)
        return self._made[key]

    def _get(self, operation: str, *sizes: Any, **more: object) -> Engine:
        raise InvalidArgument(f"{operation}: with enable_shrink=True, only low-latency calls work")


@dataclass
class _Route:
    view: View | None
    native: Any
    """None after a void dispatch."""
    wanted: torch.Tensor
    lost: torch.Tensor


@dataclass
class _Outcome:
    planes: list[torch.Tensor]
    route: Any = None
    counts: Any = None
    offsets: Any = None


@dataclass
class _MaskedEngine:
    """What a `SlotHandle` needs of an engine. A call is complete when it returns."""

    owner: ShrinkingGroups
    group: ExpertGroup
    local: int

    def dispatch(
        self, inputs: tuple[Any, ...], fp8: bool, power_of_two: bool, deferred: bool, int8: bool
    ) -> _Outcome:
        x, _, ids, weights = inputs

        def call(view: View) -> _Outcome:
            # The group gives the lost experts to the survivors, behind their own. They get no rows.
            mapped = self.group._mapped(None).native
            lost = torch.isin(ids // self.local, ids.new_tensor(view.gone))
            engine, sent = self.group._native, (x, None, ids.masked_fill(lost, -1), weights)
            got = engine.finish(
                engine.dispatch(sent, fp8, power_of_two, placement_map=mapped, int8=int8)
            )
            route = _Route(view, got.route, ids >= 0, lost)
            return _Outcome(
                got.planes, route, got.counts[: self.local], got.offsets[: self.local + 1]
            )

        if (outcome := self.owner.run(self.group, call)) is not None:
            return cast(_Outcome, outcome)
        kind = torch.int8 if int8 else torch.float8_e4m3fn if fp8 else x.dtype
        scales = weights.new_empty(0, 1 if int8 else -(-x.shape[1] // 128))
        offsets = ids.new_zeros(self.local + 1, dtype=torch.int32)
        planes = [x.new_empty((0, x.shape[1]), dtype=kind), scales]
        return _Outcome(planes, _Route(None, None, ids >= 0, ids >= 0), offsets[1:], offsets)

    def combine(self, route: _Route, planes: tuple[Any, ...], deferred: bool) -> _Outcome:
        def call(_: View) -> torch.Tensor:
            engine = self.group._native
            return engine.finish(engine.combine(route.native, planes)).planes[0]

        rows, lost = self.owner.run(self.group, call, route.view or _NO_VIEW), route.lost
        if rows is None:
            rows, lost = planes[0].new_zeros(len(lost), planes[0].shape[1]), route.wanted
        return _Outcome([rows.masked_fill_(lost, torch.nan)])

    def finish(self, outcome: _Outcome) -> _Outcome:
        return outcome


_NO_VIEW = View(-1, [], [], {})


class MaskCalls:
    """The part of `Buffer` that needs `enable_shrink=True`."""

    _groups: Groups

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Writes 1 for each rank that is masked, and 0 for the others."""
        name = "low_latency_query_mask_buffer"
        groups = self._shrinking(name)
        _checks.tensor(name, "mask_status", mask_status, (groups.ranks,), _checks.IDS)
        masked = groups.masked()
        mask_status.copy_(torch.tensor([rank in masked for rank in range(groups.ranks)]))

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """The next call drops a rank that any rank has masked."""
        name = "low_latency_update_mask_buffer"
        groups, rank = self._shrinking(name), integer(name, "rank_to_mask", rank_to_mask)
        if not 0 <= rank < groups.ranks or (mask and rank == groups.rank):
            raise InvalidArgument(
                f"{name}: rank_to_mask must be another of the {groups.ranks} ranks, got {rank}"
            )
        if not mask:
            groups.to_mask.discard(rank)
            if rank in groups.masked():
                raise InvalidArgument(
                    f"{name}: rank {rank} has been dropped, and comes back only when all ranks call"
                    " low_latency_clean_mask_buffer"
                )
        elif rank not in groups.masked():
            groups.to_mask.add(rank)

    def low_latency_clean_mask_buffer(self) -> None:
        """Collective. Masked ranks that call it too, or have been restarted, come back."""
        self._shrinking("low_latency_clean_mask_buffer").clean()

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """Empty. vLLM zeroes it after a fault, but a recovery makes fresh buffers."""
        _checks.unsupported("get_local_buffer_tensor", size=size, offset=offset)
        return torch.empty(0, dtype=dtype, device=self._shrinking("get_local_buffer_tensor").device)

    def _shrinking(self, operation: str) -> ShrinkingGroups:
        self._groups.require_open(operation)
        if not isinstance(self._groups, ShrinkingGroups):
            raise InvalidArgument(f"{operation}: the buffer must be made with enable_shrink=True")
        return self._groups
