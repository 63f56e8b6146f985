"""What `linker_extra_config` may hold."""

from dataclasses import dataclass

from tokenferry.integrations._options import EngineOptions

OPERATION = "TokenferryLinker"


@dataclass(frozen=True)
class Options(EngineOptions):
    OPERATION = OPERATION
    PAGE_SIZE = "SGLang's page size"
