"""Hands a prompt from a prefill server to a decode server, by vLLM's `kv_transfer_params`.

The prefill server answers while its save is still under way, and promises a number of tokens. A
proxy copies that into the decode server's request, which repeats its lookup until it finds them.
"""

import logging
import time
from dataclasses import dataclass
from typing import Any

from tokenferry.integrations.vllm._figures import Figures

_PROMISE = "tokenferry_tokens"
# The pause between two lookups: this much of the wait so far, within these seconds.
_PAUSE_SHARE, _LEAST_PAUSE, _MOST_PAUSE = 0.125, 0.002, 0.1

_log = logging.getLogger("vllm.tokenferry")


def is_prefill(request: Any) -> bool:
    return bool(_params(request).get("do_remote_decode"))


def promise(tokens: int) -> dict[str, Any]:
    return {"do_remote_prefill": True, "do_remote_decode": False, _PROMISE: tokens}


@dataclass
class _Awaited:
    tokens: int
    since: float | None = None  # The first lookup that fell short.
    next_lookup: float = 0


class Handovers:
    """The decode server's side."""

    def __init__(self, timeout: float, figures: Figures) -> None:
        self._timeout = timeout
        self._figures = figures
        self._awaited: dict[str, _Awaited] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._awaited

    def add(self, request: Any) -> None:
        params = _params(request)
        tokens = params.get(_PROMISE)
        if params.get("do_remote_prefill") and isinstance(tokens, int) and tokens > 0:
            self._awaited[request.request_id] = _Awaited(tokens)

    def pauses(self, name: str) -> bool:
        return name in self._awaited and time.monotonic() < self._awaited[name].next_lookup

    def waits(self, name: str, found: int, most: int, final: bool) -> bool:
        """Whether to look again, having `found` tokens of the `most` that the request can use."""
        if (awaited := self._awaited.get(name)) is None:
            return False
        now, wanted = time.monotonic(), min(awaited.tokens, most)
        if awaited.since is None:
            awaited.since = now
        waited = now - awaited.since
        if found < wanted and not final and waited < self._timeout:
            awaited.next_lookup = now + min(max(waited * _PAUSE_SHARE, _LEAST_PAUSE), _MOST_PAUSE)
            return True
        del self._awaited[name]
        self._figures.count_handover(found >= wanted, waited)
        if found < wanted and not final:
            _log.warning(
                "tokenferry: %d of %d promised tokens arrived within %g s, so vLLM will compute the"
                " rest; if none ever do, compare the two servers' start-up lines and key files",
                *(found, wanted, self._timeout),
            )
        return False

    def drop(self, name: str) -> None:
        self._awaited.pop(name, None)


def _params(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    return params if isinstance(params, dict) else {}
