"""Takes tokens to their experts and back."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, Literal, TypeVar, overload

import torch
import torch.distributed as dist

from tokenferry import _native, _ucx
from tokenferry._arguments import integer, typed
from tokenferry._backends import choose_backend, usable_device
from tokenferry._closing import Closing
from tokenferry._observe.environment import observe_if_asked
from tokenferry.credentials import Credentials
from tokenferry.errors import InvalidArgument, PeerLost
from tokenferry.experts import _operators
from tokenferry.experts._arguments import Rows as Rows
from tokenferry.experts._arguments import _Setup as _Setup
from tokenferry.experts._arguments import read_tokens
from tokenferry.experts._batch import Batch, Handle
from tokenferry.experts._calls import Calls, MappedPlacement, Tokens, Wire, is_plain
from tokenferry.experts._choices import check_algorithm, choose
from tokenferry.experts._elastic.group import Elastic, try_link
from tokenferry.experts._elastic.membership import Membership
from tokenferry.experts._engine import Engine
from tokenferry.experts._pipeline import Pipeline, choose_parts
from tokenferry.experts._placements import Placements
from tokenferry.experts._ranks import Ranks
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.experts._threads import threaded
from tokenferry.experts._torch import TorchGroup

T = TypeVar("T")
Placement = Sequence[Sequence[int]] | None

_NO_SETUP = _Setup()
_numbers = count()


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
        elastic: After `PeerLost`, `recover` lets the group go on without the lost ranks, and lets
            restarted ones join. The store of `group` must outlive every rank.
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
        elastic: bool = False,
        _setup: _Setup = _NO_SETUP,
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

        self._settings = (options, tuning, like, algorithm, _setup.offload)
        self._limits = (options.num_experts, options.max_tokens)
        self._sizes: list[int] | None = None
        self._ranks = ranks.size
        self._elastic: Elastic | None = None
        if not typed(operation, "elastic", elastic, bool):
            self._connect(ranks)
            return
        membership = membership_of(group, timeout, credentials=credentials, backend=self._backend)
        self._elastic = Elastic(membership, self._connect, options, like, _setup.owner)
        self._elastic.start(_setup.lazy)

    def _connect(self, ranks: Ranks) -> Engine:
        options, tuning, like, algorithm, offload = self._settings
        self._native: Engine
        if self._backend == "native":
            _ucx.offer(tuning, keep_nccl=ranks.has_nccl and not options.static_shapes)
            self._native = _native.ExpertGroup(options, tuning, like, ranks)
            ranks.ucx = self._native.ucx_link()
        else:
            self._native = TorchGroup(options, tuning, like, ranks, offload)
        self._calls = Calls(self._native, next(_numbers), options.static_shapes)
        first, local = _native.expert_run(options.num_experts, ranks.size, ranks.rank)
        self._contiguous = MappedPlacement(list(range(first, first + local)))
        self._placements = Placements(self._native, ranks.rank, options.num_experts)
        if options.static_shapes:
            assert isinstance(self._native, _native.ExpertGroup)
            export_width = min(ranks.size - 1, 1)
            self._sizes = [self._calls.number, *self._native.fixed_sizes(), local, export_width]
            _operators.groups[self._calls.number] = self._calls
        if len(self._native.hosts()) > 1 or self._backend == "torch":
            threaded.add(self._native)
        choose(self._native, ranks, options, like, algorithm)
        return self._native

    @property
    def backend(self) -> str:
        """What `backend` came to: "native" or "torch"."""
        return self._backend

    @property
    def local_experts(self) -> list[int]:
        """This rank's global expert ids. Ranks hold contiguous runs, the longer ones first.
        After a `recover`, this rank's share of the lost ranks' experts follows."""
        return self._elastic.local_experts() if self._elastic else self._contiguous.local.copy()

    @property
    def members(self) -> list[int]:
        """The ranks that take part, as last agreed. Only in an elastic group can any be missing."""
        return self._elastic.members() if self._elastic else list(range(self._ranks))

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
        elastic = self._elastic
        plain = wait is True and (elastic is None or elastic.plain_in is elastic.membership.usable)
        if plain and wire_dtype is None and placement is None and is_plain(x, topk_weights):
            try:
                return self._calls.dispatch_plain(x, topk_ids, topk_weights, self._contiguous)
            except PeerLost as lost:
                raise (elastic.noted(lost) if elastic else lost) from None
        tokens, wire = read_tokens("dispatch", x, topk_ids, topk_weights, wire_dtype)
        typed("dispatch", "wait", wait, bool)
        if self._sizes and placement is None and torch.compiler.is_compiling():
            batch = _operators.dispatch(self._sizes, tokens, self.local_experts, wire)
            return batch if wait else Handle(lambda: batch)
        return self._run(self._dispatch, tokens, wire, placement, wait)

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
        elastic = self._elastic
        plain = elastic is None or elastic.plain_in is not False
        if (not plain and self._unconnected("combine")) or origin.group != self._calls.number:
            raise InvalidArgument("combine: batch must come from this group's dispatch")
        if plain and wait and origin.weights is None and is_plain(expert_out, origin.tie):
            try:
                return self._calls.combine_plain(expert_out, origin, weighted)
            except PeerLost as lost:
                raise (elastic.noted(lost) if elastic else lost) from None
        if self._sizes and torch.compiler.is_compiling():
            y = _operators.combine(self._sizes, expert_out, origin, weighted)
            return y if wait else Handle(lambda: y)
        return self._run(self._combine, expert_out, batch, weighted, wait)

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
        tokens, wire = read_tokens("apply", x, topk_ids, topk_weights, wire_dtype)
        if self._sizes and placement is None and torch.compiler.is_compiling():
            batch = _operators.dispatch(self._sizes, tokens, self.local_experts, wire)
            return _operators.combine(self._sizes, experts(batch), batch._origin, weighted)

        def run() -> torch.Tensor:
            mapped = self._mapped(placement)
            pipeline = Pipeline(self._calls, mapped, wire, weighted, experts, _meanwhile)
            with AbandonOnFailure(self._native, "apply"):
                own_parts = choose_parts(self._native, tokens, parts, self._limits)
            return pipeline.run(tokens, own_parts)

        return self._run(run)

    def recover(self, step: int = 0) -> int:
        """After `PeerLost` in an elastic group: agrees on `members`, and on where to go on.

        Ranks may be a call apart, so each passes its `step`, any number that grows as it works,
        and all get the lowest to go on from. That of a rank that joins does not count. Open
        batches are void, `expert_counts` start from 0, and `local_experts` may have changed.
        Raises `PeerLost` if the others have dropped this rank.
        """
        if self._elastic is None:
            raise InvalidArgument("recover: the group must be made with elastic=True")
        return self._elastic.recover(integer("recover", "step", step))

    def check(self) -> None:
        """Waits for the device, and raises if it failed, the group has ended, or a static call has
        met a bad id or more than `max_rows` rows."""
        (self._elastic or self._native).check()

    def expert_counts(self, *, reset: bool = False) -> list[int]:
        """The slots that all ranks together have sent to each expert, for `tokenferry.balance`."""
        typed("expert_counts", "reset", reset, bool)
        if self._unconnected("expert_counts"):
            return [0] * self._limits[0]
        return self._native.expert_counts(reset)

    def stats(self) -> dict[str, int]:
        """This rank's `buffer_bytes`; its `replies_sent` and `replies_received` (rows that combine
        has moved between ranks); `copied_calls` (those whose rows it left to copy engines);
        `network_bytes` (sent to other hosts); and `through_host` (1 if rows cross in host memory).
        """
        return {} if self._unconnected("stats") else self._native.stats()

    def close(self) -> None:
        """Leaves the group and frees its buffers. Results stay valid, but no graph may replay."""
        (self._elastic or self._native).close()

    def _unconnected(self, operation: str) -> bool:
        return self._elastic is not None and not self._elastic.has_engine(operation)

    def _run(self, call: Callable[..., T], *arguments: object) -> T:
        if self._elastic is not None:
            call, arguments = self._elastic.run, (call, *arguments)
        return _operators.eagerly(call)(*arguments)

    def _handle(self, finish: Callable[[], T]) -> Handle[T]:
        finish = self._elastic.in_this_epoch(finish) if self._elastic else finish
        return Handle(lambda: self._run(finish))

    def _mapped(self, placement: Placement) -> MappedPlacement:
        if self._elastic is not None:
            placement = self._elastic.placement(placement)
        if placement is None:
            return self._contiguous
        with AbandonOnFailure(self._native, "dispatch"):
            return self._placements.mapped(placement)

    def _dispatch(
        self, tokens: Tokens, wire: Wire, placement: Placement, wait: bool
    ) -> Batch | Handle[Batch]:
        mapped = self._mapped(placement)
        finish = self._calls.dispatch(tokens, mapped, wire, not wait)
        return finish() if wait else self._handle(finish)

    def _combine(
        self, rows: torch.Tensor, batch: Batch, weighted: bool, wait: bool
    ) -> torch.Tensor | Handle[torch.Tensor]:
        finish = self._calls.combine(rows, batch._origin, weighted, not wait)
        return finish() if wait else self._handle(finish)


def membership_of(group: dist.ProcessGroup | None, timeout: object, **options: Any) -> Membership:
    """`options` are those of a group that decide its transport."""

    def probe(ranks: Ranks) -> None:
        try_link(partial(ExpertGroup, **options, _setup=_Setup(ranks=ranks)))

    return Membership.of(group, timeout, probe)
