"""Reaches into vLLM where its connector interface has no call for a need."""

import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._options import OPERATION

# Given the damaged blocks, and a way to start a running request afresh, it returns those blocks
# that are another connector's.
Recover = Callable[[set[int], Callable[[Any], None]], set[int]]

EXIT_SECONDS = 15.0  # As vLLM allows on ROCm.


def allow_time_to_exit(engine_utils: Any) -> None:
    """Without --shutdown-timeout, vLLM kills its engines right after it has told them to stop, so
    they could neither flush a tier nor close the audit log. Requests are still aborted at once."""
    usual = engine_utils.get_engine_process_shutdown_timeout

    def timeout(of_requests: float | None, of_process: float | None) -> Any:
        return usual(of_requests, EXIT_SECONDS if of_requests == of_process == 0 else of_process)

    engine_utils.get_engine_process_shutdown_timeout = timeout


def called_by(kind: type) -> bool:
    return any(isinstance(caller, kind) for caller in _callers())


def wrap_reset(manager: Any, around: Callable[[Callable[[], bool]], bool]) -> None:
    """vLLM refuses to empty its prefix cache while any block is held, and tells a connector of the
    attempt only afterwards, if at all."""
    reset = manager.reset_prefix_cache
    manager.reset_prefix_cache = lambda: around(reset)


def recover_by_preemption(manager: Any, recover: Recover) -> None:
    """For layerwise loads, whose requests are running when one fails. To be called from within the
    constructor of the scheduler that owns `manager`.

    vLLM's own recovery raises if there are several block tables. With one, 0.32 only lowers the
    count of computed tokens, and still emits the token of a step that is in flight.
    """
    scheduler = _find_scheduler(manager)
    usual = scheduler._handle_invalid_blocks

    def restart(request: Any) -> None:
        if request in scheduler.running:
            scheduler.running.remove(request)
            scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
            # So that the first model runner is sent the request's tokens again.
            getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)

    def handle(damaged: set[int], *rest: Any) -> Any:
        others = recover(damaged, restart)
        return usual(others, *rest) if others else set()

    scheduler._handle_invalid_blocks = handle


def _find_scheduler(manager: Any) -> Any:
    """vLLM gives a connector no reference to it."""
    for scheduler in _callers():
        preempt = getattr(scheduler, "_preempt_request", None)
        if (
            preempt is not None
            and getattr(scheduler, "kv_cache_manager", None) is manager
            and hasattr(scheduler, "_handle_invalid_blocks")
            and "drop_stale_output" in inspect.signature(preempt).parameters
        ):
            return scheduler
    raise InvalidArgument(
        f"{OPERATION}: layerwise cannot be used with this vLLM's scheduler, which offers no way to"
        " start a request again after a failed load"
    )


def _callers() -> Iterator[Any]:
    """The objects whose methods are running."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_locals.get("self")
        frame = frame.f_back
