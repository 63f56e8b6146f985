"""vLLM's KV cache groups, judged by what a restore needs of each."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NoReturn

from tokenferry.errors import InvalidArgument
from tokenferry.integrations.vllm._messages import Load, PageIds
from tokenferry.integrations.vllm._options import OPERATION


@dataclass(frozen=True)
class Group:
    """Layers with one block table. Without `window` or `state`, a restore needs all of it."""

    table: int  # Its index among vLLM's groups.
    page_tokens: int
    window: int | None = None
    aligned: bool = False  # Chunked local attention: windows start at multiples of `window`.
    state: bool = False
    layers: tuple[str, ...] = dataclasses.field(default=(), compare=False)

    @property
    def full(self) -> bool:
        return self.window is None and not self.state

    def needed(self, stop: int) -> range:
        """The entries of the block table that a request needs to go on from token `stop`."""
        if self.state:
            start = stop - 1
        elif self.window is None:
            start = 0
        else:
            start = stop - (stop % self.window if self.aligned else self.window)
        return range(max(0, start) // self.page_tokens, -(-stop // self.page_tokens))

    def saved(self, stop: int) -> range:
        """The same, but at the end of an attention chunk, all of that chunk."""
        needed = self.needed(stop)
        return range(self.needed(stop - 1).start, needed.stop) if self.aligned else needed


@dataclass(frozen=True)
class Layout:
    groups: tuple[Group, ...]
    block_tokens: int  # Every block of every group ends at the multiples of this.
    # Layers that vLLM keeps out of its own prefix cache, and rebuilds after any hit.
    rebuilt: frozenset[str] = frozenset()

    @staticmethod
    def of(kv_cache_config: Any) -> "Layout":
        groups, sizes, rebuilt = [], [], set()
        for table, group in enumerate(kv_cache_config.kv_cache_groups):
            spec = getattr(group, "kv_cache_spec", group)  # Later releases merge the two.
            sizes.append(int(spec.block_size))
            if getattr(group, "host_resident", False):
                _refuse(group, "whose KV is not on the device")
            if not getattr(group, "enable_kv_transfer", True):
                _refuse(group, "whose KV vLLM lets no connector move")
            if spec.prefix_cacheable:
                groups.append(Group(table, sizes[-1], **_rule(group), layers=(*group.layer_names,)))
            else:
                rebuilt.update(group.layer_names)
        if not groups:
            raise InvalidArgument(f"{OPERATION}: cannot serve a model without KV that is cacheable")
        return Layout(tuple(groups), math.lcm(*sizes), frozenset(rebuilt))

    @staticmethod
    def uniform(page_tokens: int) -> "Layout":
        return Layout((Group(0, page_tokens),), page_tokens)

    @property
    def simple(self) -> bool:
        """One block table that keeps every token. Its store has no layer groups."""
        return len(self.groups) == 1 and self.full and not self.rebuilt

    @property
    def full(self) -> bool:
        """Whether every prefix of a hit is a hit too."""
        return all(group.full for group in self.groups)

    @property
    def recurrent(self) -> bool:
        return any(group.state for group in self.groups)

    def starts(self, load: Load) -> list[int]:
        """Where a load starts in each group. vLLM's own cache has what lies before."""
        return [max(load.start, g.needed(load.stop).start * g.page_tokens) for g in self.groups]

    def filled(self, load: Load) -> PageIds:
        """The blocks that a load writes."""
        each = zip(self.groups, load.pages, self.starts(load), strict=True)
        return [pages[start // group.page_tokens :] for group, pages, start in each]

    def check_chunk(self, chunk_tokens: int) -> None:
        for group in self.groups:
            if group.aligned and group.window and group.window % chunk_tokens:
                raise InvalidArgument(
                    f"{OPERATION}: chunk_tokens must divide the model's attention chunks of"
                    f" {group.window} tokens, got {chunk_tokens}"
                )

    def check(self, manager: Any) -> None:
        """A plug-in may manage a known specification in its own way. So vLLM's `KVCacheManager`
        must allocate exactly the blocks that a load fills."""
        for group in self.groups:
            own = manager.coordinator.single_type_managers[group.table]
            far = (group.window or 0) // self.block_tokens + 2**20
            for stop in (self.block_tokens * blocks for blocks in (1, 3, far, far + 1)):
                first = own.get_num_skipped_tokens(stop) // group.page_tokens
                if own.block_pool is not manager.block_pool or first != group.needed(stop).start:
                    raise InvalidArgument(
                        f"{OPERATION}: cannot serve {_first(group.layers)}, whose blocks"
                        f" {type(own).__name__} does not keep as their specification says"
                    )


def _rule(group: Any) -> dict[str, Any]:
    """vLLM has had the policy in the specification of each layer, and in that of the manager."""
    if hasattr(group, "manager_config"):
        policies = [group.manager_config.params]
        specs = list(group.kv_cache_specs.values())
    else:
        wrapped = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        policies = specs = list(wrapped.values()) or [group.kv_cache_spec]
    if any(getattr(spec, "non_causal", False) for spec in specs):
        _refuse(group, "whose tokens attend to later ones")
    rules = [_rule_of(policy, group) for policy in policies]
    if any(rule != rules[0] for rule in rules):
        _refuse(group, "whose block table serves layers that keep different tokens")
    return rules[0]


def _rule_of(policy: Any, group: Any) -> dict[str, Any]:
    has = {field.name: getattr(policy, field.name) for field in dataclasses.fields(policy)}
    if "rswa_window" in has:
        _refuse(group, "whose KV depends on where the prompt ends (reference sliding window)")
    if "num_speculative_blocks" in has:
        if not has.get("enable_prefix_caching", has.get("mamba_cache_mode") == "align"):
            _refuse(
                group,
                "whose recurrent state vLLM keeps at block bounds only with"
                " --enable-prefix-caching",
            )
        return {"state": True}
    if "extra_retained_tokens" in has:
        # The window includes the next token, which needs no restoring.
        reach = has["sliding_window"] - 1 + has["extra_retained_tokens"]
        return {"window": max(1, getattr(group, "sliding_window_reach", reach))}
    # With the hybrid manager off, full attention carries both sizes, and only kernels read them.
    if {"sliding_window", "attention_chunk_size"} <= has.keys() or has.keys() <= {"sink_len"}:
        return {}
    if "attention_chunk_size" not in has:
        _refuse(group, f"whose {type(policy).__qualname__} does not say which tokens it keeps")
    return {"window": has["attention_chunk_size"], "aligned": True}


def _refuse(group: Any, reason: str) -> NoReturn:
    raise InvalidArgument(f"{OPERATION}: cannot serve {_first(group.layer_names)}, {reason}")


def _first(layers: Any) -> str:
    return f"layers such as {layers[0]}" if layers else "layers of another pipeline stage"
