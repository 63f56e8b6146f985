"""Tenants, what a request may ask, figures and events, under a replay of vLLM's calls."""

import json
import socket

import pytest
from in_process import run
from vllm_replay import CHUNK, PAGE, Replay, prompt

import tokenferry
from tokenferry import AccessDenied, InvalidArgument, Quota
from tokenferry._observe import observer
from tokenferry.bench.vllm_blocks import Request
from tokenferry.integrations.vllm._events import Events, Removed, Stored
from tokenferry.integrations.vllm._figures import merged, summary
from tokenferry.integrations.vllm._options import Options

BY_SALT, BY_PARAMETER = {"tenant_from": "cache_salt"}, {"tenant_from": "vllm_xargs.customer"}
WHOLE = 4 * CHUNK


@pytest.fixture
def keys(tmp_path):
    """It has the tenants acme and globex."""
    run("keygen", tmp_path / "admin")
    run("keys", "issue", tmp_path / "admin", tmp_path / "keys", "--tenant=acme", "--tenant=globex")
    return str(tmp_path / "keys")


def restored(engine, tokens, **fields):
    engine.forget()
    return engine.answer(tokens, **fields)


def twice(engine, tokens, **fields):
    return [restored(engine, tokens, **fields) for _ in range(2)]


@pytest.mark.parametrize("listed", [None, ["acme", "globex"]], ids=["by_keys", "listed"])
@pytest.mark.parametrize("source", [BY_SALT, BY_PARAMETER], ids=["salt", "parameter"])
def test_keys_and_the_audit_log_follow_the_tenant(
    cpu_replay, keys, tmp_path, caplog, source, listed
):
    def of(name):
        return {"cache_salt": name} if source is BY_SALT else {"xargs": {"customer": name}}

    with tokenferry.observe(audit_log=tmp_path / "audit", key_file=keys):
        engine = cpu_replay(key_file=keys, tenants=listed, **source)
        for name in ("acme", "globex"):
            assert twice(engine, prompt(1), **of(name)) == [0, WHOLE]
        assert twice(engine, prompt(1), **of("initech")) == [0, 0]
        assert twice(engine, prompt(1)) == [0, 0]  # The tenant `default` has no keys here.
    assert "failed" not in caplog.text
    entries = [json.loads(line) for line in (tmp_path / "audit").read_text().splitlines()]
    names = [run("audit", "pseudonym", n, "--key-file", keys).strip() for n in ("acme", "globex")]
    assert [entry["tenant"] for entry in entries if entry["event"] == "load"] == names


@pytest.mark.parametrize(("listed", "found"), [(None, 0), (["default"], WHOLE)])
def test_a_request_without_the_parameter_is_cached_only_if_default_is_listed(
    cpu_replay, listed, found
):
    assert twice(cpu_replay(tenants=listed, **BY_PARAMETER), prompt(1), xargs={}) == [0, found]


@pytest.mark.parametrize("name", ["", 7, ["acme"], "\ud800"])
def test_a_malformed_tenant_is_served_without_the_cache(cpu_replay, name):
    assert twice(cpu_replay(**BY_PARAMETER), prompt(1), xargs={"customer": name}) == [0, 0]


@pytest.mark.parametrize(
    ("options", "lacking"), [({}, "default"), (BY_SALT | {"tenants": ["acme", "hooli"]}, "hooli")]
)
def test_a_key_file_that_lacks_a_tenant_stops_the_start(keys, options, lacking):
    with pytest.raises(AccessDenied, match=f"no keys for the tenant '{lacking}'"):
        Replay(key_file=keys, **options)


def test_a_quota_makes_a_tenant_evict_its_own(cpu_replay):
    engine = cpu_replay(tenants={"acme": {"pool": "128KiB"}, "globex": {}}, pack=False, **BY_SALT)
    for name, left in (("acme", 0), ("globex", WHOLE)):
        for seed in range(4):
            restored(engine, prompt(seed), cache_salt=name)
        assert restored(engine, prompt(0), cache_salt=name) == left


def test_ranks_share_a_quota_and_the_log_names_no_tenant():
    options = Options.parse(BY_SALT | {"tenants": {"acme": {"pool": "8GB", "rate": 100}}})
    assert options.for_store(16, (1, 4), 0)["quotas"] == {"acme": Quota(2 * 10**9, 25)}
    assert "acme" not in repr(options)
    assert options in {options}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tenant_from": "user"}, '"cache_salt" or "vllm_xargs.NAME"'),
        ({"tenant_from": "vllm_xargs."}, "tenant_from must be"),
        (BY_SALT | {"layerwise": True, "tenants": {"a": {"rate": 1}}}, "with a tenant's rate"),
        ({"cache": "socket"}, "needs key_file"),
        ({"cache": "socket", "disk": "kv", "seal": False}, "give disk and remote to"),
        ({"handover_timeout": -1}, "handover_timeout must be from 0 to 3600 seconds"),
        ({"max_pin_seconds": "1h"}, "max_pin_seconds must be from 0 to 3600 seconds"),
    ],
)
def test_bad_options_are_refused(given, message):
    with pytest.raises(InvalidArgument, match=message):
        Options.parse(given)


@pytest.mark.parametrize("no", [0, False, "false", "no"])
def test_a_request_can_ask_not_to_be_saved(cpu_replay, no):
    engine, unsaved = cpu_replay(), {"xargs": {"tokenferry_save": no}}
    assert twice(engine, prompt(1), **unsaved) == [0, 0]
    assert engine.stats("chunks") == 0
    assert restored(engine, prompt(1), xargs={"tokenferry_save": 1}) == 0
    assert restored(engine, prompt(1), **unsaved) == WHOLE


@pytest.mark.parametrize(
    ("seconds", "most", "left"), [(60, 60, WHOLE), (1e9, 60, WHOLE), (60, 0, 0), ("long", 60, 0)]
)
def test_a_pinned_prompt_outlasts_a_full_pool(cpu_replay, seconds, most, left):
    engine = cpu_replay(capacity="256KiB", pack=False, max_pin_seconds=most)
    restored(engine, prompt(0), xargs={"tokenferry_pin_seconds": seconds})
    for seed in range(1, 9):
        twice(engine, prompt(seed))
    assert restored(engine, prompt(0)) == left


def test_a_reserved_share_outlasts_another_tenants_prompts(cpu_replay):
    tenants = {"acme": {"reserved": "96KiB"}, "globex": {}}
    engine = cpu_replay(capacity="256KiB", pack=False, tenants=tenants, **BY_SALT)
    restored(engine, prompt(0), cache_salt="acme")
    for seed in range(1, 9):
        twice(engine, prompt(seed), cache_salt="globex")
    assert restored(engine, prompt(0), cache_salt="acme") == WHOLE


@pytest.mark.parametrize("tiered", [False, True], ids=["pool", "disk"])
def test_a_reset_ends_a_revoked_tenants_service(cpu_replay, tmp_path, caplog, tiered):
    run("keygen", keys := tmp_path / "keys")
    tier = {"disk": str(tmp_path / "kv")} if tiered else {}
    engine = cpu_replay(key_file=str(keys), **tier, **BY_SALT)
    assert twice(engine, prompt(1), cache_salt="acme") == [0, WHOLE]
    run("keys", "revoke", keys, "--tenant=acme")
    engine.scheduler.reset()
    assert twice(engine, prompt(1), cache_salt="acme") == [0, 0]
    keys.write_text("rubbish")
    engine.scheduler.reset()
    assert twice(engine, prompt(1), cache_salt="globex") == [0, WHOLE]
    assert "keeps the keys that it had" in caplog.text


def test_figures_count_each_token_once_by_its_tier(cpu_replay, key_file, tmp_path):
    tier = {"disk": str(tmp_path / "kv"), "disk_capacity": "64MiB", "key_file": str(key_file)}
    first = cpu_replay(ranks=2, **tier)
    first.answer(prompt(1))
    first.close()
    engine = cpu_replay(ranks=2, **tier)
    line = engine.workers[0].start_up_line()
    assert f"the pool of 8.0 MiB fits {8 * 2**20 // (3 * 2 * 32 * 2):,} tokens" in line
    assert "and held 4 chunks" in line
    assert restored(engine, prompt(1)[: CHUNK + 1]) == CHUNK
    engine.forget()
    request = engine.submit(prompt(1))
    engine.step_until(lambda: request.restored)
    assert engine.scheduler.sources(request, WHOLE) == {"pool": CHUNK, "disk": 3 * CHUNK}
    engine.run(20)
    data = engine.scheduler.figures.take()
    assert data["restored_tokens"] == {"pool": CHUNK, "disk": WHOLE}
    assert (data["loads"], len(data["restore_seconds"])) == ({"restored": 2}, 2)
    assert data["capacity_bytes"] == {"pool": 2**24, "disk": pytest.approx(2**26, rel=0.05)}
    assert engine.scheduler.figures.take() == {}
    doubled = summary(merged(data, data))
    assert doubled["Tokens restored from disk"] == 2 * WHOLE
    assert doubled["Disk usage (%)"] == summary(data)["Disk usage (%)"] > 0


def test_events_announce_a_save_and_withdraw_a_miss(cpu_replay):
    hashes = list(range(WHOLE // PAGE))
    assert cpu_replay().scheduler.events is None
    engine = cpu_replay(kv_events=True)
    restored(engine, prompt(1), block_hashes=hashes)
    assert [n for event in engine.scheduler.events.take() for n in event.blocks] == hashes
    assert restored(engine, prompt(1), block_hashes=hashes) == WHOLE
    assert engine.scheduler.events.take() == []
    engine.workers[0].store.reset()
    restored(engine, prompt(1), block_hashes=hashes, xargs={"tokenferry_save": 0})
    assert engine.scheduler.events.take() == [Removed(hashes)]


def test_events_withdraw_the_oldest_blocks_that_cannot_fit():
    events = Events(block_tokens=1)
    old, new = (Request(name, [], block_hashes=list(name)) for name in ("abc", "xy"))
    events.note(old, held=3, fits=4)
    events.note(new, held=2, fits=4)
    assert events.take() == [Stored(old, range(3)), Removed(["c"]), Stored(new, range(2))]


def test_a_metrics_port_in_use_costs_only_the_metrics(
    cpu_replay, keys, tmp_path, monkeypatch, caplog
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setenv("TOKENFERRY_METRICS_PORT", str(taken.getsockname()[1]))
        monkeypatch.setenv("TOKENFERRY_AUDIT_LOG", str(tmp_path / "audit"))
        monkeypatch.setenv("TOKENFERRY_KEY_FILE", keys)
        engine = cpu_replay()
    with observer.running[0] as started:
        assert started.metrics_port is None
        assert twice(engine, prompt(1)) == [0, WHOLE]
    assert "goes on without them" in caplog.text
    assert '"load"' in (tmp_path / "audit").read_text()
