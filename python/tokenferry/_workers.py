"""The package's background threads, and their shutdown."""

import threading
from collections.abc import Callable


class Workers:
    """Daemon threads that each run one loop. The owner ends the loops, usually by closing the
    queue that they read, and then calls `join`."""

    def __init__(self, name: str, *loops: Callable[[], None]) -> None:
        self._threads = [threading.Thread(target=loop, name=name, daemon=True) for loop in loops]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def running(self) -> bool:
        """False in a forked child, which has none of its parent's threads."""
        return any(thread.is_alive() for thread in self._threads)

    def is_calling(self) -> bool:
        """A finalizer may run on any thread, so a worker can be the one that closes its owner."""
        return threading.current_thread() in self._threads

    def join(self, seconds_each: float | None = None) -> None:
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(seconds_each)
