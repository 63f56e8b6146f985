"""Normal mode: a token arrives once on each rank that has one of its experts."""

from dataclasses import dataclass

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.experts import Rows
from tokenferry.experts._calls import scale_columns, unit_stride
from tokenferry.experts._engine import Engine, Outcome, Route
from tokenferry.integrations.deep_ep import _checks
from tokenferry.integrations.deep_ep._groups import MOST_DESTINATIONS, Groups

FP8 = torch.float8_e4m3fn
Planes = dict[str, torch.Tensor]
"""Matrices with a row for each token, by the name of their argument."""


@dataclass(frozen=True, eq=False)
class Routing:
    """The `handle` of a dispatch."""

    owner: Groups
    native: Engine
    route: Route
    device: torch.device
    received: int

    def scatter(self, planes: Planes, beside: bool) -> Planes:
        rows = tuple(map(unit_stride, planes.values()))
        call = self.native.scatter(self.route, rows, any_rows=True, deferred=beside)
        return dict(zip(planes, self.native.finish(call).planes, strict=True))

    def combine(self, planes: Planes, beside: bool) -> Planes:
        rows = tuple(map(unit_stride, planes.values()))
        call = self.native.combine(self.route, rows, any_rows=True, deferred=beside)
        return dict(zip(planes, self.native.finish(call).planes, strict=True))


def planes_of(x: object, tokens: int | None, device: torch.device | None) -> Planes:
    """Checks a dispatch's `x`."""
    if not isinstance(x, tuple):
        return {"x": _checks.tensor("dispatch", "x", x, (tokens, None), _checks.ROWS, device)}
    if len(x) != 2:
        raise InvalidArgument("dispatch: x must be a tensor or a pair (values, scales)")
    values = _checks.tensor(
        "dispatch", "x's values", x[0], (tokens, None), [FP8, torch.int8], device
    )
    kinds = (torch.float32, torch.int32)
    shape = (len(values), None)
    scales = _checks.tensor("dispatch", "x's scales", x[1], shape, kinds, values.device)
    return {"x": values, "scales": scales}


def rows_of(planes: Planes) -> Rows:
    return (planes["x"], planes["scales"]) if "scales" in planes else planes["x"]


def biases_of(bias: object, tokens: int, x: torch.Tensor) -> list[torch.Tensor]:
    """Checks a combine's `bias`."""
    return [
        _checks.tensor("combine", "bias", one, (tokens, x.shape[1]), _checks.ROWS, x.device)
        for one in (bias if isinstance(bias, tuple) else [bias])
        if one is not None
    ]


def add_biases(sums: torch.Tensor, biases: list[torch.Tensor]) -> None:
    if biases:
        sums.copy_(sum(biases, sums.float()))


def tally(ids: torch.Tensor, bins: int) -> torch.Tensor:
    """How often each id from 0 to `bins - 1` occurs. No other but -1 may."""
    places = ids.flatten().long() + 1
    counts = places.new_zeros(bins + 1, dtype=torch.int32)
    return counts.scatter_add_(0, places, torch.ones_like(places, dtype=torch.int32))[1:]


def layout(
    ids: torch.Tensor, num_experts: int, hosts: list[list[int]]
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor, torch.Tensor]:
    """Tokens for each rank and each host, slots for each expert, and each token's ranks."""
    ranks = sum(map(len, hosts))
    # One bin past the last takes the slots without an expert, so that no shape depends on the ids.
    bins = ids.long().masked_fill((ids < 0) | (ids >= num_experts), num_experts)
    per_expert = tally(bins, num_experts + 1)
    in_rank = bins.new_zeros((len(ids), ranks + 1), dtype=torch.bool)
    in_rank = in_rank.scatter_(1, bins // (num_experts // ranks), True)[:, :ranks].contiguous()
    per_host = None
    if len(hosts) > 1:
        per_host = torch.stack([in_rank[:, host].any(1).sum(dtype=torch.int32) for host in hosts])
    return in_rank.sum(0, dtype=torch.int32), per_host, per_expert[:-1], in_rank


def destinations(in_rank: torch.Tensor) -> torch.Tensor:
    """Each token's ranks as the ids of `Groups.by_rank`."""
    ranks = in_rank.shape[1]
    ids = torch.where(in_rank, torch.arange(ranks, dtype=torch.int32, device=in_rank.device), -1)
    if ranks <= MOST_DESTINATIONS:
        return ids
    if (in_rank.sum(1) > MOST_DESTINATIONS).any():
        raise InvalidArgument(
            f"dispatch: is_token_in_rank must send a token to at most {MOST_DESTINATIONS} ranks"
        )
    return ids.topk(MOST_DESTINATIONS).values


def trade_counts(native: Engine, per_expert: torch.Tensor, ranks: int) -> list[int]:
    """The slots that all ranks have for each local expert.

    Counting the ids that arrive would save this call, but make the host wait for the rows too.
    """
    local = len(per_expert) // ranks
    words = per_expert.to(torch.int32).contiguous().view(torch.float32)[:, None]
    owners = torch.arange(len(words), device=words.device)[:, None] // local
    arrived = native.finish(native.dispatch((words, None, owners, torch.ones_like(words))))
    counts: list[int] = arrived.planes[0].view(torch.int32).view(ranks, local).sum(0).tolist()
    return counts


def dispatch(
    groups: Groups,
    native: Engine,
    planes: Planes,
    ids: torch.Tensor,
    beside: bool,
    weights: torch.Tensor | None = None,
    with_slots: bool = False,
) -> tuple[Planes, Routing, Outcome]:
    """The rows go with the routing, since the engine chooses their path by its size."""
    rest = dict(planes)
    first = {"x": rest.pop("x")}
    x, scales = first["x"], None
    if "scales" in rest:
        shape = (len(x), scale_columns(x.dtype, x.shape[1]))
        if rest["scales"].dtype == torch.float32 and rest["scales"].shape == shape:
            scales = first["scales"] = rest.pop("scales")
        else:
            scales = x.new_zeros(shape, dtype=torch.float32)
    if weights is None:
        weights = torch.ones_like(ids, dtype=torch.float32)
    inputs = (unit_stride(x), unit_stride(scales), ids, weights)
    fp8, int8 = x.dtype == FP8, x.dtype == torch.int8
    out = native.finish(
        native.dispatch(inputs, fp8, with_slots=with_slots, deferred=beside, int8=int8)
    )
    arrived = dict(zip(first, out.planes, strict=False))
    routing = Routing(groups, native, out.route, x.device, len(arrived["x"]))
    return arrived | (routing.scatter(rest, beside) if rest else {}), routing, out


def keep_local(planes: Planes, first: int, count: int) -> None:
    """Renumbers this rank's experts from 0. Other slots get id -1 and weight 0."""
    ids = planes["topk_idx"].sub_(first)
    elsewhere = (ids < 0) | (ids >= count)
    ids.masked_fill_(elsewhere, -1)
    planes["topk_weights"].masked_fill_(elsewhere, 0)
