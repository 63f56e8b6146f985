"""Starts an observer in a program that does not call `observe`."""

import logging
import multiprocessing
import os
import threading
from typing import Any

from tokenferry._observe import observer
from tokenferry._observe.ports import PortInUse
from tokenferry.errors import InvalidArgument

_OPTIONS = (
    "trace",
    "audit_log",
    "key_file",
    "metrics_port",
    "metrics_address",
    "audit_when_full",
    "audit_rotate",
)
_SWITCHES = ("TRACE", "AUDIT_LOG", "METRICS_PORT")
_starting = threading.Lock()


def _unlock_in_child() -> None:
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_child)


def observe_if_asked() -> None:
    """For each new group and store. By then the process knows its rank, and has been forked."""
    asked = any(os.environ.get(f"TOKENFERRY_{name}") for name in _SWITCHES)
    if not asked and os.environ.get("TOKENFERRY_ALERTS", "") in ("", "0"):
        return
    given = {name: os.environ.get(f"TOKENFERRY_{name.upper()}") for name in _OPTIONS}
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    if "audit_log" not in options:
        options.pop("key_file", None)
    if options.get("metrics_port", "").strip().isdecimal():
        options["metrics_port"] = int(options["metrics_port"])
    with _starting:
        try:
            if not observer.running:
                _observe(options)
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} (from the TOKENFERRY_ variables)") from None


def close_in_worker() -> None:
    """For an engine that is shutting down. Its parent may kill it before Python has exited."""
    if multiprocessing.parent_process() is not None:
        for running in list(observer.running):
            running.close()


def _observe(options: dict[str, Any]) -> None:
    """Replicas on a host often have the same variables, and none should die for its metrics."""
    try:
        observer.observe(**options)
    except PortInUse as error:
        logging.getLogger("tokenferry").warning("%s; this process goes on without them", error)
        del options["metrics_port"]
        observer.observe(**options)
