"""Conformance cases of the store. What is expected is worked out on the CPU."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tokenferry import _native
from tokenferry.errors import Error, IntegrityError
from tokenferry.kv import KVStore, Transfer

_LAYERS, _PAGE = 6, 16
_TOKENS = range(32 * _PAGE)
_ORDER = torch.randperm(64, generator=torch.Generator().manual_seed(0))
_SOURCE, _TARGET = _ORDER[:32], _ORDER[32:]


class _Cache:
    """Keys and values share a page, and the values' heads lie before their tokens."""

    def __init__(self, device: torch.device, backend: str, **options: Any) -> None:
        seeded = torch.Generator().manual_seed(1)
        self.expected = torch.randn(_LAYERS, 64, 2, _PAGE, 2, 64, generator=seeded).bfloat16()
        self.memory = torch.zeros_like(self.expected).to(device)
        pages = [(layer[:, 0], layer[:, 1].transpose(1, 2)) for layer in self.memory]
        self.store = KVStore(pages, model="doctor", capacity="16MiB", backend=backend, **options)
        self.memory.copy_(self.expected.to(device))  # Still queued, when a save starts.

    def save(self) -> None:
        self.store.save(_TOKENS, _SOURCE).wait()

    def load(self, first: int = 0, end: int = 32) -> Transfer:
        self.expected[:, _TARGET[first:end]] = self.expected[:, _SOURCE[first:end]]
        with self.store.lookup(_TOKENS) as hit:
            if hit.tokens != len(_TOKENS):
                raise Error(f"{hit.tokens} of {len(_TOKENS)} tokens that were saved were found")
            return self.store.load(hit, _TARGET, start=first * _PAGE, stop=end * _PAGE)

    def check(self, found: torch.Tensor | None = None) -> None:
        found = self.memory if found is None else found
        if not torch.equal(found.cpu().view(torch.int16), self.expected.view(torch.int16)):
            raise Error("the restored pages differ from the saved ones")


def _restore(device: torch.device, backend: str, plain: bool) -> str:
    cache = _Cache(device, backend, pack=not plain, seal=not plain)
    with cache.store:
        cache.save()
        cache.load(3, 29).wait()
        cache.check()
        pinned = cache.store.stats()["pinned"]
    return "the pool is " + ("locked in memory" if pinned else "not locked: see ulimit -l")


def _layer_by_layer(device: torch.device, backend: str) -> str:
    cache = _Cache(device, backend)
    seen = torch.empty_like(cache.memory)
    with cache.store:
        cache.save()
        transfer = cache.load()
        for layer in range(_LAYERS):
            transfer.wait_layer(layer)
            seen[layer].copy_(cache.memory[layer])
        cache.check(seen)
    return ""


def _cancel(device: torch.device, backend: str) -> str:
    cache = _Cache(device, backend)
    with cache.store:
        cache.save()
        transfer = cache.load()
        transfer.wait_layer(0)
        transfer.cancel()
        cache.memory.zero_()
    if cache.memory.cpu().any():
        raise Error("pages were written after their load was cancelled")
    return ""


@contextmanager
def _unlogged() -> Iterator[None]:
    """Damage that is done on purpose should not look like the machine's."""
    logger = logging.getLogger("tokenferry")
    logger.disabled, before = True, logger.disabled
    try:
        yield
    finally:
        logger.disabled = before


def _disk(device: torch.device, backend: str) -> str:
    """Each way between this back end and the CPU's native one, and then with damaged records."""
    with tempfile.TemporaryDirectory(prefix="tokenferry-") as name:
        keys = Path(name) / "keys"
        _native.generate_key_file(bytes(keys))
        ours = partial(_Cache, device, backend, key_file=keys)
        theirs = partial(_Cache, torch.device("cpu"), "native", key_file=keys)
        for folder, first, second in (("a", ours, theirs), ("b", theirs, ours)):
            disk = Path(name) / folder
            with (writer := first(disk=disk)).store:
                writer.save()
            with (reader := second(disk=disk)).store:
                reader.load().wait()
                reader.check()

        with (disk / "tokenferry-data-0").open("r+b") as data:
            data.seek(8192)
            data.write(bytes(64))
        with _unlogged(), (reader := ours(disk=disk)).store:
            try:
                reader.load().wait()
            except IntegrityError as error:
                reader.expected[0, error.pages] = 0
                reader.check()
                return ""
    raise Error("a damaged record was not noticed")


CASES: dict[str, Callable[[torch.device, str], str]] = {
    "plain": partial(_restore, plain=True),
    "packed and sealed": partial(_restore, plain=False),
    "layer by layer": _layer_by_layer,
    "cancel": _cancel,
    "disk, and damage to it": _disk,
}
