"""The scheduler's side of saves: it keeps vLLM from reusing a block while a worker reads it.

A save takes its own reference on each block, so it is safe through a preemption, an abort or the
end of its request. Cancelling it when the block is handed on would come too late, since a model
runner may zero new blocks before it calls the connector.
"""

import itertools
import time
from dataclasses import dataclass
from typing import Any

from tokenferry.integrations.vllm._holds import Holds
from tokenferry.integrations.vllm._messages import Plan, Report, Save

# Seconds for which a save may keep blocks that its request has let go of: as a rule, and while a
# running request is short of blocks.
PATIENCE = 2.0
PATIENCE_WHEN_SHORT = 0.1


@dataclass
class _Held:
    request: Any
    preemptions: int
    blocks: list[int]
    passing: list[int]  # Of windows and states, which even a running request lets go of.
    workers_left: int
    tokens: int
    patience: float  # The least, whether or not blocks are short.
    failed: bool = False
    alone_since: float | None = None
    cancelled: bool = False
    before_reset: bool = False

    @property
    def alone(self) -> bool:
        return bool(self.request.is_finished() or self.request.num_preemptions != self.preemptions)


class Saves:
    def __init__(self, workers: int, holds: Holds) -> None:
        self._workers = workers
        self._holds = holds
        self._ids = itertools.count()
        self._held: dict[int, _Held] = {}
        self._unsent: dict[int, Save] = {}
        self._short = False

    @property
    def busy(self) -> bool:
        return bool(self._held)

    @property
    def before_reset(self) -> bool:
        """Whether a save that was under way at `note_reset` still is."""
        return any(held.before_reset for held in self._held.values())

    def has(self, request: Any) -> bool:
        return any(held.request is request for held in self._held.values())

    def start(self, request: Any, save: Save, passing: list[int], patience: float) -> None:
        save_id = next(self._ids)
        blocks = [page for table in save.pages for page in table if page >= 0]
        self._holds.take(blocks)
        tokens = len(save.prefix.tokens)
        self._held[save_id] = _Held(
            request, request.num_preemptions, blocks, passing, self._workers, tokens, patience
        )
        self._unsent[save_id] = save

    def note_reset(self) -> None:
        for held in self._held.values():
            held.before_reset = True

    def hurry(self) -> bool:
        """For when blocks have run out. Whether some will come back soon."""
        self._short = any(self._frees_blocks(held) for held in self._held.values())
        return self._short

    def end(self, report: Report) -> list[tuple[Any, int]]:
        """Returns the request and the tokens of each save that every worker has completed."""
        completed = []
        for save_id in report.saved:
            held = self._held[save_id]
            held.failed |= save_id in report.unsaved
            held.workers_left -= 1
            if not held.workers_left:
                self._holds.release(self._held.pop(save_id).blocks)
                if not (held.failed or held.cancelled):
                    completed.append((held.request, held.tokens))
        return completed

    def write(self, plan: Plan) -> None:
        now = time.monotonic()
        short, self._short = self._short, False
        usual = PATIENCE_WHEN_SHORT if short else PATIENCE
        for save_id, held in self._held.items():
            if held.cancelled or not (self._frees_blocks(held) if short else held.alone):
                held.alone_since = None
            elif held.alone_since is None:
                held.alone_since = now
            elif now - held.alone_since >= max(usual, held.patience):
                held.cancelled = True
                plan.cancelled_saves.append(save_id)
        plan.saves, self._unsent = self._unsent, {}

    def _frees_blocks(self, held: _Held) -> bool:
        return held.alone or self._holds.frees_any(held.passing)
