"""Notes where each request's prompt came from, for the trace. docs/reference/formats.md has the
events. The scheduler may have no observer, so they travel to the first worker, which writes them.
"""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tokenferry import _native
from tokenferry._observe import observer
from tokenferry.integrations.vllm._messages import Restore, Span


@dataclass
class _Admitted:
    request: Any
    resumed: bool
    external: int
    since: float
    computed: int | None = None  # Known from its first step on.


class Tracer:
    def __init__(self) -> None:
        self._asked = bool(os.environ.get("TOKENFERRY_TRACE"))
        self._local: dict[str, int] = {}
        self._seen: set[str] = set()
        self._loading: dict[str, _Admitted] = {}
        self._prefilling: dict[str, _Admitted] = {}
        self._spans: list[Span] = []

    def __bool__(self) -> bool:
        return bool(self._spans)

    def match(self, request: Any, local: int) -> None:
        if self._asked or observer.running:
            self._local[request.request_id] = local

    def admit(self, request: Any, external: int, eligible: bool) -> None:
        """vLLM admits a request once more after its load, without asking for a match."""
        name = request.request_id
        if (local := self._local.pop(name, None)) is None:
            return
        resumed, others = request.num_preemptions > 0, 0
        # vLLM may have revised its own hit since, and another connector may have supplied the rest.
        if not resumed and (own := getattr(request, "prefill_stats", None)) is not None:
            local, others = own.num_local_cached_tokens, own.num_external_cached_tokens - external
        now = time.monotonic()
        counts = {"tokens": request.num_tokens, "engine": local, "external": external}
        counts |= {"other_connectors": others, "resumed": resumed, "again": name in self._seen}
        counts["eligible"] = eligible
        counts["reads_engine"] = not getattr(request, "skip_reading_prefix_cache", False)
        self._spans.append(Span("admit", now, now, counts))
        self._seen.add(name)
        self._prefilling[name] = admitted = _Admitted(request, resumed, external, now)
        if external:
            self._loading[name] = admitted

    def end_load(self, name: str, slowest: Restore | None, failed: bool) -> None:
        """Without a restore, the load has `failed` or was cancelled."""
        if (admitted := self._loading.pop(name, None)) is None:
            return
        counts, left = {"resumed": int(admitted.resumed)}, admitted.external
        if failed or slowest is None:
            counts["failed" if failed else "cancelled"] = left
        else:  # A load fills whole blocks, of which vLLM may have asked for less.
            for tier, tokens in slowest.tokens.items():
                counts[tier] = min(tokens, left)
                left -= counts[tier]
        self._spans.append(Span("restore", admitted.since, time.monotonic(), counts))

    def finish(self, request: Any) -> None:
        self._local.pop(request.request_id, None)
        self._seen.discard(request.request_id)
        if (admitted := self._prefilling.pop(request.request_id, None)) is not None:
            self._end_prefill(admitted)

    def take(self, scheduled: Mapping[str, int]) -> list[Span]:
        """Once a step. Times then count from now, since the worker may have another clock."""
        now = time.monotonic()
        for name, admitted in list(self._prefilling.items()):
            request = admitted.request
            if admitted.computed is None and name in scheduled:
                admitted.computed = request.num_prompt_tokens - request.num_computed_tokens
                admitted.since = now
            elif self._end_prefill(admitted):
                del self._prefilling[name]
        spans, self._spans = self._spans, []
        return [replace(span, begin=span.begin - now, end=span.end - now) for span in spans]

    def _end_prefill(self, admitted: _Admitted) -> bool:
        """Whether there is nothing more to wait for."""
        request = admitted.request
        if request.num_preemptions:
            return True
        if admitted.computed is None or request.num_tokens == request.num_prompt_tokens:
            return False
        counts = {"tokens": admitted.computed}
        self._spans.append(Span("prefill", admitted.since, time.monotonic(), counts))
        return True


def write(spans: list[Span]) -> None:
    for span in spans:
        counts = {name: int(count) for name, count in span.counts.items()}
        _native.trace_serving(span.name, span.begin, span.end, counts)
