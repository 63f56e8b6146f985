"""Closes a store's parts in order. Nothing here refers to the store, which may be gone."""

import logging
import threading
from typing import TYPE_CHECKING

from tokenferry import _native
from tokenferry.errors import Error
from tokenferry.kv._pages import PageBinding
from tokenferry.kv._torch.backend import TorchBackend

if TYPE_CHECKING:
    from tokenferry._remote import Remote


def log_faults(store: _native.KVStore) -> None:
    for line in store.take_warnings():
        logging.getLogger("tokenferry").warning("%s", line.decode(errors="replace"))


def close_store(
    store: _native.KVStore, pages: PageBinding, remote: "Remote | None", driver: TorchBackend | None
) -> None:
    """After Ctrl-C the transfers go on, so their threads stay until another call."""
    pages.stop_if_moved()
    try:
        store.close()
    except Error:
        _stop_threads(store, pages, remote, driver)
        raise
    _stop_threads(store, pages, remote, driver)


def close_dropped(
    store: _native.KVStore, pages: PageBinding, remote: "Remote | None", driver: TorchBackend | None
) -> None:
    parts = (store, pages, remote, driver)
    if driver is not None and driver.workers.is_calling():
        # The collector runs on any thread, and this one would wait for itself.
        threading.Thread(target=close_store, args=parts, daemon=False).start()
        return
    try:
        close_store(*parts)
    except Error:
        raise
    except BaseException:  # No other call will come, and the engine's destructor would wait too.
        store.abort("closing the store was interrupted", with_saves=True)
        _stop_threads(*parts)
        raise


def _stop_threads(
    store: _native.KVStore, pages: PageBinding, remote: "Remote | None", driver: TorchBackend | None
) -> None:
    pages.release()
    log_faults(store)
    if remote is not None:
        remote.close()
    if driver is not None:
        driver.close()
