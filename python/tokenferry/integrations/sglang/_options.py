"""What `linker_extra_config` may hold."""

from dataclasses import dataclass
from typing import Any

from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryLinker"


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "SGLang's page size"

    cache: str | None = None
    tenant_from: str | None = None
    tenants: Any = None

    @property
    def tiered(self) -> bool:
        """Whether KV outlives the engine."""
        return super().tiered or self.cache is not None

    def for_store(self, page_tokens: int, shard: tuple[int, int], engine: int) -> dict[str, Any]:
        return super().for_store(page_tokens, shard, engine) | {"cache": self.cache}

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        return value if name == "tenants" else super()._checked(name, value)  # `Tenants` checks it.
