"""Turns the connector's events into vLLM's."""

from vllm.distributed.kv_events import MEDIUM_CPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)

from tokenferry.integrations.vllm._events import Removed, Stored


def to_vllm(event: Stored | Removed, block_tokens: int) -> KVCacheEvent:
    if isinstance(event, Removed):
        return BlockRemoved(list(map(maybe_convert_block_hash, event.hashes)), MEDIUM_CPU, 0)
    request, first, end = event.request, event.blocks.start, event.blocks.stop
    hashes = [None, *map(maybe_convert_block_hash, request.block_hashes[:end])]
    extra_keys, media = [], 0
    for start in range(first * block_tokens, end * block_tokens, block_tokens):
        keys, media = generate_block_hash_extra_keys(request, start, start + block_tokens, media)
        extra_keys.append(keys)
    adapter = request.lora_request
    return BlockStored(
        block_hashes=hashes[first + 1 :],
        parent_block_hash=hashes[first],
        token_ids=request.all_token_ids[first * block_tokens : end * block_tokens],
        block_size=block_tokens,
        lora_id=adapter.adapter_id if adapter else None,
        medium=MEDIUM_CPU,
        lora_name=adapter.name if adapter else None,
        extra_keys=to_event_extra_keys(extra_keys),
        group_idx=0,
    )
