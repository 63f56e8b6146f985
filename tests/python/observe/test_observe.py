"""Traces, metrics and alerts of `observe`."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from hosts import either_transport
from paths import DATA, ROOT
from ranks import run_ranks
from tiered import CHUNK, Engine, prompt

import tokenferry
from tokenferry import AccessDenied, Error, ExpertGroup, InvalidArgument, observe

MONITORING = ROOT / "monitoring"
HOSTILE = 'a"b\\\n<script>\x1b[2J é {x="1"} 5'
RAW_CHUNK = 3 * CHUNK * 128 * 2


def events(path, category, name=None):
    found = [event for event in json.loads(path.read_text()) if event.get("cat") == category]
    return [event for event in found if name in (None, event["name"])]


def scrape(observer):
    # Not at the top, since the GPU tests also run where it is not installed.
    from prometheus_client.parser import text_string_to_metric_families

    time.sleep(0.25)  # The observer takes events ten times a second.
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{observer.metrics_port}") as reply:
        families = list(text_string_to_metric_families(reply.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    return {(s.name.removeprefix("tokenferry_"), *s.labels.values()): s.value for s in samples}


def test_a_trace_has_each_transfer_with_its_bytes_and_tier(device, tmp_path, key_file):
    trace = tmp_path / "t.json"
    with observe(trace=trace):
        for _ in range(2):
            with Engine(device, disk=tmp_path / "kv", key_file=key_file) as engine:
                engine.restore(prompt(0, 5), tenant=HOSTILE)
                engine.save(prompt(0, 4), tenant=HOSTILE)
                stored = engine.stat("stored_bytes")
    moved = [(e["name"], e["args"]) for e in events(trace, "transfer") if e["args"]["bytes"]]
    shared = {"tenant": HOSTILE, "tokens": 4 * CHUNK, "bytes": 4 * RAW_CHUNK, "remote_bytes": 0}
    shared |= {"stored_bytes": stored, "device": str(engine.bits.device)}
    assert moved == [
        ("save", shared | {"disk_bytes": 0}),
        ("load", shared | {"disk_bytes": stored}),
    ]
    assert [e["args"]["hit_tokens"] for e in events(trace, "exposed", "lookup")] == [0, 4 * CHUNK]
    start, stop = (event["ts"] for event in events(trace, "observer"))
    assert start == pytest.approx(time.time() * 1e6, abs=60e6)
    assert all(start < e["ts"] <= e["ts"] + e["dur"] < stop for e in events(trace, "transfer"))
    assert all(e["dur"] > 0 for e in events(trace, "transfer") if e["args"]["bytes"])


def exchange_with_a_late_rank(rank, device, folder, ranks, calls, algorithm):
    alerts = []
    options = {"num_experts": 2 * ranks, "hidden": 64, "top_k": 2, "dtype": torch.float32}
    group = ExpertGroup(**options, device=device, algorithm=algorithm)  # Before the observer.
    with observe(trace=folder / "t.json", on_alert=alerts.append), group:
        x = torch.ones(10 + rank, 64, device=device)
        ids = torch.tensor([[0, 2]] * len(x), device=device)
        for _ in range(calls):
            time.sleep(0.04 * (rank == 1))
            batch = group.dispatch(x, ids, torch.ones(ids.shape, device=device))
            group.combine(batch.x, batch, wait=False).wait()
    return [(alert.kind, alert.subject.split(" of ")[0]) for alert in alerts]


@pytest.mark.parametrize(("hosts", "algorithm"), [(None, "auto"), ([2, 1], "relay")])
@either_transport
def test_a_trace_has_each_exchange_with_its_peers_and_waits(device, tmp_path, hosts, algorithm):
    run_ranks(3, exchange_with_a_late_rank, device, tmp_path, 3, 4, algorithm, hosts=hosts)
    traces = [tmp_path / f"t.rank{rank}.json" for rank in range(3)]
    joins = [events(trace, "group", "join")[0]["args"] for trace in traces]
    assert len({join["group"] for join in joins}) == 1
    assert joins[2]["hosts"] == ([[0, 1], [2]] if hosts else [[0, 1, 2]])
    calls = [[event["args"] for event in events(trace, "exchange")] for trace in traces]
    assert [call["call"] for call in calls[2]] == list(range(1, 9))
    rows = [[[size // 256 for size in call["received"]] for call in own[:2]] for own in calls]
    if hosts:  # Rank 2's tokens reach rank 1 through rank 0, and their sums go back as one.
        assert [own[0] for own in rows] == [[0, 11, 12], [22, 0, 0], [0, 0, 0]]
        assert rows[2][1] == [12, 0, 0]
        assert 0 < calls[2][0]["network_bytes"] < 12 * 300
    else:
        assert [own[0] for own in rows] == [[0, 11, 12], [10, 0, 12], [0, 0, 0]]
        assert [own[1] for own in rows] == [[0, 10, 0], [11, 0, 0], [12, 12, 0]]
    waits = [sum(call["waited_us"] for call in own[2::2]) for own in calls]
    assert waits[1] < min(waits[0], waits[2])
    slots = [event["args"]["slots"] for event in events(traces[0], "group", "experts")]
    assert [sum(column) for column in zip(*slots, strict=True)] == [132, 0, 132, 0, 0, 0]
    assert len(events(traces[0], "exposed")) == 16


@pytest.mark.slow
def test_every_rank_names_a_straggler(tmp_path):
    alerts = run_ranks(3, exchange_with_a_late_rank, "cpu", tmp_path, 3, 160, "auto")
    assert alerts == [[("straggler", "rank 1")]] * 3


def test_metrics_count_and_many_tenants_do_not_swell_them():
    with observe(metrics_port=0) as observer, Engine() as engine:
        engine.save(prompt(0, 2), tenant=HOSTILE)
        engine.restore(prompt(0, 3), tenant=HOSTILE)
        metrics = scrape(observer)
        assert metrics["kv_bytes_total", "load", HOSTILE] == 2 * RAW_CHUNK
        assert metrics["hit_tokens_total", HOSTILE] == 2 * CHUNK
        assert metrics["link_bytes_total", "from_host"] == engine.stat("stored_bytes")
        assert engine.stat("pool_bytes") in (v for k, v in metrics.items() if "capacity" in k[0])
        for tenant in range(1000):
            engine.found(prompt(0, 1), tenant=f"{tenant:<500}")
        metrics = scrape(observer)
        assert len(metrics) < 250
        assert metrics["lookup_tokens_total", "(others)"] == 901 * CHUNK
        listening = Path("/proc/net/tcp").read_text()
        assert f" 0100007F:{observer.metrics_port:04X} " in listening


def test_repeated_refusals_reach_the_log_the_callback_and_the_metrics(tmp_path, key_file, caplog):
    Engine(disk=tmp_path, key_file=key_file).save(prompt(0, 1))
    alerts = []

    def on_alert(alert):
        alerts.append(alert)
        raise RuntimeError("the operator's own mistake")

    with observe(metrics_port=0, on_alert=on_alert) as observer:
        for _ in range(5):
            with pytest.raises(AccessDenied):
                Engine(disk=tmp_path, key_file=DATA / "keys-v1.txt")
        metrics = scrape(observer)
    assert (metrics["refusals_total", "access"], metrics["alerts_total", "access"]) == (5, 1)
    assert [alert.kind for alert in alerts] == ["access"]
    assert "access alert" in caplog.text
    assert "own mistake" in caplog.text


def test_a_full_disk_ends_the_trace_and_not_the_work(tmp_path):
    limits, alerts = resource.getrlimit(resource.RLIMIT_FSIZE), []
    with Engine() as engine:
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            with observe(trace=tmp_path / "t.json", on_alert=alerts.append):
                engine.save(prompt(0, 1))
                assert sum(engine.restore(prompt(0, 1)) for _ in range(20)) == 20
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [alert.kind for alert in alerts] == ["trace"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"audit_log": "a"}, "need each other"),
        ({"trace": 3}, "must be a path"),
        ({"trace": "no/such/folder"}, "No such file"),
        ({"trace": "k", "audit_log": "a", "key_file": "k"}, "different files"),
        ({"metrics_port": 70_000}, "from 0 to 65535"),
        ({"metrics_port": 0, "metrics_address": ""}, "must not be empty"),
        ({"on_alert": 1}, "callable"),
        ({"audit_when_full": "drop"}, "'refuse' or 'gap'"),
    ],
)
def test_bad_options_are_refused_and_leave_no_observer(tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error, match=words):
        observe(**options)
    with observe(), pytest.raises(InvalidArgument, match="one observer at a time"):
        observe()


def test_variables_observe_a_program_that_forks_and_never_closes(tmp_path, key_file):
    program = """
import multiprocessing, signal, torch
from tiered import Engine, prompt
torch.set_num_threads(1)  # Its threads do not survive a fork.
def work(chunks):
    global engine
    signal.alarm(100)
    engine = Engine()
    engine.start_save(prompt(0, chunks))
work(1)
child = multiprocessing.get_context("fork").Process(target=work, args=(2,))
child.start()
child.join()
"""
    variables = {"TRACE": tmp_path / "t{pid}.json", "AUDIT_LOG": tmp_path / "a{pid}.log"}
    variables |= {"KEY_FILE": key_file, "METRICS_PORT": 0}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {f"TOKENFERRY_{name}": str(value) for name, value in variables.items()},
        capture_output=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    saves = [events(trace, "transfer") for trace in tmp_path.glob("t*.json")]
    assert sorted(save["args"]["tokens"] for (save,) in saves) == [CHUNK, 2 * CHUNK]
    for log in tmp_path.glob("a*.log"):
        kinds = [json.loads(line)["event"] for line in log.read_text().splitlines()]
        assert kinds == ["open", "save", "close"]


@pytest.mark.slow
def test_a_profiler_sees_the_ranges(tmp_path):
    nvcc = shutil.which("nvcc")
    if nvcc is None or tokenferry._native.cuda_info().runtime_version == 0:
        pytest.skip("NVTX needs a build with CUDA")
    (tmp_path / "tool.cpp").write_text(
        """#include <nvtx3/nvToolsExt.h>
#include <cstdio>
extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get) {
  NvtxFunctionTable table; unsigned size;
  ((const NvtxExportTableCallbacks*)get(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  *table[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)puts;
  return 1;
}"""
    )
    tool = tmp_path / "tool.so"
    subprocess.run(
        [nvcc, "-shared", "-Xcompiler=-fPIC", "tool.cpp", "-o", tool], cwd=tmp_path, check=True
    )
    program = "from tiered import *; e = Engine(); e.save(prompt(0, 1)); e.restore(prompt(0, 1))"
    variables = {"NVTX_INJECTION64_PATH": str(tool), "TOKENFERRY_ALERTS": "1"}
    seen = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
    assert {b"tokenferry save", b"tokenferry lookup", b"tokenferry load"} <= {*seen.splitlines()}


def test_the_rules_and_the_dashboard_name_only_metrics_that_exist():
    with observe(metrics_port=0) as observer:
        served = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{observer.metrics_port}")
        names = set(re.findall(r"# TYPE (\w+)", served.read().decode()))
    for file in ("alerts.yml", "dashboard.json"):
        used = set(re.findall(r"tokenferry_\w+", (MONITORING / file).read_text()))
        assert used
        assert used <= names


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_passes_the_rules_and_the_dashboards_queries(tmp_path):
    subprocess.run(["promtool", "test", "rules", MONITORING / "alerts.test.yml"], check=True)
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [t["expr"].replace("$__rate_interval", "1m") for p in panels for t in p["targets"]]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "g", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)
