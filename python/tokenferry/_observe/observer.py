"""The process's one observer."""

import atexit
import contextlib
import logging
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tokenferry import _native
from tokenferry._arguments import integer, path, size, typed
from tokenferry._closing import Closing
from tokenferry._forks import disown
from tokenferry._observe.registry import stores
from tokenferry._workers import Workers
from tokenferry.errors import Error, InvalidArgument

if TYPE_CHECKING:
    from tokenferry._observe.metrics import Exporter

_File = str | os.PathLike[str] | None
_log = logging.getLogger("tokenferry")

running: "list[Observer]" = []


@dataclass(frozen=True)
class Alert:
    """Something unusual that an observer has seen."""

    kind: str
    """"spike", "slow_link", "straggler", "integrity", "access", "audit" or "trace"."""
    subject: str
    """A tenant's name, a rank, a link or a file."""
    message: str
    """What the subject did, for people to read."""


class Observer(Closing):
    """What `observe` returns. It runs until `close`, the end of `with`, or the program's end."""

    def __init__(
        self,
        options: _native.ObserverOptions,
        on_alert: Callable[[Alert], object] | None,
        exporter: "Exporter | None",
    ) -> None:
        self._exporter = exporter
        self._native = _native.Observer(options)
        self._on_alert = on_alert
        self._alerts = Workers("tokenferry-alerts", self._tell)
        self._alerts.start()
        if exporter is not None:
            exporter.source = self._native
        running.append(self)
        # A forked worker of multiprocessing ends without `atexit`.
        multiprocessing.util.Finalize(None, _close_at_exit, exitpriority=0)

    @property
    def metrics_port(self) -> int | None:
        """The port on which this process serves its metrics."""
        return None if self._exporter is None else self._exporter.port

    def close(self) -> None:
        """Completes the trace and the audit log. Raises if audit entries could not be written."""
        if self not in running:
            return
        running.remove(self)
        try:
            for store in list(stores):  # It waits for their transfers, to record them.
                store._native.hurry()
            self._native.stop()
        finally:
            if self._exporter is not None:
                self._exporter.close()
            self._alerts.join(5)

    def _tell(self) -> None:
        while (raised := self._native.next_alert()) is not None:
            alert = Alert(raised.kind, raised.subject, raised.message)
            _log.warning("%s alert: %r %s", alert.kind, alert.subject, alert.message)
            try:
                if self._on_alert is not None:
                    self._on_alert(alert)
            except Exception:
                _log.exception("on_alert raised")


def observe(
    trace: _File = None,
    audit_log: _File = None,
    key_file: _File = None,
    metrics_port: int | None = None,
    *,
    metrics_address: str = "127.0.0.1",
    on_alert: Callable[[Alert], object] | None = None,
    audit_when_full: Literal["refuse", "gap"] = "refuse",
    audit_rotate: int | str = "64MiB",
) -> Observer:
    """Records what every group and store of this process does, from now on.

    Alerts and NVTX ranges are always on; the rest is optional. In a file's name, "{rank}" and
    "{pid}" are filled in. Among several ranks, a name without them gets ".rank3" before its suffix.

    Args:
        trace: A Chrome trace, for Perfetto and `tokenferry report`. It is replaced.
        audit_log: A chain of JSON lines, which goes on across restarts. It needs `key_file`.
        key_file: Any key file of the ring, for the audit log's key.
        metrics_port: Serves Prometheus metrics on this port plus the local rank. 0 is any port.
        metrics_address: Where it listens.
        on_alert: Is called with each `Alert`, on a thread of its own. Alerts are logged too.
        audit_when_full: While the log cannot be written, "refuse" makes new calls raise `Error`,
            and "gap" lets them go on and counts the entries that are lost.
        audit_rotate: The size at which the log becomes LOG.1, LOG.2 and so on.
    """
    operation = "observe"
    if running:
        raise InvalidArgument(
            "observe: a process has one observer at a time, and this one has one already,"
            " from an earlier call or a TOKENFERRY_ variable"
        )
    if on_alert is not None and not callable(on_alert):
        raise InvalidArgument(f"observe: on_alert must be callable, got {type(on_alert).__name__}")
    if audit_when_full not in ("refuse", "gap"):
        raise InvalidArgument(
            f"observe: audit_when_full must be 'refuse' or 'gap', got {audit_when_full!r}"
        )
    if (rotate := size(operation, "audit_rotate", audit_rotate)) < 1:
        raise InvalidArgument(f"observe: audit_rotate must be positive, got {audit_rotate!r}")
    if (audit_log is None) != (key_file is None):
        raise InvalidArgument("observe: audit_log and key_file need each other")
    rank, ranks, local_rank = _position()
    options = _native.ObserverOptions()
    options.rank = rank
    files = [("trace", trace), ("audit_log", audit_log)]
    own = {name: _own(path(operation, name, f), rank, ranks) for name, f in files if f is not None}
    if key_file is not None:
        own["key_file"] = path(operation, "key_file", key_file)
        options.set_audit(own["audit_log"], own["key_file"], audit_when_full == "refuse", rotate)
    if len(set(map(os.path.realpath, own.values()))) < len(own):
        raise InvalidArgument("observe: trace, audit_log and key_file must be different files")
    if trace is not None:
        options.set_trace(own["trace"])
    exporter = None
    if metrics_port is not None:
        from tokenferry._observe.metrics import Exporter

        port = integer(operation, "metrics_port", metrics_port)
        address = typed(operation, "metrics_address", metrics_address, str)
        exporter = Exporter(address, port + local_rank if port > 0 else port)
    try:
        return Observer(options, on_alert, exporter)
    except BaseException:
        if exporter is not None:
            exporter.close()
        raise


def _position() -> tuple[int, int, int]:
    """This process's rank, the number of ranks, and its rank on this host."""
    dist = sys.modules.get("torch.distributed")
    try:
        if dist is not None and dist.is_available() and dist.is_initialized():
            rank, ranks = dist.get_rank(), dist.get_world_size()
        else:
            rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        return rank, ranks, int(os.environ.get("LOCAL_RANK", rank))
    except ValueError as error:
        raise InvalidArgument(f"observe: RANK, WORLD_SIZE and LOCAL_RANK: {error}") from None


def _own(name: bytes, rank: int, ranks: int) -> bytes:
    text = os.fsdecode(name)
    filled = text.replace("{rank}", str(rank)).replace("{pid}", str(os.getpid()))
    if filled == text and ranks > 1 and Path(text).name:
        filled = str(Path(text).with_suffix(f".rank{rank}{Path(text).suffix}"))
    return os.fsencode(filled)


@atexit.register
def _close_at_exit() -> None:
    for observer in list(running):
        for store in list(stores):
            with contextlib.suppress(Error):  # A closed store has nothing left to report.
                store.flush()
        observer.close()


def _forget_in_child() -> None:
    while running:
        observer = running.pop()
        if observer._exporter is not None:
            observer._exporter.close_in_child()
        disown(observer, "Observer")
    while stores:
        disown(stores.popitem()[0], "KVStore")


os.register_at_fork(after_in_child=_forget_in_child)
