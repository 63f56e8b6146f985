"""Moves the parts of a cache to and from a KVStore."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tokenferry import kv
from tokenferry.integrations.transformers._stored.parts import Paged, Part, Rule
from tokenferry.kv import Hit, KVStore, Transfer


class Storage:
    """A store, and the transfers under way. `parts` has each part with the model's layer."""

    def __init__(self, parts: Sequence[tuple[int, Part]], options: Mapping[str, Any]) -> None:
        self._parts = [part for _, part in parts]
        self._layers: dict[int, list[int]] = {}
        self._groups: dict[Rule, list[int]] = {}
        for index, (layer, part) in enumerate(parts):
            self._layers.setdefault(layer, []).append(index)
            self._groups.setdefault(part.rule, []).append(index)
        self.has_full_layers = any(not rule.window and not rule.state for rule in self._groups)
        self.any_prefix = all(not rule.window and not rule.state for rule in self._groups)
        page_tokens = math.gcd(options["chunk_tokens"], 64)
        self._grouped = list(self._groups) != [Rule(page_tokens)]
        if self._grouped:
            groups = [kv.LayerGroup(layers, *rule) for rule, layers in self._groups.items()]
            options = {**options, "groups": groups}
        pages = [part.pages() for part in self._parts]
        self.store = KVStore(pages, page_tokens=page_tokens, short_loads_pass=True, **options)
        self._saves: list[Transfer] = []
        self._load: Transfer | None = None
        self._staged = False

    def save(self, tokens: Any, tenant: str, extra: Mapping[int, bytes]) -> Transfer:
        page_ids = self._bind([part.for_save(len(tokens)) for part in self._parts])
        self._saves.append(self.store.save(tokens, page_ids, tenant=tenant, extra=extra))
        return self._saves[-1]

    def load(self, hit: Hit, stop: int, length: int) -> None:
        page_ids = self._bind([part.for_load(stop, length) for part in self._parts])
        self._load = self.store.load(hit, page_ids, stop=stop)

    def await_layer(self, layer: int) -> None:
        if self._load is not None:
            for index in self._layers.get(layer, ()):
                self._load.wait_layer(index)

    def await_load(self) -> None:
        if self._load is not None:
            self._load.wait()
        self._load = None

    def cancel_load(self) -> None:
        if self._load is not None:
            self._load.cancel()
        self._load = None

    def await_saves(self) -> None:
        while self._saves:
            try:
                self._saves[-1].wait()
            finally:
                if self._saves[-1].done():  # After Ctrl-C it is still reading the buffers.
                    self._saves.pop()

    def release_pages(self) -> None:
        """Lets go of the windows and states of the last transfer, if it has ended."""
        if self._staged and self._load is None and all(save.done() for save in self._saves):
            self.store.rebind([part.pages() for part in self._parts])
            self._staged = False

    def _bind(self, paged: Sequence[Paged]) -> Any:
        if not self.any_prefix:
            self.store.rebind([entry.pages for entry in paged])
            self._staged = True
        page_ids = [list(paged[layers[0]].page_ids) for layers in self._groups.values()]
        return page_ids if self._grouped else page_ids[0]
