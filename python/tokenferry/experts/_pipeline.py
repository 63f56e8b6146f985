"""`apply`: dispatch, experts and combine, on parts of the tokens that overlap."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from tokenferry.errors import InvalidArgument
from tokenferry.experts._batch import Batch
from tokenferry.experts._calls import Calls, MappedPlacement, Tokens, Wire
from tokenferry.experts._engine import Engine
from tokenferry.experts._starts import is_matrix


@dataclass(slots=True)
class Pipeline:
    """While the experts work on part i, part i + 1 is on its way to them and part i - 1 back.

    A rank splits its tokens as suits their number. The first dispatch tells all ranks the most
    parts that any has, and those with fewer go on with empty ones.
    """

    calls: Calls
    mapped: MappedPlacement
    wire: Wire
    weighted: bool
    experts: Callable[[Batch], torch.Tensor]
    meanwhile: Callable[[], None] | None = None
    """Runs while the first part travels."""
    unmade: bool = False
    """Whether other ranks wait for calls that this one has still to make."""

    def run(self, tokens: Tokens, parts: int) -> torch.Tensor:
        try:
            return self._run(tokens, parts)
        except BaseException as error:
            if self.unmade:
                self.calls.native.abandon(f"apply: this rank raised {type(error).__name__}")
            raise

    def _run(self, tokens: Tokens, own_parts: int) -> torch.Tensor:
        sizes = part_sizes(len(tokens.x), own_parts) if own_parts > 1 else []
        inputs = _split(tokens, sizes) if sizes else [tokens]
        deferred = own_parts > 1 or self.meanwhile is not None
        first = self.calls.dispatch(inputs[0], self.mapped, self.wire, deferred, own_parts)
        self.unmade = True

        def dispatch(part: int) -> Callable[[], Batch]:
            if part == len(inputs):
                inputs.append(_nothing(inputs[-1]))
            return self.calls.dispatch(inputs[part], self.mapped, self.wire, True)

        coming = deque([dispatch(1)] if own_parts > 1 else [])
        if self.meanwhile is not None:
            self.meanwhile()
        try:
            batch = first()
        except InvalidArgument:  # On all ranks, which are in step unless a second part has left.
            self.unmade = own_parts > 1
            raise
        del first
        route = batch._origin.route
        parts = 1 if isinstance(route, tuple) else route.parts
        if parts == 1:
            finish = self.calls.combine(self.experts(batch), batch._origin, self.weighted, False)
            self.unmade = False
            return finish()
        if not coming:
            coming.append(dispatch(1))

        whole: torch.Tensor | None = None
        outs: list[torch.Tensor | None] = [None] * parts
        returning: deque[Callable[[], torch.Tensor]] = deque()
        done = []
        for part in range(parts):
            batch = coming.popleft()() if part > 0 else batch
            rows, origin = self.experts(batch), batch._origin
            if part == 0 and sizes and not torch.is_grad_enabled() and torch.is_tensor(rows):
                whole = rows.new_empty(len(tokens.x), tokens.x.shape[1])
                outs[:own_parts] = whole.split(sizes)
            if part + 2 < parts:
                coming.append(dispatch(part + 2))  # First, since the experts need it sooner.
            returning.append(self.calls.combine(rows, origin, self.weighted, True, outs[part]))
            self.unmade = part + 1 < parts
            del batch, rows
            if len(returning) > 2:
                done.append(returning.popleft()())
        done += [finish() for finish in returning]
        return torch.cat(done) if whole is None else whole


def part_sizes(tokens: int, parts: int) -> list[int]:
    """The first part's way out and the last one's way back stay exposed, so those two are half as
    large as the others."""
    bounds = [0, *accumulate([1, *[2] * (parts - 2), 1])]
    return [b - a for a, b in pairwise(-(-tokens * bound // bounds[-1]) for bound in bounds)]


def choose_parts(
    native: Engine, tokens: Tokens, wanted: int | None, limits: tuple[int, int]
) -> int:
    """1 for arguments that dispatch will refuse, so that it does before any part has left.
    `limits` are the group's experts and its most tokens."""
    given = [t for t in (tokens.x, tokens.scales, tokens.ids, tokens.weights) if t is not None]
    if len(given) < 3 or not all(map(is_matrix, given)):
        return 1
    count = len(tokens.x)
    parts = native.parts(count) if wanted is None else wanted
    if parts == 1 or count > limits[1] or any(len(t) != count for t in given):
        return 1
    if tokens.ids.dtype not in (torch.int32, torch.int64) or tokens.ids.numel() == 0:
        return 1
    # torch_npu does not list aminmax for the Ascend 950.
    low, high = torch.stack([tokens.ids.amin(), tokens.ids.amax()]).tolist()
    return parts if low >= -1 and high < limits[0] else 1


def _split(tokens: Tokens, sizes: list[int]) -> list[Tokens]:
    scales = [None] * len(sizes) if tokens.scales is None else tokens.scales.split(sizes)
    columns = (tokens.x.split(sizes), scales, tokens.ids.split(sizes), tokens.weights.split(sizes))
    return [Tokens(*part) for part in zip(*columns, strict=True)]


def _nothing(tokens: Tokens) -> Tokens:
    scales = None if tokens.scales is None else tokens.scales[:0]
    return Tokens(tokens.x[:0], scales, tokens.ids[:0], tokens.weights[:0])
