"""What `kv_connector_extra_config` may hold."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tokenferry._arguments import integer, size, typed
from tokenferry.errors import InvalidArgument

OPERATION = "TokenferryConnector"
_USUAL_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class Options:
    """Sizes are those of one engine; the ranks that store share them equally."""

    capacity: int = 4 * 2**30
    chunk_tokens: int | None = None
    pack: bool = True
    seal: bool = True
    key_file: str | None = None
    disk: str | None = None
    disk_capacity: int | None = None
    remote: str | None = field(default=None, repr=False)  # It may hold a password.
    layerwise: bool = False
    namespace: str = ""

    @staticmethod
    def parse(given: Mapping[str, Any]) -> "Options":
        known = [option.name for option in fields(Options)]
        if unknown := sorted(given.keys() - known):
            raise InvalidArgument(
                f"{OPERATION}: options must be among {', '.join(known)}; got {', '.join(unknown)}"
            )
        options = Options(**{k: _checked(k, v) for k, v in given.items() if v is not None})
        if options.tiered and options.seal and options.key_file is None:
            raise InvalidArgument(
                f"{OPERATION}: a sealed disk or remote tier needs key_file;"
                " `tokenferry keygen FILE` writes one"
            )
        if options.disk is None and options.disk_capacity is not None:
            raise InvalidArgument(f"{OPERATION}: disk_capacity needs disk, which names a folder")
        return options

    @property
    def tiered(self) -> bool:
        return self.disk is not None or self.remote is not None

    def chunk(self, page_tokens: int) -> int:
        if self.chunk_tokens is None:
            return math.ceil(_USUAL_CHUNK_TOKENS / page_tokens) * page_tokens
        if self.chunk_tokens % page_tokens:
            raise InvalidArgument(
                f"{OPERATION}: chunk_tokens must be a multiple of vLLM's block size {page_tokens},"
                f" got {self.chunk_tokens}"
            )
        return self.chunk_tokens

    def for_store(self, page_tokens: int, shard: tuple[int, int], engine: int) -> dict[str, Any]:
        """`KVStore`'s keywords for one rank. `engine` is the index among data-parallel engines."""
        keywords: dict[str, Any] = {
            "shard": shard,
            "page_tokens": page_tokens,
            "chunk_tokens": self.chunk(page_tokens),
            "capacity": self.capacity // shard[1],
            "pack": self.pack,
            "seal": self.seal,
            "key_file": self.key_file,
            "short_loads_pass": True,  # Each load fills blocks of its own.
        }
        if self.disk is not None:
            keywords["disk"] = Path(self.disk) / f"engine-{engine}"
        if self.disk_capacity is not None:
            keywords["disk_capacity"] = self.disk_capacity // shard[1]
        if self.remote is not None:
            keywords["remote"] = _from_environment(self.remote)
        return keywords


def _checked(name: str, value: Any) -> Any:
    if name in ("pack", "seal", "layerwise"):
        return typed(OPERATION, name, value, bool)
    if name in ("capacity", "disk_capacity", "chunk_tokens"):
        number = (integer if name == "chunk_tokens" else size)(OPERATION, name, value)
        if number < 1:
            raise InvalidArgument(f"{OPERATION}: {name} must be positive, got {value!r}")
        return number
    if not typed(OPERATION, name, value, str):
        raise InvalidArgument(f"{OPERATION}: {name} must not be empty")
    return value


def _from_environment(url: str) -> str:
    """vLLM logs its arguments, so a URL with a password comes as "$NAME"."""
    if not url.startswith("$"):
        return url
    if found := os.environ.get(url[1:]):
        return found
    raise InvalidArgument(f"{OPERATION}: remote names the variable {url[1:]}, which is not set")
