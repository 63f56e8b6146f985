"""Whom the measured rank trades with: the other processes, or a thread of its own process."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeVar

import torch

from tokenferry.bench.ep import RankStage
from tokenferry.bench.layer import Party, Shape
from tokenferry.bench.timing import Stage
from tokenferry.errors import PeerLost
from tokenferry.experts._links import variable
from tokenferry.experts._ranks import Ranks, position

T = TypeVar("T")

_TIMEOUT = 120.0


class ThreadRanks(Ranks):
    """One of the ranks that `meet` made, for a thread of this process."""

    def __init__(self, rank: int, headers: list[bytes], barrier: threading.Barrier) -> None:
        self.rank, self.size, self.timeout, self.link = rank, len(headers), _TIMEOUT, None
        self.has_nccl = False
        self._headers = headers
        self._barrier = barrier

    @staticmethod
    def meet(size: int) -> list["ThreadRanks"]:
        headers, barrier = [b""] * size, threading.Barrier(size, timeout=_TIMEOUT)
        return [ThreadRanks(rank, headers, barrier) for rank in range(size)]

    def gather(self, mine: bytes) -> bytes:
        self._headers[self.rank] = mine
        try:
            self._barrier.wait()
            joined = b"".join(self._headers)
            self._barrier.wait()
        except threading.BrokenBarrierError as error:
            raise PeerLost("ExpertGroup: the other thread did not join", []) from error
        return joined


@dataclass
class Team:
    """Ranks that are processes. Each runs every program itself."""

    shape: Shape
    ranks: Ranks
    own: Party
    stage: Stage

    def run(self, program: Callable[[Party], T]) -> T:
        """Runs `program` on all ranks, and returns this one's result."""
        return program(self.own)


class Loopback(Team):
    """The peer holds half of the experts and has no tokens. So in every call the host link carries
    one rank's rows in each direction, and the two threads' kernels add up to one rank's.

    A real peer would compute on another GPU. This one computes nothing, and holds its rows until
    the measured rank's experts end, or its replies would start early even in a serial layer.
    """

    def __init__(self, shape: Shape, device: torch.device, thread: ThreadPoolExecutor) -> None:
        own_ranks, peer_ranks = ThreadRanks.meet(2)
        with variable("TOKENFERRY_PEER_ACCESS", "0"):
            joining = thread.submit(shape.group, device, peer_ranks)
            group, peer_group = shape.group(device, own_ranks), joining.result()
        x, ids, weights = inputs = shape.inputs(device, 0)
        super().__init__(shape, own_ranks, Party(group, inputs, pace=self._lead), Stage(device))
        self.peer = Party(peer_group, (x[:0], ids[:0], weights[:0]), pace=self._follow)
        self._thread = thread
        self._paces: SimpleQueue[torch.cuda.Event | None] = SimpleQueue()
        self._failed = False

    def run(self, program: Callable[[Party], T]) -> T:
        running = self._thread.submit(self._run_peer, program)
        try:
            result = program(self.own)
        except BaseException as error:
            self._failed = True
            self._paces.put(None)
            self.own.group.close()
            cause = running.exception()
            if isinstance(error, PeerLost) and cause and not isinstance(cause, PeerLost):
                raise cause from None
            raise
        running.result()
        return result

    def _run_peer(self, program: Callable[[Party], object]) -> None:
        try:
            with torch.no_grad():
                program(self.peer)
        except BaseException:
            self.peer.group.close()
            raise

    def _lead(self) -> None:
        on_gpu = self.stage.device.type == "cuda"
        self._paces.put(torch.cuda.current_stream().record_event() if on_gpu else None)

    def _follow(self) -> None:
        event = self._paces.get()
        if self._failed:
            raise PeerLost("bench overlap: the measured rank failed", [0])
        if event is not None:
            torch.cuda.current_stream().wait_event(event)


@contextmanager
def team(shape: Shape, device: torch.device) -> Iterator[Team]:
    """The ranks of the default process group, or a loopback where there is only one."""
    if position(None)[1] > 1:
        stage = RankStage(device)
        ranks = Ranks(stage.network, device, None)
        with shape.group(device, ranks) as group:
            own = Party(group, shape.inputs(device, ranks.rank))
            yield Team(shape, ranks, own, stage)
        return
    with ThreadPoolExecutor(1, initializer=_take_a_stream, initargs=(device,)) as thread:
        loopback = Loopback(shape, device, thread)
        with loopback.own.group, loopback.peer.group:
            yield loopback


def _take_a_stream(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # A real peer's kernels would not queue behind this GPU's matrix products.
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
