"""Starts and finishes calls, as `_native.ExpertGroup` does."""

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenferry import _ascend, _native
from tokenferry.errors import InvalidArgument
from tokenferry.experts import _choices
from tokenferry.experts._ranks import Ranks
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.experts._torch.call_queue import CallQueue, Job
from tokenferry.experts._torch.device import Device, blank
from tokenferry.experts._torch.exchange import Exchange, Inputs, Received
from tokenferry.experts._torch.rows import SCALED_RUN, Quantise, Route, Rows
from tokenferry.experts._torch.transports import DeviceTransport

Outline = tuple[Tensor, Sequence[int]]


@dataclass(slots=True)
class Outcome:
    planes: list[Tensor]
    route: Route
    weights: Any = None
    offsets: Any = None
    counts: Any = None
    slots: Any = None


@dataclass(eq=False)
class Call:
    pending: _native.PendingCall
    job: Job
    complete: Callable[[Received], Outcome]
    """The last step, on the caller's stream."""


class TorchGroup:
    def __init__(
        self,
        options: _native.ExpertGroupOptions,
        tuning: _native.Tuning,
        like: Tensor,
        ranks: Ranks,
        offload: bool | None,
    ) -> None:
        """`offload` overrules whether HCCL is asked for the CCU."""
        _refuse_what_it_lacks(options, like)
        self._hidden = options.hidden
        self._device = device = Device(like.device, options.timeout_seconds)
        self._rows = Rows(device, options.hidden)
        transport = ranks.carry_rows_apart()
        self._through_host = transport == "gloo" and ranks.size > 1
        self._router = _native.Router(
            options,
            tuning,
            blank(like.dtype),
            ranks,
            str(like.device),
            self._through_host,
            self._rows.tile_terms,
        )
        self._exchange = exchange = Exchange(self._router, ranks, device, self._rows)
        try:
            if transport == "hccl" and offload is None:
                setting = _choices.setting_for(ranks, self.hosts(), options, like)
                offload = _choices.offloads(ranks, setting, like.device)
            if transport != "gloo":
                sealed = options.credentials is not None
                exchange.carry_on(DeviceTransport(ranks, device, transport, bool(offload)), sealed)
                self._through_host = sealed and len(self.hosts()) > 1
        except BaseException:
            exchange.close(broken=True)
            raise
        self._router.join()
        self._queue = CallQueue(
            ranks.rank, ranks.size == 1, exchange.cancel, exchange.leave, self._device.enter
        )
        self._closing = weakref.finalize(self, self._queue.close)
        self._closing.atexit = False  # tokenferry.experts closes it then, and not in a fork.
        self._open: weakref.WeakSet[Call] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._in_call = False

    def dispatch(
        self,
        inputs: tuple[Any, ...],
        fp8: bool = False,
        power_of_two: bool = False,
        with_slots: bool = False,
        zeroes_tail: bool = False,
        parts: int = 1,
        placement_map: _native.PlacementMap | None = None,
        deferred: bool = False,
        int8: bool = False,
    ) -> Call:
        """`zeroes_tail` is for batches with fixed shapes, and these have no tail."""
        x, scales, ids, weights = inputs
        device, outline = self._device, partial(self._outline, "dispatch")
        with self._starting("dispatch"):
            if fp8 and not device.has_fp8():
                raise InvalidArgument(f"dispatch: wire_dtype needs FP8, which {device.place} lacks")
            pending = self._router.dispatch(
                outline("x", x),
                None if scales is None else outline("x's scales", scales),
                outline("topk_ids", ids),
                outline("topk_weights", weights),
                fp8,
                parts,
                placement_map,
                int8,
            )
            with AbandonOnFailure(self, "dispatch"):
                choices: Any = (device.download(ids), device.download(weights.detach()))
                load = Inputs(
                    pending, [t.detach() for t in (x, scales) if t is not None], device.mark()
                )
                if not (deferred and device.queues):
                    # The host must wait for the ids anyway, so a bad one can stop the call here.
                    device.reach(load.ready)
                    self._router.route(pending, *choices)
                    self._router.check_ids(pending)
                    choices = None
                quantise: Quantise | None = None
                kinds = [(x.dtype, self._hidden)]
                if fp8:
                    runs = -(-self._hidden // SCALED_RUN)
                    kinds = [(torch.float8_e4m3fn, self._hidden), (torch.float32, runs)]
                    quantise = partial(self._rows.quantise, power_of_two=power_of_two)
                elif int8:
                    kinds = [(torch.int8, self._hidden), (torch.float32, 1)]
                    quantise = self._rows.quantise_to_int8
                quantise = quantise if scales is None else None
                work = partial(self._exchange.dispatch, load, choices, quantise)
                return self._send(load, work, partial(self._batch, kinds, with_slots))

    def scatter(
        self,
        route: Route,
        planes: tuple[Any, ...],
        weighted: bool = False,
        extra: Any = None,
        any_rows: bool = False,
        deferred: bool = False,
    ) -> Call:
        with self._starting("dispatch"):
            load = self._follow(False, route, planes, weighted, extra, any_rows)
            kinds = [(plane.dtype, plane.shape[1]) for plane in planes]
            others = None if extra is None else extra.detach()

            def complete(arrived: Received) -> Outcome:
                out = Outcome([], route)
                for pool, kind in zip(arrived.pools, kinds, strict=True):
                    if weighted and not out.planes:
                        rows, out.weights = self._rows.weigh(route, pool, others)
                    else:
                        rows = self._rows.spread(route, pool, *kind)
                    out.planes.append(rows)
                return out

            return self._send(load, partial(self._exchange.scatter, load, route), complete)

    def combine(
        self,
        route: Route,
        planes: tuple[Any, ...],
        weighted: bool = False,
        extra: Any = None,
        any_rows: bool = False,
        deferred: bool = False,
    ) -> Call:
        with self._starting("combine"):
            load = self._follow(True, route, planes, weighted, extra, any_rows)

            def complete(arrived: Received) -> Outcome:
                self._device.lend(*load.planes)
                sums: list[Tensor] = []
                for plane, pool in zip(load.planes, arrived.pools, strict=True):
                    out = None if sums else extra
                    if out is None:
                        out = self._device.result([route.tokens, plane.shape[1]], plane.dtype)
                    totals, weighs = route.gather_plan.totals, weighted and not sums
                    sums.append(self._rows.add_up(route, totals, (plane, pool), weighs, out))
                return Outcome(sums, route)

            work = partial(self._exchange.combine, load, route, weighted)
            return self._send(load, work, complete)

    def finish(self, call: Call) -> Outcome:
        with self._held(call.job.name):
            self._open.discard(call)
            call.pending.finish()
            arrived: Received = self._queue.result(call.job)
            self._device.lend(arrived.route.indices, arrived.route.factors, *arrived.pools)
            outcome = call.complete(arrived)
            call.pending.finished()
            return outcome

    def map_placement(self, placement: Sequence[Sequence[int]]) -> _native.PlacementMap:
        with self._usable("dispatch"):
            return self._router.map_placement(placement)

    def parts(self, tokens: int) -> int:
        with self._usable("apply"):
            return self._router.parts(tokens)

    def choose(self, choices: Sequence[tuple[int, bool, bool]]) -> None:
        self._router.choose(choices)

    def hosts(self) -> list[list[int]]:
        return self._router.hosts()

    def expert_counts(self, reset: bool) -> list[int]:
        with self._held("expert_counts"):
            return self._router.expert_counts(reset)

    def abandon(self, why: str) -> None:
        self._queue.end(why)

    def check(self) -> None:
        with self._usable("check"):
            self._device.reach(self._device.mark())

    def stats(self) -> dict[str, int]:
        with self._held("stats"):
            sent, received = self._router.replies()
            return {
                "buffer_bytes": self._exchange.buffer_bytes,
                "copied_calls": 0,
                "network_bytes": self._exchange.network_bytes,
                "replies_received": received,
                "replies_sent": sent,
                "through_host": int(self._through_host),
            }

    def close(self) -> None:
        with self._lock:
            if self._in_call:  # Which a signal handler has interrupted.
                self._queue.end("close: a signal handler closed the group")
            else:
                self._closing()
                self._device.close()

    @contextmanager
    def _held(self, operation: str) -> Iterator[None]:
        with self._lock:
            if self._in_call:
                raise InvalidArgument("a signal handler may only close a group in mid-call")
            if not self._closing.alive:
                raise InvalidArgument(f"{operation}: the group is closed")
            try:
                self._in_call = True
                yield
            finally:
                self._in_call = False

    @contextmanager
    def _usable(self, operation: str) -> Iterator[None]:
        with self._held(operation):
            self._queue.check(operation)
            yield

    @contextmanager
    def _starting(self, operation: str) -> Iterator[None]:
        with self._usable(operation):
            if len(self._open) >= _native.MOST_OPEN:
                raise InvalidArgument(
                    f"{operation}: at most {_native.MOST_OPEN} calls may be under way; wait for one"
                )
            if self._device.capturing():
                raise InvalidArgument(f"{operation}: a graph cannot capture backend='torch'")
            try:
                yield
            except (MemoryError, torch.OutOfMemoryError) as error:
                self.abandon(f"{operation}: this rank raised {type(error).__name__}")
                raise

    def _outline(self, operation: str, name: str, tensor: object) -> Outline:
        if not isinstance(tensor, Tensor):
            kind = type(tensor).__name__
            raise InvalidArgument(f"{operation}: {name} must be a tensor, got {kind}")
        if tensor.layout != torch.strided or tensor.device != self._device.place:
            raise InvalidArgument(
                f"{operation}: {name} must be a plain, dense tensor on {self._device.place}, got a"
                f" {tensor.layout} {tensor.dtype} on {tensor.device}"
            )
        return blank(tensor.dtype), tensor.shape

    def _follow(
        self,
        sums: bool,
        route: Route,
        planes: tuple[Any, ...],
        weighted: bool,
        extra: object,
        any_rows: bool,
    ) -> Inputs:
        outline = partial(self._outline, "combine" if sums else "dispatch")
        outlines = [outline("expert_out" if sums else "x", plane) for plane in planes]
        last = None if extra is None else outline("out", extra)
        pending = self._router.follow(sums, route.gather_plan, outlines, weighted, last, any_rows)
        return Inputs(pending, [plane.detach() for plane in planes], self._device.mark())

    def _send(
        self, load: Inputs, work: Callable[[], Received], complete: Callable[[Received], Outcome]
    ) -> Call:
        call = Call(load.pending, self._queue.submit(load.pending.name, work), complete)
        self._router.started(load.pending)
        self._open.add(call)
        return call

    def _batch(
        self, kinds: list[tuple[torch.dtype, int]], with_slots: bool, arrived: Received
    ) -> Outcome:
        route, lists = arrived.route, arrived.route.gather_plan
        pools = zip(arrived.pools, kinds, strict=True)
        return Outcome(
            [self._rows.spread(route, pool, *kind) for pool, kind in pools],
            route,
            route.factors[lists.weights].clone(),
            route.indices[lists.offsets].clone(),
            route.indices[lists.counts].clone(),
            route.indices[lists.slots] if with_slots else None,
        )


def _refuse_what_it_lacks(options: _native.ExpertGroupOptions, like: Tensor) -> None:
    if options.static_shapes:
        raise InvalidArgument(
            "ExpertGroup: backend='torch' cannot honour static=True, since it routes on the host"
        )
    on_npu = like.device.type == "npu"
    if on_npu and like.dtype == torch.bfloat16 and not _ascend.has_bfloat16(like.device):
        raise InvalidArgument(f"ExpertGroup: dtype is bfloat16, which {like.device} lacks")
