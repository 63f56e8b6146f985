"""Fast, exact expert AllToAll and KV cache restore for PyTorch."""

from tokenferry import _native
from tokenferry.batch import Batch, Handle
from tokenferry.credentials import Credentials
from tokenferry.errors import AccessDenied, Error, IntegrityError, InvalidArgument, PeerLost
from tokenferry.experts import ExpertGroup
from tokenferry.kv import Hit, KVStore, Transfer

__version__: str = _native.version()

__all__ = [
    "AccessDenied",
    "Batch",
    "Credentials",
    "Error",
    "ExpertGroup",
    "Handle",
    "Hit",
    "IntegrityError",
    "InvalidArgument",
    "KVStore",
    "PeerLost",
    "Transfer",
]
