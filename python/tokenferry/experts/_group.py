"""Takes tokens to their experts and back."""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, Literal, TypeVar, overload
from weakref import WeakSet

import torch
import torch.distributed as dist

from tokenferry import _native, _ucx
from tokenferry._arguments import integer, typed
from tokenferry._backends import choose_backend, usable_device
from tokenferry._closing import Closing
from tokenferry._forks import disown
from tokenferry._observe.environment import observe_if_asked
from tokenferry.credentials import Credentials
from tokenferry.errors import InvalidArgument
from tokenferry.experts import _operators
from tokenferry.experts._batch import Batch, Handle
from tokenferry.experts._calls import Calls, MappedPlacement, Tokens, Wire, is_plain
from tokenferry.experts._choices import check_algorithm, choose
from tokenferry.experts._engine import Engine
from tokenferry.experts._pipeline import Pipeline, choose_parts
from tokenferry.experts._placements import Placements
from tokenferry.experts._ranks import Ranks
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.experts._torch import TorchGroup

T = TypeVar("T")
Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Placement = Sequence[Sequence[int]] | None

_numbers = count()
_threaded: WeakSet[Engine] = WeakSet()


def _disown_in_child() -> None:
    while _threaded:
        if isinstance(engine := _threaded.pop(), TorchGroup):  # A native one guards itself.
            disown(engine, "ExpertGroup")


os.register_at_fork(after_in_child=_disown_in_child)


@atexit.register
def _close_at_exit() -> None:
    """Some groups' threads run Python, which they must not once the interpreter ends."""
    for native in list(_threaded):
        native.close()


@dataclass(frozen=True)
class _Setup:
    """Options that are not public. `src/ep/context.hpp` describes the first two."""

    expert_rows: int = 0
    host_name: str = ""
    ranks: Any = None
    """In place of a process group's `Ranks`."""
    offload: bool | None = None
    """Whether to ask HCCL for the CCU, whatever the chip and the tuning file."""


class ExpertGroup(Closing):
    """Dispatch and combine between ranks, on one host or several.

    Making a group, `dispatch`, `combine`, `apply` and their backward passes are collective: all
    ranks make them in the same order.

    Args:
        group: A `torch.distributed` group. None is the default one, or one rank if there is none.
            It is used only until the constructor returns.
        num_experts: Of the whole layer.
        hidden: The length of a row.
        top_k: Slots of a token, up to 32.
        max_tokens: The most that one rank passes to one call. Only `static` sizes memory by it.
        dtype: Of the rows: bfloat16, float16 or float32.
        device: "cpu", or any accelerator that PyTorch knows.
        timeout: Seconds to wait for other ranks. None is the timeout of `group`.
        invariant: Rows return singly, so that combine gives the same bits for any number of ranks.
        expert_alignment: Pads each expert's rows with zeros to a multiple of this.
        static: Every batch has `max_rows` rows and the host never waits, for CUDA graphs and
            `torch.compile`. Bad ids and missing room are then reported by `check`.
        max_rows: With `static`. None is enough for any routing.
        algorithm: Between hosts, "direct" sends a token once to each rank that needs it, and
            "relay" once to each host. "auto" chooses for each number of tokens.
        backend: "native" has kernels for the CPU and CUDA. "torch" runs on any device, through
            PyTorch's operators and collectives, without `static`. "auto" is the first where it can
            run.
        credentials: Ranks prove who they are, and rows that leave a host are sealed.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int = 4096,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int = "cuda",
        timeout: float | timedelta | None = None,
        invariant: bool = False,
        expert_alignment: int = 1,
        static: bool = False,
        max_rows: int | None = None,
        algorithm: str = "auto",
        backend: str = "auto",
        credentials: Credentials | None = None,
        _setup: _Setup = _Setup(),
    ) -> None:
        operation = "ExpertGroup"
        observe_if_asked()
        options = _native.ExpertGroupOptions()
        options.num_experts = integer(operation, "num_experts", num_experts)
        options.hidden = integer(operation, "hidden", hidden)
        options.top_k = integer(operation, "top_k", top_k)
        options.max_tokens = integer(operation, "max_tokens", max_tokens)
        options.expert_alignment = integer(operation, "expert_alignment", expert_alignment)
        options.invariant = typed(operation, "invariant", invariant, bool)
        options.static_shapes = typed(operation, "static", static, bool)
        if max_rows is not None:
            options.max_rows = integer(operation, "max_rows", max_rows)
            if options.max_rows < 1:
                raise InvalidArgument(f"{operation}: max_rows must be at least 1, got {max_rows}")
        if credentials is not None:
            options.credentials = typed(
                operation, "credentials", credentials, Credentials
            )._to_native()
        check_algorithm(algorithm)
        typed(operation, "dtype", dtype, torch.dtype)
        like = torch.empty(0, dtype=dtype, device=usable_device(operation, device))
        self._backend = choose_backend(operation, backend, like.device)
        ranks = _setup.ranks or Ranks(group, like.device, timeout)
        options.timeout_seconds = ranks.timeout
        tuning = _native.Tuning()
        tuning.expert_rows, tuning.host_name = _setup.expert_rows, _setup.host_name

        self._native: Engine
        if self._backend == "native":
            _ucx.offer(tuning, beside_nccl=ranks.has_nccl)
            self._native = _native.ExpertGroup(options, tuning, like, ranks)
            ranks.ucx = self._native.ucx_link()
        else:
            self._native = TorchGroup(options, tuning, like, ranks, _setup.offload)
        self._calls = Calls(self._native, next(_numbers), static)
        self._limits = (options.num_experts, options.max_tokens)
        first, local = _native.expert_run(options.num_experts, ranks.size, ranks.rank)
        self._contiguous = MappedPlacement(list(range(first, first + local)))
        self._placements = Placements(self._native, ranks.rank, options.num_experts)
        self._sizes: list[int] | None = None
        if static:
            assert isinstance(self._native, _native.ExpertGroup)
            export_width = min(ranks.size - 1, 1)
            self._sizes = [self._calls.number, *self._native.fixed_sizes(), local, export_width]
            _operators.groups[self._calls.number] = self._calls
        if len(self._native.hosts()) > 1 or self._backend == "torch":
            _threaded.add(self._native)
        choose(self._native, ranks, options, like, algorithm)

    @property
    def backend(self) -> str:
        """What `backend` came to: "native" or "torch"."""
        return self._backend

    @property
    def local_experts(self) -> list[int]:
        """This rank's global expert ids. Ranks hold contiguous runs, the longer ones first."""
        return self._contiguous.local.copy()

    @overload
    def dispatch(
        self,
        x: Rows,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        wire_dtype: torch.dtype | None = None,
        placement: Placement = None,
        wait: Literal[True] = True,
    ) -> Batch: ...

    @overload
    def dispatch(
        self,
        x: Rows,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        wire_dtype: torch.dtype | None = None,
        placement: Placement = None,
        wait: Literal[False],
    ) -> Handle[Batch]: ...

    def dispatch(
        self,
        x: Rows,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        wire_dtype: torch.dtype | None = None,
        placement: Placement = None,
        wait: bool = True,
    ) -> Batch | Handle[Batch]:
        """Sends each token to the ranks of its experts, once to each.

        Args:
            x: [T, hidden]. T may differ between ranks, and may be 0. Rows that are quantised
                already come as `(values, scales)`.
            topk_ids: [T, top_k], int32 or int64. -1 means no expert; repeats are separate rows.
            topk_weights: [T, top_k], floating.
            wire_dtype: `torch.float8_e4m3fn` or `torch.int8` sends and delivers rows of that type,
                with `batch.scales`.
            placement: The expert ids of each rank, the same on all. An expert that is on several
                gets an even share of its tokens on each.
            wait: False returns a handle at once, and the rows travel beside the caller's work.
        """
        if wait is True and wire_dtype is None and placement is None and is_plain(x, topk_weights):
            return self._calls.dispatch_plain(x, topk_ids, topk_weights, self._contiguous)
        tokens, wire = _tokens("dispatch", x, topk_ids, topk_weights, wire_dtype)
        typed("dispatch", "wait", wait, bool)
        if self._sizes and placement is None and torch.compiler.is_compiling():
            batch = _operators.dispatch(self._sizes, tokens, self.local_experts, wire)
            return batch if wait else Handle(lambda: batch)
        return _eagerly(self._dispatch)(tokens, wire, placement, wait)

    @overload
    def combine(
        self,
        expert_out: torch.Tensor,
        batch: Batch,
        *,
        weighted: bool = True,
        wait: Literal[True] = True,
    ) -> torch.Tensor: ...

    @overload
    def combine(
        self, expert_out: torch.Tensor, batch: Batch, *, weighted: bool = True, wait: Literal[False]
    ) -> Handle[torch.Tensor]: ...

    def combine(
        self, expert_out: torch.Tensor, batch: Batch, *, weighted: bool = True, wait: bool = True
    ) -> torch.Tensor | Handle[torch.Tensor]:
        """Returns [T, hidden]: for each token, the sum over its slots of weight * that row.

        Args:
            expert_out: One row for each of `batch.x`, in the group's `dtype`.
            batch: From this group's `dispatch`. Open batches may be combined in any order that all
                ranks share.
            weighted: False adds the rows as they are.
            wait: False returns a handle at once, and the rows travel beside the caller's work.
        """
        origin = typed("combine", "batch", batch, Batch)._origin
        typed("combine", "weighted", weighted, bool)
        typed("combine", "wait", wait, bool)
        if origin.group != self._calls.number:
            raise InvalidArgument("combine: batch must come from this group's dispatch")
        if wait and origin.weights is None and is_plain(expert_out, origin.tie):
            return self._calls.combine_plain(expert_out, origin, weighted)
        if self._sizes and torch.compiler.is_compiling():
            y = _operators.combine(self._sizes, expert_out, origin, weighted)
            return y if wait else Handle(lambda: y)
        return _eagerly(self._combine)(expert_out, batch, weighted, wait)

    def apply(
        self,
        x: Rows,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        experts: Callable[[Batch], torch.Tensor],
        *,
        weighted: bool = True,
        wire_dtype: torch.dtype | None = None,
        placement: Placement = None,
        parts: int | None = None,
        _meanwhile: Callable[[], None] | None = None,
    ) -> torch.Tensor:
        """Dispatches, calls `experts(batch)` for the output rows, and combines.

        Where rows can travel beside the experts' work, the tokens go in several parts, so `experts`
        must treat each row on its own. `parts` overrules their number. If `experts` raises, a group
        of several ranks ends, and the others get `PeerLost`.
        """
        if not callable(experts):
            raise InvalidArgument(f"apply: experts must be callable, got {type(experts).__name__}")
        typed("apply", "weighted", weighted, bool)
        most = 1 if self._sizes else _native.MOST_PARTS
        if parts is not None and not 1 <= integer("apply", "parts", parts) <= most:
            static = " in a static group" if self._sizes else ""
            raise InvalidArgument(f"apply: parts must be from 1 to {most}{static}, got {parts}")
        tokens, wire = _tokens("apply", x, topk_ids, topk_weights, wire_dtype)
        if self._sizes and placement is None and torch.compiler.is_compiling():
            batch = _operators.dispatch(self._sizes, tokens, self.local_experts, wire)
            return _operators.combine(self._sizes, experts(batch), batch._origin, weighted)

        def run() -> torch.Tensor:
            mapped = self._mapped(placement)
            pipeline = Pipeline(self._calls, mapped, wire, weighted, experts, _meanwhile)
            with AbandonOnFailure(self._native, "apply"):
                own_parts = choose_parts(self._native, tokens, parts, self._limits)
            return pipeline.run(tokens, own_parts)

        return _eagerly(run)()

    def check(self) -> None:
        """Waits for the device, and raises if it failed, the group has ended, or a static call has
        met a bad id or more than `max_rows` rows."""
        self._native.check()

    def expert_counts(self, *, reset: bool = False) -> list[int]:
        """The slots that all ranks together have sent to each expert, for `tokenferry.balance`."""
        return self._native.expert_counts(typed("expert_counts", "reset", reset, bool))

    def stats(self) -> dict[str, int]:
        """This rank's `buffer_bytes`; its `replies_sent` and `replies_received` (rows that combine
        has moved between ranks); `copied_calls` (those whose rows it left to copy engines);
        `network_bytes` (sent to other hosts); and `through_host` (1 if rows cross in host memory).
        """
        return self._native.stats()

    def close(self) -> None:
        """Leaves the group and frees its buffers. Results stay valid, but no graph may replay."""
        self._native.close()

    def _mapped(self, placement: Placement) -> MappedPlacement:
        if placement is None:
            return self._contiguous
        with AbandonOnFailure(self._native, "dispatch"):
            return self._placements.mapped(placement)

    def _dispatch(
        self, tokens: Tokens, wire: Wire, placement: Placement, wait: bool
    ) -> Batch | Handle[Batch]:
        finish = self._calls.dispatch(tokens, self._mapped(placement), wire, not wait)
        return finish() if wait else Handle(lambda: _eagerly(finish)())

    def _combine(
        self, rows: torch.Tensor, batch: Batch, weighted: bool, wait: bool
    ) -> torch.Tensor | Handle[torch.Tensor]:
        finish = self._calls.combine(rows, batch._origin, weighted, not wait)
        return finish() if wait else Handle(lambda: _eagerly(finish)())


def _eagerly(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps `torch.compile` out. As a decorator it would import the compiler into every program."""
    if torch.compiler.is_compiling():
        function = torch.compiler.disable(function)
    return function


def _tokens(
    operation: str, x: Rows, ids: torch.Tensor, weights: torch.Tensor, wire_dtype: Wire
) -> tuple[Tokens, Wire]:
    """Also returns the type in which the rows travel, if they are quantised."""
    if wire_dtype not in (None, torch.float8_e4m3fn, torch.int8):
        raise InvalidArgument(
            f"{operation}: wire_dtype must be None, torch.float8_e4m3fn or torch.int8,"
            f" got {wire_dtype!r}"
        )
    if not isinstance(x, tuple):
        return Tokens(x, None, ids, weights), wire_dtype
    if len(x) != 2 or x[1] is None:
        raise InvalidArgument(f"{operation}: x must be a tensor or a pair (values, scales)")
    given = torch.int8 if getattr(x[0], "dtype", None) is torch.int8 else torch.float8_e4m3fn
    return Tokens(x[0], x[1], ids, weights), wire_dtype or given
