"""DeepEP's `Buffer`: its life, and the calls of normal mode."""

import torch
import torch.distributed as dist

from tokenferry.errors import InvalidArgument
from tokenferry.experts import Rows
from tokenferry.experts._starts import AbandonOnFailure
from tokenferry.integrations.deep_ep import _ascend, _checks, _normal
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._hints import Config, Hints
from tokenferry.integrations.deep_ep._low_latency_calls import LowLatencyCalls
from tokenferry.integrations.deep_ep._normal import Routing
from tokenferry.integrations.deep_ep._shrink import MaskCalls, ShrinkingGroups
from tokenferry.integrations.deep_ep._streams import EventHandle, EventOverlap, Streams

Maybe = torch.Tensor | None


class Buffer(Hints, LowLatencyCalls, MaskCalls):
    """Takes DeepEP's arguments and gives its results; docs/guides/deep_ep.md lists the differences.

    Making one, and every dispatch and combine, is collective. `group` must outlive the buffer.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: object = None,
        *,
        use_fabric: bool = False,
        **others: object,
    ) -> None:
        _checks.unsupported("Buffer", comm=comm, **others)
        self._groups = ShrinkingGroups(group) if enable_shrink else Groups(group)
        self._streams = Streams()
        self.group = group
        self.rank, self.group_size = self._groups.rank, self._groups.ranks
        # Callers read these back.
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy

    def destroy(self) -> None:
        """Frees the buffers. Results stay valid, but no graph may replay."""
        self._groups.close()

    def check(self) -> None:
        """Not in DeepEP. Waits for the device, and raises for a lost rank or a bad id."""
        self._groups.check()

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.Stream:
        return self._streams.side(self._groups.device)

    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, Maybe, torch.Tensor, torch.Tensor, EventOverlap]:
        """Returns this rank's tokens for each rank and each host (None on one), its slots for each
        expert, whether each token goes to each rank, and the event."""
        name = "get_dispatch_layout"
        _checks.tensor(name, "topk_idx", topk_idx, (None, None), _checks.IDS)
        _checks.expert_count(name, "num_experts", num_experts, self.group_size)
        if previous_event is None and topk_idx.device.type != "cpu":
            previous_event = self.capture()  # A dispatch that waits for an older event follows too.
        with self._streams.run(topk_idx.device, previous_event, async_finish) as (share, event):
            layout = _normal.layout(topk_idx, num_experts, self._groups.hosts)
            share(topk_idx, *layout)
        return *layout, event

    def dispatch(
        self,
        x: Rows,
        handle: Routing | None = None,
        num_tokens_per_rank: Maybe = None,
        num_tokens_per_rdma_rank: Maybe = None,
        is_token_in_rank: Maybe = None,
        num_tokens_per_expert: Maybe = None,
        topk_idx: Maybe = None,
        topk_weights: Maybe = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        *,
        quant_mode: str | None = None,
        **others: object,
    ) -> tuple[Rows, Maybe, Maybe, list[int] | None, Routing | None, EventOverlap]:
        """Returns the rows by (source rank, token), their local ids and weights, the slots of each
        local expert, the handle and the event. With `handle`, only the rows and the event. On an
        NPU, rows are by expert and have no ids or weights, and `quant_mode` may be "int8"."""
        name, groups, beside = "dispatch", self._groups, bool(async_finish)
        _checks.unsupported(name, num_worst_tokens=num_worst_tokens, **others)
        if handle is not None:
            _checks.unsupported(name, quant_mode=quant_mode)
            routing = self._own_routing(name, handle)
            if topk_idx is not None or topk_weights is not None:
                raise InvalidArgument(f"{name}: handle excludes topk_idx and topk_weights")
            planes = _normal.planes_of(x, routing.route.tokens, routing.device)
            with (
                AbandonOnFailure(groups, name),
                self._streams.run(routing.device, previous_event, beside) as (share, event),
            ):
                got = routing.scatter(planes, beside)
                share(*planes.values(), *got.values())
            return _normal.rows_of(got), None, None, None, None, event

        planes = _normal.planes_of(x, None, None)
        (tokens, hidden), device, ranks = planes["x"].shape, planes["x"].device, groups.ranks
        in_rank = _checks.tensor(
            name, "is_token_in_rank", is_token_in_rank, (tokens, ranks), [torch.bool], device
        )
        per_expert = _checks.tensor(
            name, "num_tokens_per_expert", num_tokens_per_expert, (None,), _checks.IDS, device
        )
        experts = _checks.expert_count(name, "len(num_tokens_per_expert)", len(per_expert), ranks)
        alignment = _checks.positive(name, "expert_alignment", expert_alignment)
        if topk_idx is not None or topk_weights is not None:
            ids = _checks.tensor(name, "topk_idx", topk_idx, (tokens, None), _checks.IDS, device)
            planes["topk_idx"] = ids
            planes["topk_weights"] = _checks.tensor(
                name, "topk_weights", topk_weights, ids.shape, _checks.ROWS, device
            )
        int8 = _ascend.wants_int8(name, planes["x"], quant_mode)
        if device.type == "npu":
            with (
                AbandonOnFailure(groups, name),
                self._streams.run(device, previous_event, beside) as (share, event),
            ):
                got, counts, routing = _ascend.dispatch(
                    groups, planes, experts, alignment, int8, beside
                )
                share(*planes.values(), *got.values())
            return _normal.rows_of(got), None, None, counts, routing, event
        dtype = torch.bfloat16 if "scales" in planes else planes["x"].dtype
        counter = groups.for_counts(name, device)
        native = groups.by_rank(name, device, dtype, hidden)

        with (
            AbandonOnFailure(groups, name),
            self._streams.run(device, previous_event, beside) as (share, event),
        ):
            if topk_idx is not None:
                _checks.ids_in_range(name, topk_idx, experts)
            destinations = _normal.destinations(in_rank)
            counts = _normal.trade_counts(counter, per_expert, ranks)
            got, routing, _ = _normal.dispatch(groups, native, planes, destinations, beside)
            if topk_idx is not None:
                _normal.keep_local(got, self.rank * len(counts), len(counts))
            share(in_rank, per_expert, *planes.values(), *got.values())
        aligned = [count + -count % alignment for count in counts]
        return (
            _normal.rows_of(got),
            got.get("topk_idx"),
            got.get("topk_weights"),
            aligned,
            routing,
            event,
        )

    def combine(
        self,
        x: torch.Tensor,
        handle: Routing,
        topk_weights: Maybe = None,
        bias: Maybe | tuple[Maybe, Maybe] = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **others: object,
    ) -> tuple[torch.Tensor, Maybe, EventOverlap]:
        """Returns each token's unweighted sum of `x` plus `bias`, its sum of `topk_weights`, and
        the event."""
        name = "combine"
        _checks.unsupported(name, **others)
        routing = self._own_routing(name, handle)
        if isinstance(routing, _ascend.AscendRouting):
            topk_weights = None  # As there, those of the dispatch count.
        planes = {"x": x} if topk_weights is None else {"x": x, "topk_weights": topk_weights}
        for key, plane in planes.items():
            _checks.tensor(name, key, plane, (routing.received, None), _checks.ROWS, routing.device)
        biases = _normal.biases_of(bias, routing.route.tokens, x)
        with (
            AbandonOnFailure(self._groups, name),
            self._streams.run(x.device, previous_event, async_finish) as (share, event),
        ):
            got = routing.combine(planes, bool(async_finish))
            _normal.add_biases(got["x"], biases)
            share(*planes.values(), *biases, *got.values())
        return got["x"], got.get("topk_weights"), event

    def _own_routing(self, operation: str, handle: object) -> Routing:
        self._groups.require_open(operation)
        if not isinstance(handle, Routing) or handle.owner is not self._groups:
            raise InvalidArgument(f"{operation}: handle must come from this buffer's dispatch")
        return handle
