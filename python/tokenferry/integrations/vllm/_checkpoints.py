"""Chooses the positions at which a request's windows and states are saved, and keeps their blocks.

vLLM frees a window's blocks as the request advances, and updates a state in place. So a checkpoint
takes its blocks when the step that reaches it is scheduled, and is saved once that step has ended.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tokenferry.integrations.vllm._holds import Holds
from tokenferry.integrations.vllm._layout import Layout

Blocks = dict[tuple[int, int], int]  # From (block table, entry) to the block's id.
Offer = tuple[int, int, int]  # vLLM's word that (block table, block) holds the state at a token.


@dataclass(frozen=True)
class Retention:
    """`interval` is vLLM's --prefix-cache-retention-interval: 0 is never, and None is always."""

    interval: int | None = 0
    # Whether a step that ends on a block bound leaves the state there. One with drafts may not.
    exact_steps: bool = True


class Checkpoints:
    """Of one request: the end of its prompt, prefixes that it shares with stored ones, and every
    chunk that it generates, since any may be the last before it ends or is preempted."""

    def __init__(
        self, request: Any, layout: Layout, chunk_tokens: int, retention: Retention, holds: Holds
    ) -> None:
        self._request = request
        self._layout = layout
        self._chunk = chunk_tokens
        self._retention = retention
        self._holds = holds
        self._last = self._chunked(request.num_tokens - 1)
        self._marks = {self._last}
        self._splits: set[int] = set()
        self._known: set[int] = set()
        self._held: dict[int, Blocks] = {}

    @property
    def held(self) -> list[int]:
        return [block for blocks in self._held.values() for block in blocks.values()]

    def begin(self, stored: Iterable[int], shared: int) -> None:
        """When the request is about to start or resume. The store has the checkpoints `stored`,
        and the full layers of `shared` tokens."""
        self.drop()
        self._known = set(stored)
        self._last = self._chunked(self._request.num_tokens - 1)
        own = self._request.shared_prefix_boundary
        junctions = {self._chunked(own), shared} - self._known
        self._marks |= junctions
        # vLLM ends a step at the prompt's last block bound by itself.
        larger = self._chunk != self._layout.block_tokens
        self._splits = {own, *(n for n in self._marks if larger or n != self._last)}

    def split_after(self, position: int) -> None:
        """A state exists only where a step ends, and vLLM ends one at a request's shared prefix."""
        if self._layout.recurrent and (later := [n for n in self._splits if n > position]):
            self._request.shared_prefix_boundary = min(later)

    def collect(self, manager: Any, tokens: int, first: bool, offers: Sequence[Offer]) -> None:
        """When a step of `tokens` has been scheduled. The `first` may begin at a checkpoint."""
        start = self._request.num_computed_tokens
        stop = start + tokens
        bounds = range(self._chunked(start - first) + self._chunk, stop + 1, self._chunk)
        reached = {n for n in bounds if self._wanted(n)}
        reached |= {n for _, _, n in offers if n % self._chunk == 0 and n <= stop}
        for position in reached - self._known - {0}:
            tables = manager.get_blocks(self._request.request_id).blocks
            exact = position == (stop if self._retention.exact_steps else None)
            self._hold(position, tables, exact or (first and position == start), offers)
        self.split_after(stop)

    def due(self, end: int | None = None) -> bool:
        return any(end is None or position <= end for position in self._held)

    def latest(self, end: int) -> int:
        """The last position up to `end` that the store has or is being given."""
        return max((position for position in self._known if position <= end), default=0)

    def blocks(self, end: int) -> Blocks:
        due = (blocks for position, blocks in self._held.items() if position <= end)
        return {place: block for blocks in due for place, block in blocks.items()}

    def drop(self, end: int | None = None) -> None:
        for position in [n for n in self._held if end is None or n <= end]:
            self._holds.release(list(self._held.pop(position).values()))

    def _hold(
        self, position: int, tables: Sequence[Sequence[Any]], exact: bool, offers: Sequence[Offer]
    ) -> None:
        """`exact` says that the request is between two steps at `position`. An offer counts only
        while its block is in the table, since vLLM does not withdraw one when it frees that."""
        blocks: Blocks = {}
        for group in self._layout.groups:
            for entry in () if group.full else group.saved(position):
                block = tables[group.table][entry]
                if group.state and block.is_null:
                    # With EAGLE, a state that is written inside a step lies one entry further on.
                    later = tables[group.table][entry + 1 : entry + 2]
                    block = next((b for b in later if b.block_hash_num_tokens == position), block)
                offered = (group.table, block.block_id, position) in offers
                if group.state and (block.is_null or not (exact or offered)):
                    return
                if not block.is_null:  # The store may have the rest of this window.
                    blocks[group.table, entry] = block.block_id
        self._holds.take(list(blocks.values()))
        self._held[position] = blocks
        self._known.add(position)

    def _wanted(self, position: int) -> bool:
        interval = self._retention.interval
        periodic = interval is None or (interval > 0 and -position % interval < self._chunk)
        if periodic or position >= self._last or position in self._marks:
            return True
        # The store wants a whole window, and vLLM frees an attention chunk as soon as it has ended.
        return any(
            position % group.window == 0 and self._wanted_within(position, group.window)
            for group in self._layout.groups
            if group.aligned and group.window
        )

    def _wanted_within(self, position: int, tokens: int) -> bool:
        later = range(position + self._chunk, position + tokens, self._chunk)
        return any(self._wanted(n) for n in later)

    def _chunked(self, tokens: int) -> int:
        return tokens - tokens % self._chunk
