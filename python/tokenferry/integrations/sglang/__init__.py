"""SGLang: an external cache linker, switched on by `--enable-unified-cache-external-linker`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenferry.integrations.sglang._linker import TokenferryLinker

__all__ = ["TokenferryLinker"]


def __getattr__(name: str) -> object:
    """Only the linker imports SGLang. The modules under it also run without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenferry.integrations.sglang._linker import TokenferryLinker

    return TokenferryLinker
