"""The linker's logic without SGLang. Stand-ins have only the fields that the linker reads."""

import hashlib
from contextlib import nullcontext
from types import SimpleNamespace as Fields

import pytest
import torch
from in_process import run
from pools import map_new_pool, pools

from tokenferry import AccessDenied, InvalidArgument, KVStore, Quota
from tokenferry.integrations._tenants import Tenants
from tokenferry.integrations.sglang._hooks import Hooks
from tokenferry.integrations.sglang._identity import Identity
from tokenferry.integrations.sglang._options import Options
from tokenferry.integrations.sglang._pages import Pages
from tokenferry.integrations.sglang._support import check_settings
from tokenferry.integrations.sglang._transfers import Prefix, Transfers

PAGE, CHUNK = 4, 16
FULL = [Fields(family="token")]


def pool(kind="MHATokenToKVPool", **fields):
    keys, values = torch.randn(2, 3, 64 * PAGE + 1, 2, 32).bfloat16()
    usual = {"kv_cache_layout": "nhd", "is_quantized_kv_cache": False, "kv_scale_buffer": None}
    usual |= {"k_buffer": keys, "v_buffer": values, "kv_buffer": keys}
    return type(kind, (Fields,), {})(**usual | fields)


def prefix(text, tenant="default", weights=b""):
    """Each letter stands for a page."""
    hashes = [hashlib.sha256(text[: n + 1].encode()).hexdigest() for n in range(len(text))]
    return Prefix(hashes, tenant, weights)


def slots(pages):
    return (torch.tensor(list(pages))[:, None] * PAGE + torch.arange(PAGE)).flatten()


class Rank:
    def __init__(self, **options):
        self.pool = pool()
        pages = Pages.of(self.pool, PAGE, FULL)
        self.store = KVStore(
            pages.layers,
            groups=pages.groups,
            model="m",
            page_tokens=PAGE,
            chunk_tokens=CHUNK,
            capacity="1MiB",
            **options,
        )
        self.transfers = Transfers(self.store, pages, CHUNK, nullcontext)

    def save(self, prefix):
        self.transfers.save(prefix, len(prefix.hashes), [slots(range(len(prefix.hashes)))])
        assert self.transfers.pop_save()

    def longest(self, prefix):
        found = self.transfers.find(prefix, 0)
        return max(found.lengths, default=0) if found else 0

    def kv(self, pages):
        return torch.stack([self.pool.k_buffer, self.pool.v_buffer])[:, :, slots(pages)]


def test_a_load_fills_only_the_pages_behind_those_that_sglang_holds():
    rank = Rank()
    rank.save(prefix("abcdefghij"))
    found = rank.transfers.find(prefix("abcdefghijk"), held=3)
    assert list(found.lengths) == [1, 2, 3, 4, 5]
    before = rank.kv(range(64))
    load = rank.transfers.load(found, [slots([40, 20, 30, 21])])
    assert not load.cancel()  # Or SGLang would reuse slots that are still being written.
    while not load.done():
        pass
    assert load.result() is True
    before[:, :, slots([40, 20, 30, 21])] = rank.kv(range(3, 7))
    assert torch.equal(rank.kv(range(64)), before)
    assert rank.store.stats()["leased_chunks"] == 0


def test_a_windowed_model_resumes_only_where_its_window_was_offered():
    both = pool("SWAKVPool", full_kv_pool=pool(), swa_kv_pool=pool())
    tree_slots = [*FULL, Fields(family="window", window=2 * PAGE - 1, host_pool=None)]
    pages = Pages.of(both, PAGE, tree_slots)
    with pytest.raises(InvalidArgument, match="needs a --page-size of 16"):
        pages.chunk_tokens(None)
    sizes = {"page_tokens": PAGE, "chunk_tokens": PAGE, "capacity": "1MiB"}
    store = KVStore(pages.layers, model="m", groups=pages.groups, **sizes)
    transfers = Transfers(store, pages, PAGE, nullcontext)
    for text, window in (("abc", []), ("abcde", [slots([9, 7])]), ("abcdef", [slots([8])])):
        transfers.save(prefix(text), 1, [slots(range(len(text))), *window])
        assert transfers.pop_save()
    found = transfers.find(prefix("abcdefg"), held=1)
    assert found.lengths == [4, 5]
    assert transfers.load(found, [slots(range(20, 25)), slots([31, 30])]).result()
    for own, source, target in ((both.full_kv_pool, 5, 24), (both.swa_kv_pool, 7, 31)):
        assert torch.equal(own.v_buffer[:, slots([target])], own.v_buffer[:, slots([source])])


def test_a_lookup_that_sglang_does_not_use_gives_its_lease_back():
    rank = Rank()
    rank.save(prefix("abcd"))
    found = rank.transfers.find(prefix("abcd"), 0)
    assert rank.store.stats()["leased_chunks"] == 1
    del found
    assert rank.store.stats()["leased_chunks"] == 0


def test_pages_tenants_and_weights_all_decide_a_hit():
    rank = Rank()
    rank.save(prefix("abcdefgh"))
    others = [prefix("abcdefgX"), prefix("Xbcdefgh"), prefix("abcdefgh", tenant="acme")]
    others += [prefix("abcdefgh", weights=b"tuned"), prefix("abcdefgh")]
    assert [rank.longest(other) for other in others] == [4, 0, 0, 0, 8]


def test_a_chunk_that_spans_nodes_is_saved_with_the_last_and_each_offload_is_reported():
    rank = Rank()
    for text, new in (("abc", 3), ("abcde", 2), ("abcdef", 1)):
        rank.transfers.save(prefix(text), new, [slots(range(len(text)))])
    rank.transfers.save(prefix("wxyz"), 4, [slots(range(4)) + 1])
    while rank.transfers.ended_saves() < 4:
        pass
    assert [rank.transfers.pop_save() for _ in range(4)] == [True, True, True, False]
    assert (rank.longest(prefix("abcdef")), rank.longest(prefix("wxyz"))) == (4, 0)


def test_a_damaged_record_fails_its_load_and_is_not_found_again(caplog):
    before = pools()
    rank = Rank()
    rank.save(prefix("abcd"))
    map_new_pool(before)[1000] ^= 1
    assert not rank.transfers.load(
        rank.transfers.find(prefix("abcd"), 0), [slots(range(4))]
    ).result()
    assert "a load failed" in caplog.text
    assert rank.longest(prefix("abcd")) == 0


def test_a_tenant_without_keys_stops_the_start_if_listed_and_otherwise_misses(key_file, tmp_path):
    run("keys", "issue", key_file, tmp_path / "worker", "--tenant", "acme")
    rank = Rank(key_file=tmp_path / "worker")
    Tenants.parse("op", "cache_salt", ["acme"]).require_keys("op", rank.store)
    for options, name in (
        (("cache_salt", ["acme", "globex"]), "globex"),
        ((None, None), "default"),
    ):
        with pytest.raises(AccessDenied, match=f"no keys for the tenant '{name}'"):
            Tenants.parse("op", *options).require_keys("op", rank.store)
    for tenant, pages in (("acme", 4), ("globex", 0)):
        rank.save(prefix("abcd", tenant))
        assert rank.longest(prefix("abcd", tenant)) == pages


def test_the_salt_names_the_tenant_only_if_asked():
    salts = ["acme", "globex", None]
    listed = Tenants.parse("op", "cache_salt", {"acme": {"pool": "1GiB"}})
    assert listed.quotas == {"acme": Quota(pool="1GiB")}
    assert list(map(listed.of, salts)) == ["acme", None, None]
    assert list(map(Tenants.parse("op", "cache_salt", None).of, salts)) == [*salts[:2], "default"]
    assert list(map(Tenants.parse("op", None, None).of, salts)) == ["default"] * 3


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"layerwise": True}, "options must be among"),
        ({"disk": "kv"}, "needs key_file"),
        ({"cache": "socket"}, "needs key_file"),
        ({"tenants": ["acme"]}, "tenants needs"),
        ({"tenant_from": "user"}, "tenant_from must be"),
        ({"tenant_from": "cache_salt", "tenants": "acme"}, "must be a list"),
        ({"tenant_from": "cache_salt", "tenants": []}, "must be a list"),
        ({"tenant_from": "cache_salt", "tenants": [7]}, "must be a str"),
        ({"tenant_from": "cache_salt", "tenants": {"acme": {"size": 1}}}, "keys among pool"),
    ],
)
def test_bad_options_are_refused(given, reason):
    def parse():
        options = Options.parse(given)
        Tenants.parse(options.OPERATION, options.tenant_from, options.tenants)

    with pytest.raises(InvalidArgument, match=f"TokenferryLinker: .*{reason}"):
        parse()


@pytest.mark.parametrize(
    ("given", "families", "reason"),
    [
        (pool("HybridLinearKVPool"), ["token", "state"], "recurrent"),
        (pool("DSATokenToKVPool"), ["token"], "in a DSATokenToKVPool"),
        (pool(kv_cache_layout="hnd"), ["token"], "in the layout hnd"),
        (pool(is_quantized_kv_cache=True), ["token"], "with scales"),
        (pool("MLATokenToKVPool", kv_scale_buffer=[]), ["token"], "with scales"),
        (pool(), ["token", "block"], "token, block"),
    ],
)
def test_pools_with_more_than_plain_kv_are_refused_by_name(given, families, reason):
    with pytest.raises(InvalidArgument, match=f"cannot serve .*{reason}"):
        Pages.of(given, PAGE, [Fields(family=family) for family in families])


class Settings:
    """SGLang's `runtime_context`, with all of its groups of arguments in one."""

    def __init__(self, **values):
        usual = {"attn_cp_size": 1, "dcp_size": 1, "unified_cache_external_linker_config": {}}
        usual |= {"load_format": "auto", "hf_config": Fields(to_dict=dict), "dllm": self}
        usual["features"] = self
        vars(self).update(usual | {"attention_backends": tuple} | values)

    def __getattr__(self, name):
        return (lambda: self) if name.startswith(("get_", "process_")) else None


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"speculative_algorithm": "EAGLE3"}, "speculative decoding with EAGLE3"),
        ({"unified_cache_external_linker_config": {"load_mode": "layer_wise"}}, "layer_wise"),
        ({"dcp_size": 2}, "context parallelism"),
        ({"disaggregation_mode": "decode"}, "the decode side"),
    ],
)
def test_settings_that_cannot_be_served_are_refused_by_name(setting, reason):
    check_settings(Settings())
    with pytest.raises(InvalidArgument, match=f"cannot serve .*{reason}"):
        check_settings(Settings(**setting))


def folder(path, content):
    path.mkdir(exist_ok=True)
    (path / "weights.bin").write_text(content)
    (path / "adapter_config.json").write_text("{}")
    return str(path)


def test_weights_and_adapters_are_named_by_content(tmp_path):
    def identity(place, content, **values):
        path = folder(tmp_path / place, content)
        adapters = [Fields(lora_id="id", lora_path=path)]
        return Identity(Settings(model_path=path, lora_paths=adapters, **values), "1.0")

    first, copy, trained = identity("a", "old"), identity("b", "old"), identity("a", "new")
    assert first.model("", True) == copy.model("", True) != trained.model("", True)
    assert first.weights("id") == copy.weights("id") != trained.weights("id")
    assert first.weights(None) == trained.weights(None) != first.weights("id")
    assert identity("c", "old", kv_cache_dtype="fp8_e4m3").model("", True) != first.model("", True)
    unknown = identity("d", "old", load_format="remote_instance")
    assert unknown.model("v1", True) != unknown.model("", False)
    with pytest.raises(InvalidArgument, match="needs namespace"):
        unknown.model("", True)


def test_keys_change_with_the_weights_and_again_once_the_old_kv_is_flushed(tmp_path):
    identity = Identity(Settings(model_path=folder(tmp_path, "old")), "1.0")
    seen = [identity.weights(None)]
    for event in ("tree_flushed", "weights_changed", "tree_flushed", "tree_flushed"):
        getattr(identity, event)()
        seen.append(identity.weights(None))
    assert [seen.index(each) for each in seen] == [0, 0, 2, 3, 3]


def test_a_release_whose_methods_differ_is_refused():
    class Wrapper:
        def prefetch(self, batch): ...

    with pytest.raises(InvalidArgument, match=r"release of SGLang.*Wrapper\.prefetch\(req\)"):
        Hooks(object, Wrapper, object, print)
