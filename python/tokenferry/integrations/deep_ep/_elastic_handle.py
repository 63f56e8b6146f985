"""The two layouts of `ElasticBuffer`, and the handle that takes rows along them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokenferry.experts._engine import Engine
from tokenferry.experts._starts import by_slot
from tokenferry.integrations.deep_ep import _normal
from tokenferry.integrations.deep_ep._groups import Groups
from tokenferry.integrations.deep_ep._normal import Planes, Routing


@dataclass(eq=False)
class EPHandle:
    """What `ElasticBuffer.dispatch` has found out. Its tensors are valid once the call's event has
    been waited for."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens_per_expert_list: list[int] = field(default_factory=list)
    """Each local expert's slots, rounded up to the alignment. Empty without `do_cpu_sync`."""
    psum_num_recv_tokens_per_expert: Tensor = field(init=False)
    """Their running sum. With `do_expand`, where each expert's rows end, before its padding."""
    num_unaligned_recv_tokens_per_expert: Tensor = field(init=False)
    """Each local expert's slots."""
    psum_num_recv_tokens_per_scaleup_rank: Tensor | None = None
    """The running sum of the tokens from each rank. None with `do_expand`."""
    _routing: Routing = field(init=False, repr=False)
    _rows: int = 0
    """Of the results, which may be more than the engine's."""
    _slots: Tensor = field(init=False, repr=False)
    """With `do_expand`, each row's slot. Otherwise its local ids."""

    def _expand(self, groups: Groups, native: Engine, planes: Planes, beside: bool) -> Planes:
        """A row for each slot, by expert: the engine's own layout."""
        rest = dict(planes)
        weights = rest.pop("topk_weights", None)
        got, self._routing, out = _normal.dispatch(
            groups, native, rest, self.topk_idx, beside, weights, with_slots=True
        )
        self._slots = out.slots
        self.num_unaligned_recv_tokens_per_expert = out.counts
        self.psum_num_recv_tokens_per_expert = out.offsets[:-1] + out.counts
        return got if weights is None else got | {"topk_weights": out.weights}

    def _gather(self, groups: Groups, native: Engine, planes: Planes, beside: bool) -> Planes:
        """A row for each token, by source rank. Each rank is one expert of `native`."""
        ids, local = self.topk_idx, self.num_experts // groups.ranks
        top_k, rest = ids.shape[1], dict(planes)
        owners = torch.where(ids < 0, ids, ids // local)
        repeats = (owners[:, :, None] == owners[:, None, :]).tril(-1).any(2)
        # One plane holds the source, the ids and the weights. Its unused rows arrive as zeros,
        # so the first two count from 1.
        columns = [ids.new_full((len(ids), 1), groups.rank).int() + 1, ids.int() + 1]
        if (weights := rest.pop("topk_weights", None)) is not None:
            columns.append(weights.float().contiguous().view(torch.int32))
        rest["words"] = torch.cat(columns, 1)
        got, self._routing, _ = _normal.dispatch(
            groups, native, rest, owners.masked_fill(repeats, -1), beside
        )
        words = got.pop("words")
        mine = words[:, 1 : 1 + top_k] - (1 + groups.rank * local)
        elsewhere = (mine < 0) | (mine >= local)
        got["topk_idx"] = self._slots = mine.masked_fill(elsewhere, -1).to(ids.dtype)
        if weights is not None:
            values = words[:, 1 + top_k :].view(torch.float32)
            got["topk_weights"] = values.masked_fill(elsewhere, 0).to(weights.dtype)
        counts = self.num_unaligned_recv_tokens_per_expert = _normal.tally(self._slots, local)
        step = self.expert_alignment
        aligned = counts if step == 1 else (counts + (step - 1)) // step * step
        self.psum_num_recv_tokens_per_expert = aligned.cumsum(0, dtype=torch.int32)
        sources = _normal.tally(words[:, 0] - 1, groups.ranks)
        self.psum_num_recv_tokens_per_scaleup_rank = sources.cumsum(0, dtype=torch.int32)
        # The caller may change its ids in place, as vLLM does.
        self._slots = self._slots.clone()
        return got

    def _scatter(self, planes: Planes, beside: bool) -> Planes:
        """Other rows, the way that the dispatch went."""
        rest = dict(planes)
        weights = rest.pop("topk_weights", None)
        got = self._routing.scatter(rest, beside)
        if not self.do_expand:
            got["topk_idx"] = self._slots.clone()
        if weights is not None:  # Apart, since a static group sends at most two tensors.
            spread = self._routing.scatter({"weights": weights}, beside)["weights"]
            if self.do_expand:
                slots = self._slots.long().clamp(0, weights.shape[1] - 1)
                got["topk_weights"] = spread.gather(1, slots[:, None])[:, 0]
            else:
                got["topk_weights"] = spread.masked_fill_(self._slots < 0, 0)
        return got

    def _combine(self, planes: Planes, beside: bool) -> Planes:
        used = {name: plane[: self._routing.received] for name, plane in planes.items()}
        if self.do_expand and "topk_weights" in used:
            top_k = self.topk_idx.shape[1]
            used["topk_weights"] = by_slot(used["topk_weights"], self._slots, top_k)
        return self._routing.combine(used, beside)

    def _as_results(self, planes: Planes, column_major: bool) -> Planes:
        """Where the engine cannot fix its shapes, the results still get the most rows."""
        results = dict(planes)
        for name, plane in planes.items():
            if len(plane) < self._rows:
                results[name] = plane.new_empty((self._rows, *plane.shape[1:]))
                results[name][: len(plane)].copy_(plane)
                if name == "topk_idx":
                    results[name][len(plane) :].fill_(-1)
        if column_major and (scales := results.get("scales")) is not None:
            rows, columns = scales.shape  # TMA needs each column to start on 16 bytes.
            results["scales"] = scales.new_empty(columns, rows + -rows % 4).T[:rows].copy_(scales)
        return results

    def _tensors(self) -> list[object]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]
