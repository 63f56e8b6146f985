"""Replays vLLM's sequence of calls on the connector's logic, where vLLM is not installed.

It has chunked prefill, a prefix cache, preemption, aborts and asynchronous scheduling.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenferry.bench.vllm_blocks import Blocks, Request
from tokenferry.errors import Error
from tokenferry.integrations.vllm._messages import Plan, Report
from tokenferry.integrations.vllm._scheduler import Scheduler
from tokenferry.integrations.vllm._worker import Worker


@dataclass(frozen=True)
class Scheduled:
    """Tokens `start` to `stop` of a request, in one step."""

    request: Request
    start: int
    stop: int
    tables: list[list[int]]
    preemptions: int
    samples: bool


# (batch, each rank's wait_for_layer_load) to the token that follows each entry.
Forward = Callable[[list[Scheduled], list[Callable[[str], None]]], list[int]]


@dataclass(frozen=True)
class _Output:
    batch: list[Scheduled]
    tokens: list[int]
    ready: list[str]
    failed: set[str]
    damaged: set[int]
    report: Report


class Engine:
    """With `ahead`, a step is scheduled before the output of the last one has been read."""

    def __init__(self, blocks: Blocks, forward: Forward, step_tokens: int, ahead: bool) -> None:
        self.blocks = blocks
        self.scheduler: Scheduler | None = None
        self.workers: Sequence[Worker] = ()
        self.layerwise = False
        self.steps = 0
        self._forward = forward
        self._step_tokens = step_tokens
        self._ahead = ahead
        self._waiting: list[Request] = []
        self._running: list[Request] = []
        self._loading: dict[str, Request] = {}
        self._ready: Counter[str] = Counter()
        self._failed: set[str] = set()
        self._outputs: deque[_Output] = deque()

    @property
    def busy(self) -> bool:
        own = self._waiting or self._running or self._loading or self._outputs
        return bool(own or (self.scheduler and self.scheduler.busy))

    def add(self, request: Request) -> None:
        self._waiting.append(request)
        if self.scheduler:
            self.scheduler.add(request)

    def finish(self, request: Request) -> None:
        request.finished = True
        (self._running if request in self._running else self._waiting).remove(request)
        if self.scheduler:
            request.returned_params = self.scheduler.finish(request)
        if not request.loading:
            self.blocks.release(request)

    def preempt(self, request: Request) -> None:
        if request in self._running:
            self._running.remove(request)
            self._waiting.insert(0, request)
            self.blocks.release(request)
            request.num_computed_tokens, request.pending = 0, []
            request.num_preemptions += 1

    def run(self, seconds: float = 600) -> None:
        deadline = time.monotonic() + seconds
        while self.busy:
            if time.monotonic() > deadline:
                raise Error(f"bench: the replayed engine was still busy after {seconds} s")
            self.step()

    def step(self) -> None:
        self.steps += 1
        batch = self._schedule()
        tokens = {entry.request.request_id: entry.stop - entry.start for entry in batch}
        plan = self.scheduler.plan(tokens, {}) if self.scheduler else Plan()
        for entry in batch:
            entry.request.num_computed_tokens = entry.stop
            entry.request.num_in_flight_tokens += entry.stop - entry.start
        self._outputs.append(self._execute(batch, plan))
        while len(self._outputs) > (self._ahead and bool(batch)):
            self._absorb(self._outputs.popleft())
        if not batch and self.busy:
            time.sleep(0.001)

    def _schedule(self) -> list[Scheduled]:
        batch: list[Scheduled] = []
        budget, running = self._step_tokens, len(self._running)
        for request in self._running:
            if budget == 0 or len(request.output) + len(request.pending) >= request.max_tokens:
                continue
            start = request.num_computed_tokens
            stop = min(request.num_tokens + len(request.pending), start + budget)
            stop = self.blocks.clip(request, start, stop)
            while not self.blocks.allocate(request, start, stop, []):
                if self.scheduler and self.scheduler.hurry():
                    return batch
                self.preempt(self._running[-1])
                if request not in self._running:
                    return batch
            batch.append(self._scheduled(request, start, stop))
            budget -= stop - start
        if len(self._running) == running:
            self._admit(batch, budget)
        return batch

    def _admit(self, batch: list[Scheduled], budget: int) -> None:
        for request in sorted(self._waiting, key=lambda request: not request.num_computed_tokens):
            if budget == 0 or request.loading:
                continue
            start, found, external, outside = request.num_computed_tokens, [], 0, False
            if start == 0:
                found = self.blocks.find(request)
                start = len(found) * self.blocks.page_tokens
                if self.scheduler:
                    gain, outside = self.scheduler.match(request, start)
                    if gain is None:
                        continue
                    external = gain
            start += external
            stop = self.blocks.clip(request, start, min(request.num_tokens, start + budget))
            if not self.blocks.allocate(request, start, start if outside else stop, found):
                return
            if self.scheduler:
                self.scheduler.admit(request, external)
            request.num_computed_tokens = start
            request.restored += external
            if outside:
                request.loading = True
                self._loading[request.request_id] = request
                continue
            self._waiting.remove(request)
            self._running.append(request)
            self.blocks.publish(request, 0, start)
            batch.append(self._scheduled(request, start, stop))
            budget -= stop - start

    def _scheduled(self, request: Request, start: int, stop: int) -> Scheduled:
        self.blocks.publish(request, start, stop)
        samples = stop == request.num_tokens + len(request.pending)
        tables = self.blocks.tables(request)
        return Scheduled(request, start, stop, tables, request.num_preemptions, samples)

    def _execute(self, batch: list[Scheduled], plan: Plan) -> _Output:
        for worker in self.workers if plan else ():
            worker.begin(plan)
        tokens = self._forward(batch, [w.wait_layer for w in self.workers]) if batch else []
        for entry, token in zip(batch, tokens, strict=True):
            entry.request.pending += [token] * entry.samples
        ended = [worker.ready() for worker in self.workers]
        ready = [name for names, _ in ended for name in names]
        failed = {name for _, names in ended for name in names}
        damaged = {page for worker in self.workers for page in worker.damaged()}
        report = sum((worker.report() for worker in self.workers), Report())
        return _Output(batch, tokens, ready, failed, damaged, report)

    def _absorb(self, output: _Output) -> None:
        if output.damaged and self.scheduler and self.layerwise:
            self.scheduler.recover(output.damaged, self.preempt)
        elif output.damaged:
            self._rewind(output.damaged)
        self._failed |= output.failed
        for entry, token in zip(output.batch, output.tokens, strict=True):
            request = entry.request
            request.num_in_flight_tokens -= entry.stop - entry.start
            stale = request.finished or request.num_preemptions != entry.preemptions
            if entry.samples and not stale:
                del request.pending[0]
                request.all_token_ids.append(token)
                request.output.append(token)
                if len(request.output) == request.max_tokens:
                    self.finish(request)
        if self.scheduler and output.report:
            self.scheduler.update(output.report)
        for name in output.ready:
            self._ready[name] += 1
            if self._ready[name] == len(self.workers):
                del self._ready[name]
                request = self._loading.pop(name)
                request.loading = False
                if name in self._failed:
                    self._failed.remove(name)
                    request.num_computed_tokens = 0
                if request.finished or not request.num_computed_tokens:
                    self.blocks.release(request)

    def _rewind(self, damaged: set[int]) -> None:
        """Like vLLM, it can do this only with a single block table."""
        for request in self._loading.values():
            (pages,) = self.blocks.tables(request)
            if bad := [n for n, page in enumerate(pages) if page in damaged]:
                good = bad[0] * self.blocks.page_tokens
                request.num_computed_tokens = min(request.num_computed_tokens, good)
