"""How the connector judges vLLM's groups, on stand-ins with the fields of its specifications."""

from dataclasses import make_dataclass
from types import SimpleNamespace as Fields

import pytest
import torch

from tokenferry import InvalidArgument
from tokenferry.bench.vllm_blocks import Block, Blocks, Request
from tokenferry.integrations.vllm._checkpoints import Checkpoints, Retention
from tokenferry.integrations.vllm._holds import Holds
from tokenferry.integrations.vllm._layout import Group, Layout
from tokenferry.integrations.vllm._pages import Pages

FULL = {"sliding_window": None, "attention_chunk_size": None, "non_causal": False}
WINDOW = {"sliding_window": 128, "extra_retained_tokens": 2}
STATE = {"num_speculative_blocks": 0}


def spec(fields, block_size=16, cacheable=True):
    fields = fields | {"block_size": block_size, "prefix_cacheable": cacheable}
    return make_dataclass("Unheard", list(fields))(**fields)


def by_layer(fields, name="layers.0", **keywords):
    """As in vLLM 0.32."""
    return Fields(layer_names=[name], kv_cache_spec=spec(fields, **keywords))


def by_manager(fields):
    """As in vLLM 0.36."""
    return Fields(
        layer_names=["layers.0"],
        block_size=16,
        prefix_cacheable=True,
        kv_cache_specs={"layers.0": object()},
        manager_config=Fields(params=make_dataclass("Params", list(fields))(**fields)),
    )


def wrapped(*layers):
    return by_layer({"kv_cache_specs": {str(n): spec(each) for n, each in enumerate(layers)}})


def layout_of(*groups):
    return Layout.of(Fields(kv_cache_groups=groups))


@pytest.mark.parametrize(
    ("group", "rule"),
    [
        (by_layer(FULL), {}),
        (by_layer(FULL | {"sliding_window": 128}), {}),
        (by_layer(FULL | {"sink_len": 128}), {}),
        (wrapped(FULL | {"tokens_per_state": 4}, FULL | {"cache_role": "indexer"}), {}),
        (by_layer(WINDOW), {"window": 129}),
        (wrapped(WINDOW, WINDOW | {"head_size": 1024}), {"window": 129}),
        (by_layer({"attention_chunk_size": 64}), {"window": 64, "aligned": True}),
        (by_layer(STATE | {"mamba_cache_mode": "align"}), {"state": True}),
        (by_manager({}), {}),
        (by_manager({"sink_len": 128}), {}),
        (by_manager(WINDOW), {"window": 129}),
        (by_manager({"attention_chunk_size": 64}), {"window": 64, "aligned": True}),
        (by_manager(STATE | {"enable_prefix_caching": True}), {"state": True}),
    ],
)
def test_a_group_is_judged_by_what_it_keeps(group, rule):
    layout = layout_of(group)
    assert (layout.groups, layout.simple) == ((Group(0, 16, **rule),), not rule)


@pytest.mark.parametrize(
    ("group", "reason"),
    [
        (by_layer(FULL | {"rswa_window": 64}), "where the prompt ends"),
        (by_layer(FULL | {"non_causal": True}), "attend to later ones"),
        (by_layer(STATE | {"mamba_cache_mode": "none"}), "--enable-prefix-caching"),
        (by_manager(STATE | {"enable_prefix_caching": False}), "--enable-prefix-caching"),
        (by_layer({"num_kv_heads": 2}), "Unheard does not say"),
        (by_manager({"blocks_per_request": 2}), "Params does not say"),
        (wrapped(FULL, WINDOW), "keep different tokens"),
        (Fields(**vars(by_layer(FULL)), host_resident=True), "not on the device"),
    ],
)
def test_what_cannot_be_restored_is_refused_by_name(group, reason):
    with pytest.raises(InvalidArgument, match=f"cannot serve layers such as layers.0, .*{reason}"):
        layout_of(group)


def test_a_manager_must_keep_what_its_specification_says():
    def manager(skipped):
        own = Fields(block_pool=0, get_num_skipped_tokens=skipped)
        return Fields(block_pool=0, coordinator=Fields(single_type_managers=[own]))

    layout = layout_of(by_layer(WINDOW))
    layout.check(manager(lambda tokens: max(0, tokens - 129)))
    for reach in (128, 145):
        with pytest.raises(InvalidArgument, match="does not keep as their specification says"):
            layout.check(manager(lambda tokens, reach=reach: max(0, tokens - reach)))


def test_chunks_must_divide_those_of_local_attention():
    layout = layout_of(by_layer({"attention_chunk_size": 64}))
    layout.check_chunk(32)
    with pytest.raises(InvalidArgument, match="attention chunks of 64 tokens, got 48"):
        layout.check_chunk(48)


def test_groups_overlay_memory_and_layers_share_kv_or_are_rebuilt():
    ring = by_layer({}, "layers.2", block_size=24, cacheable=False)
    layout = layout_of(ring, by_layer(WINDOW), by_layer(FULL, "layers.1"))
    assert (layout.block_tokens, [group.table for group in layout.groups]) == (48, [1, 2])
    memory = torch.zeros(4, 16, 2)
    caches = {f"layers.{n}": memory[:] for n in range(3)}
    pages = Pages(caches | {"layers.3": caches["layers.1"]}, 4, layout)
    assert pages.index == {"layers.0": 0, "layers.1": 1, "layers.3": 1}
    assert [(list(g.layers), g.window) for g in pages.groups()] == [([0], 129), ([1], None)]
    stage = Pages({"layers.1": memory}, 4, layout)
    assert (len(stage.groups()), stage.select([[0], [1]])) == (1, [[1]])
    with pytest.raises(InvalidArgument, match=r"layers\.4, whose KV has no block table"):
        Pages({"layers.4": memory}, 4, layout)


@pytest.mark.parametrize(
    ("offers", "held"), [([], []), ([(0, 2, 32)], [2]), ([(0, 3, 32)], []), ([(0, 2, 24)], [])]
)
def test_beside_drafts_only_a_state_that_vllm_offers_is_taken(offers, held):
    pool, request = Blocks(4, 16), Request("r", [0] * 40)
    layout, retention = Layout((Group(0, 16, state=True),), 16), Retention(exact_steps=False)
    table = [Block(0, is_null=True), pool.blocks[2]]
    checkpoints = Checkpoints(request, layout, 16, retention, Holds(pool))
    checkpoints.collect(Fields(get_blocks=lambda _: Fields(blocks=[table])), 32, True, offers)
    assert checkpoints.held == held
