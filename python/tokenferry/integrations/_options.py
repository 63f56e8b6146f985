"""The options that the serving engines' integrations have in common."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Self

from tokenferry._arguments import integer, size, typed
from tokenferry.errors import InvalidArgument
from tokenferry.integrations._tenants import Tenants

_USUAL_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class EngineOptions:
    """Sizes are those of one engine; the ranks that store share them equally."""

    OPERATION: ClassVar[str]
    PAGE_SIZE: ClassVar[str]  # What the engine calls the tokens in a page.
    PARAMETERS: ClassVar[str | None] = None  # The field of a request that takes any parameter.

    capacity: int = 4 * 2**30
    chunk_tokens: int | None = None
    pack: bool = True
    seal: bool = True
    key_file: str | None = None
    disk: str | None = None
    disk_capacity: int | None = None
    remote: str | None = field(default=None, repr=False)  # It may hold a password.
    namespace: str = ""
    cache: str | None = None
    tenant_from: str | None = None
    tenants: Any = field(default=None, repr=False, hash=False)  # A name may be a secret salt.

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise InvalidArgument(
                f"{cls.OPERATION}: options must be among {', '.join(known)};"
                f" got {', '.join(unknown)}"
            )
        options = cls(**{k: cls._checked(k, v) for k, v in given.items() if v is not None})
        if options.tiered and options.seal and options.key_file is None:
            raise InvalidArgument(
                f"{cls.OPERATION}: a sealed disk, remote tier or cache needs key_file;"
                " `tokenferry keygen FILE` writes one"
            )
        if options.disk is None and options.disk_capacity is not None:
            raise InvalidArgument(
                f"{cls.OPERATION}: disk_capacity needs disk, which names a folder"
            )
        if options.cache is not None and (options.disk or options.remote):
            raise InvalidArgument(
                f"{cls.OPERATION}: with cache, give disk and remote to `tokenferry cache serve`"
            )
        options.served()
        return options

    @property
    def tiered(self) -> bool:
        """Whether KV outlives the engine."""
        return self.disk is not None or self.shared

    @property
    def shared(self) -> bool:
        """Whether other engines can find it."""
        return self.remote is not None or self.cache is not None

    def served(self) -> Tenants:
        return Tenants.parse(self.OPERATION, self.tenant_from, self.tenants, self.PARAMETERS)

    def chunk(self, page_tokens: int) -> int:
        if self.chunk_tokens is None:
            return math.ceil(_USUAL_CHUNK_TOKENS / page_tokens) * page_tokens
        if self.chunk_tokens % page_tokens:
            raise InvalidArgument(
                f"{self.OPERATION}: chunk_tokens must be a multiple of {self.PAGE_SIZE}"
                f" {page_tokens}, got {self.chunk_tokens}"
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
            "cache": self.cache,
            "quotas": self.served().quotas_of_a_rank(self.OPERATION, shard[1]),
            "short_loads_pass": True,  # Each load fills blocks of its own.
        }
        if self.disk is not None:
            keywords["disk"] = Path(self.disk) / f"engine-{engine}"
        if self.disk_capacity is not None:
            keywords["disk_capacity"] = self.disk_capacity // shard[1]
        if self.remote is not None:
            keywords["remote"] = _from_environment(self.OPERATION, self.remote)
        return keywords

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        if name == "tenants":  # `Tenants` checks it.
            return value
        if isinstance(getattr(cls, name), bool):
            return typed(cls.OPERATION, name, value, bool)
        if name in ("capacity", "disk_capacity", "chunk_tokens"):
            number = (integer if name == "chunk_tokens" else size)(cls.OPERATION, name, value)
            if number < 1:
                raise InvalidArgument(f"{cls.OPERATION}: {name} must be positive, got {value!r}")
            return number
        if not typed(cls.OPERATION, name, value, str):
            raise InvalidArgument(f"{cls.OPERATION}: {name} must not be empty")
        return value


def _from_environment(operation: str, url: str) -> str:
    """An engine may log its arguments, so a URL with a password comes as "$NAME"."""
    if not url.startswith("$"):
        return url
    if found := os.environ.get(url[1:]):
        return found
    raise InvalidArgument(f"{operation}: remote names the variable {url[1:]}, which is not set")
