"""`doctor --config`, on folders and servers that the tests make."""

# ruff: noqa: F811 - Tests take the imported fixtures by name.

import json
import sys

import pytest
import redis_server
import torch
from cache_server import CacheServer
from fake_host import doctor, root  # noqa: F401 - Fixtures.
from in_process import run

from tokenferry import InvalidArgument, KVStore
from tokenferry.cli import launch
from tokenferry.doctor import bug_report, frameworks, inventory

PROBE = frameworks.probe
VLLM = {
    "kv_connector": "TokenferryConnector",
    "kv_connector_module_path": "tokenferry.integrations.vllm",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"capacity": "16MiB"},
}
MULTI = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
MULTI["kv_connector_extra_config"] = {"connectors": [{"kv_connector": "NixlConnector"}, VLLM]}
SGLANG = {"linker": "TokenferryLinker", "linker_module_path": "tokenferry.integrations.sglang"}
SGLANG["linker_extra_config"] = {"capacity": "16MiB"}


@pytest.fixture
def installed(monkeypatch):
    versions, real = {"vllm": "0.32.0+cpu", "sglang": "1.0.1"}, inventory.versions
    monkeypatch.setattr(inventory, "versions", lambda cuda: real(cuda) | versions)
    return versions


@pytest.fixture
def check(doctor, installed):
    """What was said of each subject. The status must be 1 exactly if something failed."""

    def of(config, *, form="--quick"):
        text = config if isinstance(config, str) else json.dumps(config, default=str)
        done = doctor(form, "--json", "--config", text)
        said, findings = {}, json.loads(done.out)["setup"]
        for found in findings:
            said[found["subject"]] = said.get(found["subject"], "") + "{result}: {detail} ".format(
                **found
            )
        assert done.status == any(found["result"] == "failed" for found in findings)
        return said

    return of


@pytest.fixture
def sealed(tmp_path):
    run("keygen", tmp_path / "keys")
    return {"capacity": "16MiB", "key_file": tmp_path / "keys"}


def test_the_quick_form_starts_no_rank_and_imports_no_framework(doctor, monkeypatch):
    for module, name in ((launch, "ranks"), (frameworks, "probe")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("it is not quick"))
    done = doctor("--quick")
    assert (done.status, "Self-tests" in done.out) == (0, False)
    assert all(name in done.out for name in ("Set-up", "vllm", "sglang", "transformers"))


@pytest.mark.parametrize(
    "config", [VLLM, SGLANG, MULTI | {"kv_load_failure_policy": "recompute"}, {"capacity": "1MiB"}]
)
def test_a_good_configuration_passes(check, config):
    said = check(config)
    assert said["configuration"].startswith("passed")
    assert said["pool"].startswith("passed")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (VLLM | {"kv_role": "both"}, "kv_role must be"),
        (VLLM | {"kv_connector": "LMCacheConnectorV1"}, 'must be "TokenferryConnector"'),
        (VLLM | {"kv_connector_module_path": None}, "kv_connector_module_path must be"),
        (VLLM | {"capacity": "1GiB"}, "capacity must be inside"),
        (VLLM | {"kv_extra_config": {"capacity": "1GiB"}}, "got them in 'kv_extra_config'"),
        (VLLM | {"kv_connector_extra_config": "{}"}, "must be an object"),
        (MULTI, "kv_load_failure_policy"),
        (MULTI | {"kv_connector_extra_config": {}}, "must include"),
        (SGLANG | {"load_mode": "layer_wise"}, "load_mode"),
        (SGLANG | {"linker_extra_config": {"layerwise": True}}, "got layerwise"),
        ({"capacty": "1GiB"}, "got capacty"),
        ({"capacity": "64G"}, "such as '64GiB'"),
        ({"disk": "kv"}, "needs key_file"),
    ],
)
def test_a_bad_configuration_fails_with_the_cause(check, config, words):
    assert words in check(config)["configuration"]


def test_it_may_be_in_a_file_of_json_or_an_engines_yaml(check, doctor, root):
    files = {
        "a.json": "\ufeff" + json.dumps(VLLM, indent=2).replace("\n", "\r\n"),
        "b.yaml": f"port: 8000\nkv-transfer-config: '{json.dumps(VLLM)}'\n",
        "c.yml": f"kv_transfer_config: {json.dumps(VLLM)}\n",
    }
    for name, text in files.items():
        (root / name).write_text(text)
        assert check(name)["pool"].startswith("passed: 16.0 MiB")
    for text in ('{"remote": "redis://u:secret@h",}', "--flag '{\"secret\": 1}'", "absent.json"):
        done = doctor("--quick", "--config", text)
        assert (done.status, done.out, done.err.count("\n")) == (1, "", 1)
        assert "secret" not in done.err


def test_only_the_configured_engine_must_be_there(check, installed, monkeypatch):
    installed |= {"vllm": None, "sglang": "0.5.2"}
    assert check(VLLM)["vllm"].startswith("failed: is not installed")
    said = check(SGLANG)
    assert said["vllm"].startswith("skipped")
    assert said["sglang"].startswith("warning: 0.5.2 is not tested")
    monkeypatch.setattr(frameworks, "probe", lambda *_: "it lacks a call")
    said = check(SGLANG, form="--no-benchmark")
    assert said["sglang"].startswith("failed: 0.5.2: it lacks a call")


@pytest.mark.parametrize(
    ("source", "words"), [("", "No module named 'vllm.config'"), ("import os; os._exit(7)", "7")]
)
def test_a_release_that_does_not_fit_is_found_by_importing_it(tmp_path, monkeypatch, source, words):
    (tmp_path / "vllm.py").write_text(source)
    (tmp_path / "torch.py").touch()  # For speed.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert words in PROBE("vllm", None)


def test_the_expert_plugin_is_tried_if_it_is_switched_on(monkeypatch):
    monkeypatch.setattr("tokenferry.integrations.vllm.__all__", [])  # The connector needs vLLM.
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert frameworks._try("vllm", None) == ""
    monkeypatch.setenv("TOKENFERRY_VLLM_EXPERTS", "1")
    with pytest.raises(InvalidArgument, match="cannot serve this vLLM"):
        frameworks._try("vllm", None)


def test_memory_quotas_and_keys(check, sealed, tmp_path):
    assert "is available now" in check({"capacity": "1000TiB"})["pool"]
    tenants = sealed | {"tenant_from": "cache_salt", "tenants": {"a": {"reserved": "10MiB"}}}
    assert check(tenants)["keys"].startswith("passed")
    assert "more than capacity" in check(tenants | {"capacity": "8MiB"})["pool"]
    assert "to the server" in check(tenants | {"cache": tmp_path / "socket"})["keys"]
    run("keys", "issue", sealed["key_file"], tmp_path / "b", "--tenant", "b")
    assert "no keys for the tenant 'a'" in check(tenants | {"key_file": tmp_path / "b"})["keys"]
    anyone = {"key_file": tmp_path / "b", "tenants": None, "disk": tmp_path}
    assert check(tenants | anyone)["disk"].startswith("passed")
    said = check(sealed | {"key_file": tmp_path / "absent", "disk": tmp_path})
    assert ("No such file" in said["keys"], "not tried" in said["disk"]) == (True, True)


def test_a_disk_is_tried_and_left_as_it_was(check, sealed, tmp_path, monkeypatch):
    def files():
        return {p: p.is_file() and p.read_bytes() for p in (tmp_path / "nvme").rglob("*")}

    (tmp_path / "nvme").mkdir()
    (trace := tmp_path / "nvme/trace.json").write_text("a server's")
    config = sealed | {"disk": tmp_path / "nvme/kv"}
    assert ("is new" in check(config)["disk"], list(files())) == (True, [trace])
    own = {"key_file": sealed["key_file"], "disk": config["disk"] / "engine-0", "shard": (1, 2)}
    with KVStore([torch.randn(16, 16, 256)], model="m", capacity="4MiB", **own) as store:
        store.save(range(256), range(16)).wait()
        assert "in use" in check(config)["disk"]
    before = files()
    monkeypatch.setenv("TOKENFERRY_TRACE", str(trace))
    assert check(config | {"disk_capacity": "8KiB"})["disk"].startswith("passed")
    assert "will fill up" in check(config | {"disk_capacity": "1000TiB"})["disk"]
    assert "with seal" in check(config | {"seal": False})["disk"]
    run("keygen", tmp_path / "other")
    words = check(config | {"key_file": tmp_path / "other"})["disk"]
    assert "shard-1-of-2 was written under another key_file" in words
    assert "must be a folder" in check(config | {"disk": trace / "kv"})["disk"]
    assert files() == before


def test_a_remote_server_is_tried_and_its_password_not_shown(check, sealed, tmp_path, monkeypatch):
    with redis_server.Server(tmp_path) as server:
        assert "never evicts" in check(sealed | {"remote": server.url})["remote"]
        server.admin.config_set("maxmemory", "64mb", "maxmemory-policy", "allkeys-lru")
        server.admin.execute_command("ACL SETUSER kv on >hunter2 ~* +@all")
        server.admin.execute_command("ACL SETUSER reader on >hunter2 ~* +getrange")
        config, said = sealed | {"remote": "$KV_URL"}, {}
        assert "KV_URL, which is not set" in check(config)["remote"]
        for login in ("kv:hunter2", "kv:hunter3", "reader:hunter2"):
            monkeypatch.setenv("KV_URL", server.url.replace("//", f"//{login}@"))
            said[login] = check(config)["remote"]
        assert server.admin.dbsize() == 0
    assert [words.split(":")[0] for words in said.values()] == ["passed", "failed", "warning"]
    assert "hunter" not in str(said.values())
    assert "does not answer" in check(sealed | {"remote": f"unix://{server.socket}"})["remote"]
    saved = bug_report.DEFAULT.read_text()
    assert {"subject": "remote", "result": "failed"} in json.loads(saved)["setup"]
    assert str(tmp_path) not in saved


def test_a_cache_server_is_asked(check, sealed):
    with CacheServer() as server:
        config = sealed | {"cache": server.socket}
        said = check(config)
        assert ("of 16.0 MiB" in said["cache"], "pool" in said) == (True, False)
        server.stop()
        assert check(config)["cache"].startswith("failed")
