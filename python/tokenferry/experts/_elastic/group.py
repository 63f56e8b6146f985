"""The part of an `ExpertGroup` that gives it a fresh engine in each epoch."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tokenferry import _native
from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts._batch import Handle
from tokenferry.experts._elastic.meeting import eager_gloo
from tokenferry.experts._elastic.membership import Membership
from tokenferry.experts._engine import Engine
from tokenferry.experts._ranks import Ranks

T = TypeVar("T")


class Elastic:
    """Engines share no buffer, key or connection, so a dropped rank can reach only dead ones.
    `build` is the group's method that makes one.
    """

    def __init__(
        self,
        membership: Membership,
        build: Callable[[Ranks], Engine],
        options: _native.ExpertGroupOptions,
        like: torch.Tensor,
        owner: object,
    ) -> None:
        if options.static_shapes:
            raise InvalidArgument(
                "ExpertGroup: elastic=True excludes static=True, since a graph would replay into"
                " the buffers that a recovery frees"
            )
        self.membership = membership
        self.engine: Engine | None = None
        self._build = weakref.WeakMethod(build)
        self._num_experts, self._timeout = options.num_experts, options.timeout_seconds
        self._queues = like.device.type != "cpu"
        self._view: Any = False  # The engine's. Never None, which a membership's may be.
        self.plain_in: Any = False
        """The view in which a call needs no placement and no wait for the device, or False."""
        self._default: list[list[int]] | None = None
        membership.enter(user := object(), owner)
        membership.add(self)
        self._leave = weakref.finalize(self, membership.leave, user)
        self._leave.atexit = False

    def start(self, lazy: bool) -> None:
        """A loss is left for the first call to raise, since only a group can `recover`."""
        try:
            if self.membership.usable is not None and not lazy:
                self.connect()
        except PeerLost:
            pass
        except BaseException:
            self.close()
            raise

    def connect(self) -> None:
        view, build = self.membership.view, self._build()
        assert view is not None
        assert build is not None
        try:
            with eager_gloo():
                self.engine = build(self.membership.ranks(self._timeout))
        except PeerLost as lost:
            raise self.membership.noted(lost, view) from None
        held = deal(self._num_experts, self.membership.size, view.gone)
        self._view, self._default = view, [held[r] for r in view.members] if view.gone else None
        self.plain_in = False if view.gone or self._queues else view

    def disconnect(self) -> None:
        engine, self.engine, self._view = self.engine, None, False
        self.plain_in = False
        if engine is not None:
            engine.abandon("recover: this rank has left the epoch")
            engine.close()

    def close(self) -> None:
        engine, self.engine, self._view = self.engine, None, False
        self.plain_in = False
        self.membership.remove(self)
        try:
            if engine is not None:
                engine.close()
        finally:
            self._leave()

    def members(self) -> list[int]:
        view = self.membership.view
        return [] if view is None else view.members.copy()

    def local_experts(self) -> list[int]:
        view = self.membership.view
        gone = [] if view is None else view.gone
        return deal(self._num_experts, self.membership.size, gone)[self.membership.rank]

    def recover(self, step: int) -> int:
        self._require_open("recover")
        return int(min(self.membership.recover(step).states.values()))

    def has_engine(self, operation: str) -> bool:
        self._require_open(operation)
        return self.engine is not None

    def check(self) -> None:
        if self.has_engine("check") and self.engine is not None:
            self.run(self.engine.check)
        self.membership.require("check")

    def placement(self, given: Any) -> Any:
        """Before a dispatch: the engine's placement, for one that lists all ranks of the job."""
        if self._view is not self.membership.usable:
            self._require_open("dispatch")
            self.membership.require("dispatch")
            if self.engine is None:  # A recovery connects only the oldest group.
                self.connect()
        if given is None or self._default is None:
            return self._default if given is None else given
        ranks = self.membership.size
        if not (isinstance(given, Sequence) or hasattr(given, "tolist")) or len(given) != ranks:
            raise InvalidArgument(
                f"dispatch: placement must have a list for each of {ranks} ranks, lost or not"
            )
        return [given[rank] for rank in self._view.members]

    def run(self, call: Callable[..., T], *arguments: object) -> T:
        try:
            result = call(*arguments)
            # A stream that waits for a lost rank is let go, and then reads rows that never came.
            if self._queues and self.engine is not None and not isinstance(result, Handle):
                self.engine.check()
        except PeerLost as lost:
            raise self.noted(lost) from None
        return result

    def in_this_epoch(self, finish: Callable[[], T]) -> Callable[[], T]:
        """An earlier engine's error would name other ranks, and start a needless recovery."""
        view = self._view

        def checked() -> T:
            if self.membership.view is not view:
                raise InvalidArgument("wait: the handle is void, since the group has recovered")
            return finish()

        return checked

    def _require_open(self, operation: str) -> None:
        if not self._leave.alive:
            raise InvalidArgument(f"{operation}: the group is closed")

    def noted(self, lost: PeerLost) -> PeerLost:
        view = self.membership.view
        return lost if view is None else self.membership.noted(lost, view)


def deal(experts: int, ranks: int, gone: list[int]) -> list[list[int]]:
    """Each rank's experts. A survivor keeps what it has, and those of a lost rank are appended."""
    runs = (_native.expert_run(experts, ranks, rank) for rank in range(ranks))
    held = [list(range(first, first + length)) for first, length in runs]
    left = list(range(ranks))
    for rank in gone:
        left.remove(rank)
        for expert in held[rank]:
            min((held[other] for other in left), key=len).append(expert)
        held[rank] = []
    return held


def try_link(make_group: Callable[..., Any]) -> None:
    """Sends a word each way between the two ranks of a group."""
    ids, ones = torch.tensor([[0], [1]], device="cpu"), torch.ones(2, 1, device="cpu").float()
    with make_group(num_experts=2, hidden=1, top_k=1, dtype=ones.dtype, device="cpu") as group:
        group.dispatch(ones, ids, ones)
