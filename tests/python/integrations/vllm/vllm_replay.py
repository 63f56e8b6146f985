"""A replayed vLLM around a model that checks every byte of KV that it reads.

Once it has read a wrong one, it writes rubbish and samples POISON, as a real model would.
"""

import random
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
import torch

from tokenferry import KVStore
from tokenferry.bench.vllm_blocks import Blocks, Request
from tokenferry.bench.vllm_engine import Engine
from tokenferry.integrations.vllm._checkpoints import Retention
from tokenferry.integrations.vllm._layout import Layout
from tokenferry.integrations.vllm._options import Options
from tokenferry.integrations.vllm._pages import Pages
from tokenferry.integrations.vllm._scheduler import Scheduler, Setting
from tokenferry.integrations.vllm._scopes import Scopes
from tokenferry.integrations.vllm._worker import Role, Worker
from tokenferry.kv import Hit

PAGE, CHUNK, LAYERS = 16, 32, 3
POISON = 10**6
# vLLM's orders in memory of [Layer, Block, Head, N tokens, Content].
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]


def prompt(seed, length=4 * CHUNK + 5):
    return random.Random(seed).choices(range(1000), k=length)


def states(tokens, salt=None):
    """For each position, a number that depends on all tokens up to it."""
    weighted = (np.array(tokens) + 1) * (np.arange(len(tokens)) * 7919 + 13)
    return (weighted.cumsum() + zlib.crc32(repr(salt).encode())) % 30011


def expected(tokens, count, salt=None):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(int(states(tokens, salt)[-1]) % 1000)
    return tokens[-count:]


def make_caches(device, blocks, layout, dtype, heads, content, kernel_tokens):
    sizes = {"L": LAYERS, "B": blocks * PAGE // kernel_tokens, "H": heads, "N": kernel_tokens}
    sizes["C"] = content
    memory = torch.zeros([sizes[axis] for axis in layout], dtype=dtype, device=device)
    logical = memory.permute([layout.index(axis) for axis in "LBHNC"])
    return {f"model.layers.{5 * n}.attn": layer for n, layer in enumerate(logical)}


class Replay(Engine):
    def __init__(
        self,
        device="cpu",
        *,
        blocks=64,
        step_tokens=80,
        ahead=True,
        ranks=1,
        mla=False,
        direct=False,
        layout="LBNHC",
        dtype=torch.bfloat16,
        kernel_tokens=PAGE,
        announces=True,
        role=(),
        **options,
    ):
        super().__init__(Blocks(blocks, PAGE), self._model, step_tokens, ahead)
        self.mla, self.announces, self.computed, self.served = mla, announces, 0, 0
        shape = (1, 576) if mla else (2, 32)
        self.caches = [
            make_caches(device, blocks, layout, dtype, *shape, kernel_tokens) for _ in range(ranks)
        ]
        self._connect(Layout.uniform(PAGE), direct, role, options)

    def _connect(self, layout, direct, role, options, interval=0):
        ranks, blocks = len(self.caches), len(self.blocks.blocks)
        self.broadcasts = []
        self._inboxes = [deque() for _ in range(ranks)]
        parsed = Options.parse({"capacity": "16MiB", "chunk_tokens": CHUNK} | options)
        if layout.recurrent:
            parsed = parsed.for_recurrent(layout.block_tokens)
        self.workers = [
            Worker(Pages(caches, blocks, layout), "replay", parsed, self._role(rank, ranks))
            for rank, caches in enumerate(self.caches)
        ]
        self.layerwise = parsed.layerwise
        setting = Setting(
            layout,
            CHUNK,
            ranks,
            layerwise=self.layerwise,
            retention=Retention(interval),
            options=parsed,
            **dict(role),
        )
        find = self.workers[0].find if direct else None
        self.scheduler = Scheduler(setting, self.blocks, Scopes(), find)
        self._block_count = blocks

    def submit(self, tokens, count=3, **fields):
        self.served += 1
        fields["sampling_params"] = SimpleNamespace(extra_args=fields.pop("xargs", None))
        request = Request(str(self.served), list(tokens), count, **fields)
        self.add(request)
        return request

    def answer(self, tokens, count=3, **fields):
        """Checks the answer, and returns how many tokens were restored."""
        request = self.submit(tokens, count, **fields)
        self.run(20)
        assert request.output == expected(tokens, count, request.cache_salt)
        return request.restored

    def serve(self, tokens, count=3, **fields):
        """The same, where neither a pin nor a tier's write may lease a chunk afterwards."""
        restored = self.answer(tokens, count, **fields)
        self.assert_nothing_held()
        return restored

    def step_until(self, reached):
        for _ in range(5000):
            if reached():
                return
            self.step()
        raise AssertionError("the engine did not get there")

    def forget(self):
        self.blocks.forget()
        for caches in self.caches:
            for cache in caches.values():
                bits(cache).zero_()

    def stats(self, name):
        return sum(worker.store.stats()[name] for worker in self.workers if worker.store)

    def assert_nothing_held(self):
        assert len(self.blocks.free) == self._block_count
        assert self.stats("leased_chunks") == 0

    def close(self):
        self.scheduler.close()
        for worker in self.workers:
            worker.close()

    def _role(self, rank, ranks):
        if not self.mla or ranks == 1:
            return Role((rank, ranks))

        def send(buffer):
            self.broadcasts.append(buffer.nbytes)
            for inbox in self._inboxes[1:]:
                inbox.append(buffer.clone())

        def receive(buffer):
            buffer.copy_(self._inboxes[rank].popleft())

        return Role(broadcast=receive if rank else send, stores=rank == 0)

    def _model(self, batch, waits):
        self.computed += sum(entry.stop - entry.start for entry in batch)
        known = [
            states((p.request.all_token_ids + p.request.pending)[: p.stop], p.request.cache_salt)
            for p in batch
        ]
        sound = [True] * len(batch)
        for layer in range(LAYERS):
            for rank, wait in enumerate(waits):
                name, cache = list(self.caches[rank].items())[layer]
                seed = 3 * layer + (0 if self.mla else 17 * rank)
                slots = [_slots(bits(cache), p, s, seed) for p, s in zip(batch, known, strict=True)]
                view = bits(cache).transpose(1, 2)
                for entry, good, (block, row, values) in zip(batch, sound, slots, strict=True):
                    new = slice(entry.start, None)
                    view[block[new], row[new]] = values[new] if good else ~values[new]
                if self.announces:
                    wait(name)
                for index, (block, row, values) in enumerate(slots):
                    sound[index] &= torch.equal(view[block, row], values)
        return [int(s[-1]) % 1000 if good else POISON for s, good in zip(known, sound, strict=True)]


def bits(cache):
    return cache.view({1: torch.uint8, 2: torch.int16}[cache.element_size()])


def _slots(cache, entry, state, seed):
    _, heads, kernel_tokens, content = cache.shape
    position = np.arange(entry.stop)
    slot = np.array(entry.tables[0])[position // PAGE] * PAGE + position % PAGE
    values = (state[:, None] + seed + np.arange(heads * content)).astype(np.int16)
    block, row, values = (
        torch.from_numpy(array).to(cache.device)
        for array in (slot // kernel_tokens, slot % kernel_tokens, values)
    )
    return block, row, values.view(-1, heads, content).to(cache.dtype)


class Delayed:
    """Makes saves or loads touch no page until `open` is set, like those behind a slow tier."""

    def __init__(self, monkeypatch, operation):
        self.open, self.started, self.cancelled = False, 0, 0
        real = getattr(KVStore, operation)

        def start(store, *arguments, **keywords):
            self.started += 1
            return _DelayedTransfer(self, lambda: real(store, *arguments, **keywords), arguments[0])

        monkeypatch.setattr(KVStore, operation, start)
        if operation == "load":  # The transfer releases the hit, once it has used it.
            monkeypatch.setattr(Hit, "__exit__", lambda *_: None)


class _DelayedTransfer:
    def __init__(self, gate, start, source):
        self._gate, self._start, self._source = gate, start, source

    def done(self):
        return self._gate.open or self._start is None

    def wait(self):
        start, self._start = self._start, None
        try:
            if start:
                transfer = start()
                self._native = transfer._native
                transfer.wait()
        finally:
            if isinstance(self._source, Hit):
                self._source.release()

    def wait_layer(self, layer):
        self.wait()

    def cancel(self):
        self._gate.cancelled += self._start is not None
        self._start = None
