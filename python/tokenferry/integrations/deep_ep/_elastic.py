"""DeepEP's `ElasticBuffer`, which has one dispatch and one combine for all its modes."""

import torch
import torch.distributed as dist

from tokenferry._arguments import integer
from tokenferry.errors import InvalidArgument
from tokenferry.experts import Rows
from tokenferry.experts._engine import Engine
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.integrations.deep_ep import _checks, _normal
from tokenferry.integrations.deep_ep._elastic_handle import EPHandle
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._hints import ElasticHints
from tokenferry.integrations.deep_ep._normal import Planes
from tokenferry.integrations.deep_ep._streams import EventHandle, EventOverlap, Streams

Maybe = torch.Tensor | None


class ElasticBuffer(ElasticHints):
    """Takes DeepEP's arguments and gives its results; docs/guides/deep_ep.md lists the differences.

    Making one, and every dispatch and combine, is collective. `group` must outlive the buffer.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        **others: object,
    ) -> None:
        _checks.unsupported("ElasticBuffer", num_cpu_bytes=num_cpu_bytes, **others)
        self._groups = Groups(group)
        self._streams = Streams()
        self._invariant = not allow_multiple_reduction
        self._fixed_sizes: set[int] = set()
        self.group = group
        self.rank_idx, self.num_ranks = self._groups.rank, self._groups.ranks
        # Callers read these back.
        self.num_bytes = num_bytes or 0
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy

    def destroy(self) -> None:
        """Frees the buffers. Results stay valid, but no graph may replay."""
        self._groups.close()

    def check(self) -> None:
        """Not in DeepEP. Waits for the device, and raises for a lost rank or a bad id."""
        self._groups.check()

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.Stream:
        return self._streams.side(self._groups.device)

    def dispatch(
        self,
        x: Rows,
        topk_idx: Maybe = None,
        topk_weights: Maybe = None,
        cumulative_local_expert_recv_stats: Maybe = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **others: object,
    ) -> tuple[Rows, Maybe, Maybe, EPHandle, EventOverlap]:
        """Returns the rows, their local ids (None with `do_expand`), their weights, the handle and
        the event. Rows are by (source rank, token), or with `do_expand` by expert."""
        name, groups, beside = "dispatch", self._groups, bool(async_with_compute_stream)
        _checks.unsupported(name, **others)
        cached = handle is not None
        if handle is not None:
            self._require_own(name, handle)
            if topk_idx is not None or do_cpu_sync:
                raise InvalidArgument(f"{name}: handle excludes topk_idx and do_cpu_sync")
            given = {"num_experts": num_experts, "expert_alignment": expert_alignment}
            for key, value in (given | {"do_expand": bool(do_expand)}).items():
                if value not in (None, own := getattr(handle, key)):
                    raise InvalidArgument(f"{name}: {key} must be the handle's {own}, got {value}")
            planes = _normal.planes_of(x, len(handle.topk_idx), handle.topk_idx.device)
        else:
            planes = _normal.planes_of(x, None, None)
            sizes = (num_experts, num_max_tokens_per_rank, expert_alignment, num_sms)
            handle = self._new_handle(planes["x"], topk_idx, bool(do_expand), *sizes)
        ids, totals = handle.topk_idx, cumulative_local_expert_recv_stats
        if topk_weights is not None:
            planes["topk_weights"] = _checks.tensor(
                name, "topk_weights", topk_weights, ids.shape, _checks.ROWS, ids.device
            )
        if totals is not None:
            stats, local = "cumulative_local_expert_recv_stats", handle.num_experts // groups.ranks
            _checks.tensor(name, stats, totals, (local,), _checks.IDS, ids.device)

        events = (previous_event, beside, previous_event_before_epilogue)
        with AbandonOnFailure(groups, name), self._streams.run(ids.device, *events) as (share, end):
            if cached:
                got = handle._scatter(planes, beside)
            else:
                handle.topk_idx = ids.clone() if do_handle_copy else ids
                got = self._route(handle, planes, do_cpu_sync is None or bool(do_cpu_sync), beside)
            if totals is not None:
                totals.add_(handle.num_unaligned_recv_tokens_per_expert)
            got = handle._as_results(got, bool(use_tma_aligned_col_major_sf))
            share(ids, totals, *planes.values(), *got.values(), *handle._tensors())
        return _normal.rows_of(got), got.get("topk_idx"), got.get("topk_weights"), handle, end

    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: Maybe = None,
        bias: Maybe | tuple[Maybe, Maybe] = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[torch.Tensor, Maybe, EventOverlap]:
        """Returns each token's unweighted sum of `x` plus `bias`, its `topk_weights` by slot, and
        the event."""
        name, beside = "combine", bool(async_with_compute_stream)
        _checks.unsupported(name, **others)
        self._require_own(name, handle)
        (tokens, top_k), device = handle.topk_idx.shape, handle.topk_idx.device
        planes = {"x": _checks.tensor(name, "x", x, (handle._rows, None), _checks.ROWS, device)}
        if topk_weights is not None:
            shape = (handle._rows,) if handle.do_expand else (handle._rows, top_k)
            planes["topk_weights"] = _checks.tensor(
                name, "topk_weights", topk_weights, shape, _checks.ROWS, device
            )
        biases = _normal.biases_of(bias, tokens, x)
        events = (previous_event, beside, previous_event_before_epilogue)
        with (
            AbandonOnFailure(self._groups, name),
            self._streams.run(device, *events) as (share, end),
        ):
            got = handle._combine(planes, beside)
            _normal.add_biases(got["x"], biases)
            share(*planes.values(), *biases, *got.values(), *handle._tensors())
        return got["x"], got.get("topk_weights"), end

    def _new_handle(
        self,
        x: torch.Tensor,
        topk_idx: object,
        expands: bool,
        num_experts: object,
        most_tokens: object,
        alignment: object,
        num_sms: int,
    ) -> EPHandle:
        name, limit = "dispatch", "num_max_tokens_per_rank"
        ids = _checks.tensor(name, "topk_idx", topk_idx, (len(x), None), _checks.IDS, x.device)
        experts = _checks.expert_count(name, "num_experts", num_experts, self.num_ranks)
        most = self.num_max_tokens_per_rank if most_tokens is None else most_tokens
        if len(x) > (most := integer(name, limit, most)):
            raise InvalidArgument(
                f"{name}: x must have at most {limit} = {most} rows, got {len(x)}"
            )
        step = _checks.positive(name, "expert_alignment", 1 if alignment is None else alignment)
        return EPHandle(expands, experts, step, most, num_sms or self._NUM_SMS, ids)

    def _route(self, handle: EPHandle, planes: Planes, waits: bool, beside: bool) -> Planes:
        """`waits` is whether the host may wait for the counts."""
        name, groups, ids = "dispatch", self._groups, handle.topk_idx
        step, tokens = handle.expert_alignment, 0
        if not waits:
            # Each size takes buffers of its own, and some callers pass every step's true size.
            tokens = 1 << max(handle.num_max_tokens_per_rank - 1, 0).bit_length()
            if handle.num_max_tokens_per_rank <= self.num_max_tokens_per_rank:
                tokens = min(tokens, max(self.num_max_tokens_per_rank, 1))
        most_rows = 0 if waits else self._most_rows(handle, tokens)
        fixed = not waits and groups.can_fix_shapes(ids.device)
        native = self._engine(handle, planes["x"], tokens if fixed else None)
        if fixed and tokens not in self._fixed_sizes:
            # vLLM warms up its largest size and its smallest ones. If a request were the first to
            # use one between them, the KV cache would have taken its memory.
            self._fixed_sizes.add(tokens)
            for size in (1 << bit for bit in range(max(self._fixed_sizes).bit_length())):
                if size > min(self._fixed_sizes) and size not in self._fixed_sizes:
                    self._engine(handle, planes["x"], size)
                    self._fixed_sizes.add(size)

        if not (fixed and ids.is_cuda):
            _checks.ids_in_range(name, ids, handle.num_experts)
        if waits:
            sent = _normal.tally(ids, handle.num_experts)
            counts = _normal.trade_counts(groups.for_counts(name, ids.device), sent, groups.ranks)
            handle.num_recv_tokens_per_expert_list = [count + -count % step for count in counts]
        got = (handle._expand if handle.do_expand else handle._gather)(
            groups, native, planes, beside
        )
        handle._rows = max(most_rows, handle._routing.received)
        return got

    def _most_rows(self, handle: EPHandle, tokens: int) -> int:
        rows, step = self.num_ranks * tokens, handle.expert_alignment
        if not handle.do_expand:
            return rows
        rows = rows * handle.topk_idx.shape[1] + handle.num_experts // self.num_ranks * (step - 1)
        return rows + -rows % step

    def _engine(self, handle: EPHandle, x: torch.Tensor, tokens: int | None) -> Engine:
        """With `tokens`, a static one for that many a rank."""
        more: dict[str, object] = {}
        if tokens is not None:
            more |= {"static": True, "max_rows": self._most_rows(handle, tokens)}
        if handle.do_expand:
            more |= {"expert_alignment": handle.expert_alignment, "invariant": self._invariant}
        bins = handle.num_experts if handle.do_expand else self.num_ranks
        top_k = handle.topk_idx.shape[1]
        return self._groups.for_rows("dispatch", x, bins, top_k, tokens, **more)

    def _require_own(self, operation: str, handle: object) -> None:
        self._groups.require_open(operation)
        if not isinstance(handle, EPHandle) or handle._routing.owner is not self._groups:
            raise InvalidArgument(f"{operation}: handle must come from this buffer's dispatch")
