"""What `linker_extra_config` may hold."""

from dataclasses import dataclass
from typing import Any

from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryLinker"


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "SGLang's page size"

    tenant_from: str | None = None
    tenants: Any = None

    @classmethod
    def _checked(cls, name: str, value: Any) -> Any:
        return value if name == "tenants" else super()._checked(name, value)  # `Tenants` checks it.
