"""Finds all that was built on a layerwise load that has failed.

vLLM enters the blocks of such a load into its cache at once, and with them those that the step
computes. So other requests may have found either, and computed more from them.
"""

from collections.abc import Iterable
from typing import Any

from tokenferry.integrations.vllm._layout import Layout


def disown(manager: Any, layout: Layout, request: Any, suspect: set[int]) -> set[int]:
    """Takes a request's blocks out of vLLM's cache from the first suspect one on. Returns them."""
    tables = manager.get_blocks(request.request_id).blocks
    placed = [
        (entry * group.page_tokens, (entry + 1) * group.page_tokens, block.block_id)
        for group in layout.groups
        for entry, block in enumerate(tables[group.table])
        if not block.is_null
    ]
    first = min((start for start, _, block in placed if block in suspect), default=None)
    if first is None:
        return set()
    spoilt = {block for _, stop, block in placed if stop > first}
    manager.block_pool.evict_blocks(spoilt)
    return spoilt


def disown_all(
    manager: Any, layout: Layout, requests: Iterable[Any], suspect: set[int]
) -> list[Any]:
    """Returns the requests that have read a suspect block. A request may lack the blocks of the
    load itself, if they have left its window, so this repeats until it finds no more."""
    requests, suspect = list(requests), set(suspect)
    while True:
        known = len(suspect)
        readers = []
        for request in requests:
            if spoilt := disown(manager, layout, request, suspect):
                suspect |= spoilt
                readers.append(request)
        if len(suspect) == known:
            return readers
