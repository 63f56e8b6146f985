"""Starts a running request afresh, after a layerwise load has failed under it.

vLLM's own recovery only lowers the scheduler's count of computed tokens. Its second model runner
keeps that count on the device and never lowers it, and with asynchronous scheduling the next step
is already running, and its token would be emitted. A preemption mends both. The connector interface
offers none, so this is the one place that reaches past it.
"""

import inspect
import time
from collections.abc import Callable
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._options import OPERATION


def find_restart(manager: Any) -> Callable[[Any], None]:
    """To be called from within the constructor of the scheduler that owns `manager`."""
    frame = inspect.currentframe()
    while frame is not None:
        scheduler = frame.f_locals.get("self")
        preempt = getattr(scheduler, "_preempt_request", None)
        if (
            preempt is not None
            and getattr(scheduler, "kv_cache_manager", None) is manager
            and "drop_stale_output" in inspect.signature(preempt).parameters
        ):
            return lambda request: _restart(scheduler, request)
        frame = frame.f_back
    raise InvalidArgument(
        f"{OPERATION}: layerwise cannot be used with this vLLM's scheduler, which offers no way to"
        " start a request again after a failed load"
    )


def _restart(scheduler: Any, request: Any) -> None:
    if request in scheduler.running:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        # So that the first model runner is sent the request's tokens again.
        getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)
