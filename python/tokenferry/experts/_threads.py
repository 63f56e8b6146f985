"""What becomes of engines whose threads run Python, at a fork and when the interpreter ends."""

import atexit
import os
from weakref import WeakSet

from tokenferry._forks import disown
from tokenferry.experts._engine import Engine
from tokenferry.experts._torch import TorchGroup

threaded: WeakSet[Engine] = WeakSet()


def _disown_in_child() -> None:
    while threaded:
        if isinstance(engine := threaded.pop(), TorchGroup):  # A native one guards itself.
            disown(engine, "ExpertGroup")


os.register_at_fork(after_in_child=_disown_in_child)


@atexit.register
def _close_at_exit() -> None:
    for native in list(threaded):
        native.close()
