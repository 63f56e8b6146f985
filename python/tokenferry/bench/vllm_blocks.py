"""Requests and blocks with as much of vLLM's interface and behaviour as the connector meets."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any


@dataclass(eq=False)
class Request:
    request_id: str
    all_token_ids: list[int]
    max_tokens: int = 1
    cache_salt: str | None = None
    lora_request: Any = None
    mm_features: list[Any] = field(default_factory=list)
    prompt_embeds: Any = None
    resumable: bool = False
    skip_reading_prefix_cache: bool = False
    num_computed_tokens: int = 0
    num_in_flight_tokens: int = 0
    num_preemptions: int = 0
    shared_prefix_boundary: int = 0
    sampling_params: Any = None
    kv_transfer_params: Any = None
    block_hashes: list[Any] = field(default_factory=list)
    # What follows is the replay's own.
    output: list[int] = field(default_factory=list)
    pending: list[int] = field(default_factory=list)  # Sampled in steps that have not come back.
    restored: int = 0
    loading: bool = False
    finished: bool = False
    returned_params: Any = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.all_token_ids) - len(self.output)

    @property
    def num_tokens(self) -> int:
        return len(self.all_token_ids)

    def is_finished(self) -> bool:
        return self.finished


@dataclass(eq=False)
class Block:
    block_id: int
    ref_cnt: int = 0
    key: int | None = None
    is_null: bool = False
    block_hash_num_tokens: int | None = None


class Blocks:
    """Stands for both `KVCacheManager` and `BlockPool`: counted references, and a prefix cache of
    the blocks that have not been reused."""

    def __init__(self, count: int, page_tokens: int) -> None:
        self.block_pool = self
        self.page_tokens = page_tokens
        self.blocks = [Block(index) for index in range(count)]
        self.free = OrderedDict.fromkeys(self.blocks)
        self._cached: dict[int, Block] = {}
        self._owned: dict[str, list[Block]] = {}
        self._keys: dict[str, list[int]] = {}

    def get_blocks(self, request_id: str) -> Any:
        return SimpleNamespace(blocks=(self._owned.get(request_id, []),))

    def touch(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self.free.pop(block, None)
            block.ref_cnt += 1

    def free_blocks(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            block.ref_cnt -= 1
            if not block.ref_cnt:
                self.free[block] = None

    def evict_blocks(self, ids: Iterable[int]) -> None:
        for block in (self.blocks[index] for index in ids):
            if block.key is not None:
                del self._cached[block.key]
                block.key = None

    def forget(self) -> None:
        self.evict_blocks(range(len(self.blocks)))

    def tables(self, request: Request) -> list[list[int]]:
        tables = self.get_blocks(request.request_id).blocks
        return [[block.block_id for block in table] for table in tables]

    def clip(self, request: Request, start: int, stop: int) -> int:
        """Where a step must end that could go on to `stop`."""
        return stop

    def find(self, request: Request) -> list[Block]:
        """One for each page of the longest cached prefix."""
        found = []
        for key in self._keys_of(request, request.num_tokens - 1):
            if request.skip_reading_prefix_cache or key not in self._cached:
                break
            found.append(self._cached[key])
        return found

    def allocate(self, request: Request, start: int, stop: int, found: list[Block]) -> bool:
        """The whole prompt must fit, so that waiting requests cannot take each other's room."""
        owned = self._owned.setdefault(request.request_id, [])
        pages = -(-max(stop, request.num_tokens) // self.page_tokens)
        lacking = pages - len(owned) - len(found)
        if lacking + sum(block in self.free for block in found) > len(self.free):
            return False
        self.touch(found)
        new = [self.free.popitem(last=False)[0] for _ in range(lacking)]
        self.touch(new)
        self.evict_blocks(block.block_id for block in new)
        owned += found + new
        return True

    def publish(self, request: Request, start: int, stop: int) -> None:
        """Like vLLM, the engine calls this when it schedules the tokens, before they have KV."""
        first = start // self.page_tokens
        keys = self._keys_of(request, min(stop, request.num_tokens))[first:]
        for key, block in zip(keys, self._owned[request.request_id][first:], strict=False):
            if block.key is None and self._cached.setdefault(key, block) is block:
                block.key = key

    def release(self, request: Request) -> None:
        self.free_blocks(reversed(self._owned.pop(request.request_id, [])))
        self._keys.pop(request.request_id, None)

    def _keys_of(self, request: Request, tokens: int) -> list[int]:
        keys, page = self._keys.setdefault(request.request_id, []), self.page_tokens
        for start in range(len(keys) * page, tokens - page + 1, page):
            previous = keys[-1] if keys else request.cache_salt
            keys.append(hash((previous, *request.all_token_ids[start : start + page])))
        return keys[: tokens // page]
