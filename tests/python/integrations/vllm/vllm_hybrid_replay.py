"""The replay with vLLM's hybrid manager: several block tables over the same memory.

A window's blocks are freed as the request advances, and a state is overwritten in place.
"""

from types import SimpleNamespace

import numpy as np
import torch
from vllm_replay import PAGE, POISON, Replay, states

from tokenferry.bench.vllm_blocks import Block, Blocks
from tokenferry.bench.vllm_engine import Engine
from tokenferry.integrations.vllm._layout import Group, Layout

NULL = Block(10**6, is_null=True)
KINDS = {
    "full": {"page_tokens": PAGE},
    "window": {"page_tokens": PAGE // 2, "window": 43},
    "short": {"page_tokens": 4, "window": 7},
    "chunked": {"page_tokens": PAGE, "window": 96, "aligned": True},
    "state": {"page_tokens": PAGE, "state": True},
}


def first_read(group, position):
    """The first token whose page the token at `position` reads."""
    if group.aligned:
        return position // group.window * group.window
    return max(0, position - (1 if group.state else group.window or position))


class HybridBlocks(Blocks):
    def __init__(self, count, layout):
        super().__init__(count, PAGE)
        self._groups, self._recurrent, self._tables = layout.groups, layout.recurrent, {}

    def get_blocks(self, request_id):
        return SimpleNamespace(blocks=self._tables.get(request_id, [[] for _ in self._groups]))

    def clip(self, request, start, stop):
        if not self._recurrent:
            return stop
        ends = [(request.num_tokens - 1) // PAGE * PAGE, request.shared_prefix_boundary]
        ends += [start - start % PAGE + PAGE] * bool(start % PAGE)
        ends += [stop // PAGE * PAGE] * (stop < request.num_tokens)
        return min((end for end in ends if start < end < stop), default=stop)

    def find(self, request):
        for stop in range((request.num_tokens - 1) // PAGE * PAGE, 0, -PAGE):
            if all(
                self._key(request, group, entry) in self._cached
                for group in self._groups
                for entry in _entries(group, first_read(group, stop), stop)
            ):
                return [NULL] * (stop // PAGE)
        return []

    def allocate(self, request, start, stop, found):
        fresh = request.request_id not in self._tables
        tables, wanted = self.get_blocks(request.request_id).blocks, {}
        for group, table in zip(self._groups, tables, strict=True):
            settled = start if fresh else max(0, start - request.num_in_flight_tokens)
            for entry in range(min(len(table), first_read(group, settled) // group.page_tokens)):
                self.free_blocks([table[entry]] * (table[entry] is not NULL))
                table[entry] = NULL
            end = max(stop, request.num_tokens) if group.full else stop
            entries = list(_entries(group, first_read(group, start), end))
            for entry in {*entries[: start > 0], entries[-1]} if group.state else entries:
                if entry >= len(table):
                    own = (entry + 1) * group.page_tokens <= len(found) * PAGE
                    key = self._key(request, group, entry) if own else None
                    wanted[group, entry] = self._cached[key] if own else None
        if sum(block is None or block in self.free for block in wanted.values()) > len(self.free):
            return False
        self.touch(block for block in wanted.values() if block)
        for (group, entry), block in wanted.items():
            if block is None:
                self.touch([block := next(iter(self.free))])
                self.evict_blocks([block.block_id])
            table = tables[group.table]
            table += [NULL] * (entry + 1 - len(table))
            table[entry] = block
        self._tables[request.request_id] = tables
        return True

    def publish(self, request, start, stop):
        for group, table in zip(self._groups, self._tables[request.request_id], strict=True):
            size = group.page_tokens
            for entry in range(start // size, min(stop, request.num_tokens) // size):
                block, key = table[entry], self._key(request, group, entry)
                free = block is not NULL and block.key is None
                if free and self._cached.setdefault(key, block) is block:
                    block.key = key

    def release(self, request):
        for table in self._tables.pop(request.request_id, []):
            self.free_blocks(block for block in reversed(table) if block is not NULL)

    def _key(self, request, group, entry):
        tokens = request.all_token_ids[: (entry + 1) * group.page_tokens]
        return hash((group.table, request.cache_salt, *tokens))


def _entries(group, start, stop):
    return range(start // group.page_tokens, -(-stop // group.page_tokens))


class HybridReplay(Replay):
    """Each group has two layers. As on Ascend, each layer is a pair of tensors."""

    def __init__(
        self,
        device,
        kinds,
        *,
        blocks=160,
        step_tokens=80,
        ranks=1,
        mla=False,
        interval=0,
        **options,
    ):
        count = len(kinds)
        groups = [
            Group(n, layers=(f"layers.{n}", f"layers.{n + count}"), **KINDS[kind])
            for n, kind in enumerate(kinds)
        ]
        self.layout = Layout(tuple(groups), PAGE)
        ahead = options.pop("ahead", True)
        Engine.__init__(self, HybridBlocks(blocks, self.layout), self._model, step_tokens, ahead)
        self.mla, self.computed, self.served = mla, 0, 0
        self._memory = torch.zeros(ranks, 2, 2, blocks, PAGE, 8, dtype=torch.int16, device=device)
        self.caches = [
            {
                group.layers[depth]: tuple(memory[depth, :, :, : group.page_tokens])
                for depth in range(2)
                for group in groups
            }
            for memory in self._memory
        ]
        self._connect(self.layout, False, options.pop("role", ()), options, interval)

    def forget(self):
        self.blocks.forget()
        self._memory.zero_()

    def _model(self, batch, waits):
        self.computed += sum(entry.stop - entry.start for entry in batch)
        known = [states((p.request.all_token_ids + p.request.pending)[: p.stop]) for p in batch]
        sound = [True] * len(batch)
        for rank, wait in enumerate(waits):
            for layer, (name, pair) in enumerate(self.caches[rank].items()):
                group = self.layout.groups[layer % len(self.layout.groups)]
                if not group.state:
                    wait(name)
                for n, entry in enumerate(batch):
                    for half, cache in enumerate(pair):
                        seed = 2 * layer + half + (0 if self.mla else 17 * rank)
                        sound[n] &= _attend(cache, group, entry, known[n] + seed, sound[n])
        return [int(s[-1]) % 1000 if good else POISON for s, good in zip(known, sound, strict=True)]


def _attend(cache, group, entry, values, sound):
    """Whether all that it reads is right."""
    table, size = np.array(entry.tables[group.table]), group.page_tokens
    values = torch.from_numpy(values).to(cache.device, cache.dtype)[:, None]
    old = np.arange(first_read(group, entry.start), entry.start)
    new = np.arange(entry.stop - 1 if group.state else entry.start, entry.stop)
    if group.state:
        sound &= bool((cache[table[old // size]] == values[old, None]).all())
        cache[table[new // size]] = values[new, None] if sound else -1
    else:
        sound &= bool((cache[table[old // size], old % size] == values[old]).all())
        cache[table[new // size], new % size] = values[new] if sound else -1
    return sound
