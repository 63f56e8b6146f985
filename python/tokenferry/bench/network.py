"""A round trip between two hosts of one rank each, beside the network's floor and MPI."""

import ctypes
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from tokenferry import _native
from tokenferry.bench import ep_baselines
from tokenferry.bench.ep import Inputs, RankStage, Shape, check_round_trip, round_trip
from tokenferry.bench.timing import Timing
from tokenferry.credentials import Credentials
from tokenferry.experts import ExpertGroup
from tokenferry.experts._links import variable

_CPU = torch.device("cpu")
_MOST_STATIC_TOKENS = 128


@contextmanager
def bare_connection(address: str) -> Iterator[socket.socket]:
    """Between the two ranks. Rank 0 listens at `address`."""
    with ExitStack() as stack:
        port = torch.zeros(1, dtype=torch.int32)
        if dist.get_rank() == 0:
            listener = stack.enter_context(socket.create_server((address, 0)))
            port[0] = listener.getsockname()[1]
        dist.broadcast(port, 0)
        first = dist.get_rank() == 0
        made = listener.accept()[0] if first else socket.create_connection((address, int(port)))
        connection = stack.enter_context(made)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        yield connection


def _swap(connection: socket.socket, out: memoryview, landing: memoryview) -> None:
    while out or landing:
        if out:
            with suppress(BlockingIOError):
                out = out[connection.send(out) :]
        try:
            landing = landing[connection.recv_into(landing) if landing else 0 :]
        except BlockingIOError:
            os.sched_yield()


def _floor(alone: ExpertGroup, connection: socket.socket, inputs: Inputs) -> Callable[[], None]:
    """A round trip on one rank, and two bare TCP swaps of a row for each token."""
    out, landing = (memoryview(bytearray(b"\1") * inputs[0].nbytes) for _ in range(2))

    def run() -> None:
        round_trip(alone, inputs)
        _swap(connection, out, landing)
        _swap(connection, landing, out)

    return run


class NetworkBench:
    """Making it and measuring are collective."""

    def __init__(
        self, stack: ExitStack, shape: Shape, most_tokens: int, address: str, proof: Credentials
    ) -> None:
        self._stage, self._shape = RankStage(_CPU), shape
        self._connection = stack.enter_context(bare_connection(address))
        own, _ = dist.new_subgroups(1)
        sizes = {"num_experts": shape.experts, "hidden": shape.hidden, "top_k": shape.top_k}
        self._alone = stack.enter_context(
            ExpertGroup(own, device=_CPU, max_tokens=most_tokens, **sizes)  # type: ignore[arg-type]
        )

        def group(transport: str, tokens: int = most_tokens, **options: Any) -> ExpertGroup:
            with variable("TOKENFERRY_TRANSPORT", transport):
                return stack.enter_context(shape.group(self._stage, tokens, **options))

        self._groups = {
            "tokenferry": group("ucx"),
            "sealed": group("ucx", credentials=proof),
            "static": group("ucx", _MOST_STATIC_TOKENS, static=True),
            "over_gloo": group("collective"),
        }

    def round_trips(self, tokens: int, seconds: float, mpi: Any) -> dict[str, Timing]:
        """`mpi` is a communicator of the same two ranks."""
        inputs = self._shape.inputs(tokens, _CPU)
        trips: dict[str, Callable[[], object]] = {}
        trips["floor"] = _floor(self._alone, self._connection, inputs)
        for name, group in self._groups.items():
            if name != "static" or tokens <= _MOST_STATIC_TOKENS:
                check_round_trip(name, round_trip(group, inputs), inputs[0])
                trips[name] = partial(round_trip, group, inputs)
        trips["mpi"] = ep_baselines.bare_alltoallv(
            mpi, inputs[1], self._shape.experts, inputs[0][0].nbytes
        )
        return self._stage.compare(trips, seconds)

    def beside_the_gil(self, tokens: int, turns: int) -> dict[str, float]:
        """Seconds until the rows of a dispatch with `wait=False` have arrived, while the caller
        sleeps without the GIL, and with it."""
        group, inputs = self._groups["tokenferry"], self._shape.inputs(tokens, _CPU)
        engine = group._native
        assert isinstance(engine, _native.ExpertGroup)
        (whole,) = self._stage.slowest([self._stage.once(partial(group.dispatch, *inputs))])
        sleeps = {"alone": ctypes.CDLL(None).usleep, "gil_held": ctypes.PyDLL(None).usleep}
        samples: dict[str, list[float]] = {name: [] for name in sleeps}
        for _ in range(turns):
            for name, sleep in sleeps.items():
                self._stage.line_up()
                start = time.monotonic()
                handle = group.dispatch(*inputs, wait=False)
                sleep(int(3e6 * whole))
                handle.wait()
                samples[name].append(engine.flights()[-1][1] - start)
        return {name: statistics.median(self._stage.slowest(own)) for name, own in samples.items()}
