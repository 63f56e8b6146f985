"""The keys by which ranks agree. They lie in the job's store, which must outlive every rank."""

import os
import queue
import secrets
import socket
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from tokenferry.errors import PeerLost

T = TypeVar("T")


class Keys(Protocol):
    """No call waits for another rank. Each raises `PeerLost` if the store is out of reach."""

    timeout: float

    def get(self, key: str) -> bytes | None: ...
    def get_all(self, keys: Sequence[str]) -> list[bytes] | None:
        """None unless all are there."""

    def set(self, key: str, value: bytes) -> None: ...
    def claim(self, key: str, value: bytes) -> bytes:
        """Sets a key that is not there, and returns its value. One of several ranks wins."""

    def delete(self, key: str) -> None: ...


def open_keys(store: dist.Store, timeout: float) -> Keys:
    root: Any = store
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    if isinstance(root, dist.FileStore):
        job = store.compare_set("tokenferry/elastic", "", secrets.token_hex(8)).decode()
        path = root.path  # type: ignore[attr-defined]
        return FolderKeys(Path(f"{path}.tokenferry-{job}"), timeout)
    if isinstance(root, dist.TCPStore) and _listens_on(root.port):
        warnings.warn(
            "ExpertGroup: the job's store runs inside this rank, so the group cannot go on without"
            " it. Start the job with `tokenferry launch`: see docs/guides/elastic.md",
            stacklevel=2,
        )
    # A connection of its own, since a `wait` of the program blocks the shared one.
    return StoreKeys(dist.PrefixStore("tokenferry/elastic", store.clone()), timeout)


class StoreKeys:
    """A store's calls have no deadline where a link is cut, so a thread makes them."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        self.timeout = timeout
        self._store: Any = store
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        name = "tokenferry-store"
        threading.Thread(target=_make_calls, args=[self._calls], name=name, daemon=True).start()
        weakref.finalize(self, self._calls.put, None).atexit = False

    def get(self, key: str) -> bytes | None:
        values = self.get_all([key])
        return None if values is None else values[0]

    def get_all(self, keys: Sequence[str]) -> list[bytes] | None:
        store = self._store
        return self._call(lambda: store.multi_get(keys) if store.check(keys) else None)

    def set(self, key: str, value: bytes) -> None:
        self._call(self._store.set, key, value)

    def claim(self, key: str, value: bytes) -> bytes:
        return bytes(self._call(self._store.compare_set, key, "", value))

    def delete(self, key: str) -> None:
        self._call(self._store.delete_key, key)

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        result: Future[T] = Future()
        self._calls.put((result, function, arguments))
        try:
            # A process that was frozen wakes with its deadline passed, and its answer waiting.
            with suppress(TimeoutError):
                return result.result(self.timeout)
            return result.result(min(self.timeout, 1))
        except TimeoutError:
            result.cancel()
            raise _out_of_reach(f"it did not answer within {self.timeout:g} s") from None
        except RuntimeError as error:
            raise _out_of_reach(str(error).partition("\n")[0]) from None


class FolderKeys:
    """A file a key, beside a `FileStore`. That takes a lock, which a frozen rank would keep."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.timeout = timeout
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def get(self, key: str) -> bytes | None:
        try:
            return (self._folder / key).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise _out_of_reach(str(error)) from None

    def get_all(self, keys: Sequence[str]) -> list[bytes] | None:
        values = []
        for key in keys:
            if (value := self.get(key)) is None:
                return None
            values.append(value)
        return values

    def set(self, key: str, value: bytes) -> None:
        self._publish(key, value, os.replace)

    def claim(self, key: str, value: bytes) -> bytes:
        self._publish(key, value, os.link)
        return self.get(key) or b""

    def delete(self, key: str) -> None:
        with suppress(OSError):
            (self._folder / key).unlink()

    def _publish(self, key: str, value: bytes, name: Callable[[Path, Path], None]) -> None:
        draft = f"draft-{secrets.token_hex(8)}"
        try:
            (self._folder / draft).write_bytes(value)
            with suppress(FileExistsError):
                name(self._folder / draft, self._folder / key)
        except OSError as error:
            raise _out_of_reach(str(error)) from None
        finally:
            self.delete(draft)


def _make_calls(calls: "queue.SimpleQueue[Any]") -> None:
    for result, function, arguments in iter(calls.get, None):
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except Exception as error:
                result.set_exception(error)


def _out_of_reach(cause: str) -> PeerLost:
    return PeerLost(f"ExpertGroup: the job's store is out of reach: {cause}")


def _listens_on(port: int) -> bool:
    """PyTorch does not say whether a `TCPStore` is the server."""
    for file in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if file.is_socket():
                with socket.fromfd(int(file.name), socket.AF_INET6, socket.SOCK_STREAM) as own:
                    listens = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if listens and own.getsockname()[1:2] == (port,):
                        return True
    return False
