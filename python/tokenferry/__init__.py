"""Fast, exact expert AllToAll and KV cache restore for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenferry import _native
from tokenferry.errors import AccessDenied, Error, IntegrityError, InvalidArgument, PeerLost
from tokenferry.planning.placement import balance

if TYPE_CHECKING:
    from tokenferry._observe.observer import Alert, Observer, observe
    from tokenferry.credentials import Credentials
    from tokenferry.experts._batch import Batch, Handle
    from tokenferry.experts._group import ExpertGroup
    from tokenferry.kv._groups import LayerGroup
    from tokenferry.kv._quotas import Quota
    from tokenferry.kv._store import KVStore
    from tokenferry.kv._transfer import Hit, Transfer
else:
    # These import PyTorch, which takes seconds, and the planner does without it.
    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in ("_observe.observer", "credentials", "experts", "kv"):
                if found := getattr(import_module(f"tokenferry.{module}"), name, None):
                    globals()[name] = found
                    return found
        raise AttributeError(f"module 'tokenferry' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__: str = _native.version()

__all__ = [
    "AccessDenied",
    "Alert",
    "Batch",
    "Credentials",
    "Error",
    "ExpertGroup",
    "Handle",
    "Hit",
    "IntegrityError",
    "InvalidArgument",
    "KVStore",
    "LayerGroup",
    "Observer",
    "PeerLost",
    "Quota",
    "Transfer",
    "balance",
    "observe",
]
