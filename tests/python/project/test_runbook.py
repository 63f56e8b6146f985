"""The runbook of docs/guides/security.md, with the commands that it prints."""

import json
import re
import shlex
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fake_host import doctor, root  # noqa: F401 - Fixtures.
from in_process import attempt, run
from paths import ROOT
from ranks import run_ranks
from tiered import Engine, prompt

import tokenferry
from tokenferry import AccessDenied, ExpertGroup, IntegrityError, observe

MANUAL = ROOT / "docs/guides/security.md"
TOKENS = prompt(0, 3)


def blocks(title):
    section = MANUAL.read_text().split(f"### {title}\n")[1].split("\n#")[0]
    return [textwrap.dedent(code) for code in re.findall(r"```\w+\n(.*?) *```", section, re.DOTALL)]


def follow(block):
    """What its commands print. Each must succeed."""
    return "".join(
        run(*words[1:]) if words[0] == "tokenferry" else subprocess.check_output(words, text=True)
        for words in map(shlex.split, block.splitlines())
    )


@pytest.fixture(autouse=True)
def _site(tmp_path, monkeypatch, doctor):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    run("keygen", "admin.keys")
    run("keys", "issue", "admin.keys", "worker.keys", "--tenant", "acme", "--tenant", "globex")
    run("keys", "issue", "admin.keys", "auditor.keys", "--auditor")
    run("certs", "pki", "host-a", "host-b", "host-c")


def test_a_leaked_key():
    show, replace, start_anew, inspect = blocks("A leaked key")
    run("keys", "issue", "admin.keys", "leaked.keys", "--tenant", "acme")
    with Engine(key_file="worker.keys", disk="kv") as engine:
        engine.save(TOKENS, tenant="globex")
    with Engine(key_file="leaked.keys", disk="kv") as engine:  # The thief plants KV.
        engine.save(TOKENS, tenant="acme")
    assert re.search(r"worker.*'acme'", follow(show), re.DOTALL)

    follow(replace)
    with Engine(key_file="worker.keys", disk="kv") as engine:
        assert [engine.restore(TOKENS, tenant=name) for name in ("acme", "globex")] == [0, 3]
        engine.save(prompt(1, 3), tenant="acme")
    with pytest.raises(AccessDenied):
        Engine(key_file="leaked.keys", disk="kv")
    # The thief can change the generation in its copy, and still finds only what was there before.
    leaked = Path("leaked.keys")
    leaked.write_text(leaked.read_text().replace("generation 1", "generation 2"))
    with Engine(key_file=leaked, disk="kv") as engine:
        assert [engine.found(tokens, tenant="acme") for tokens in (TOKENS, prompt(1, 3))] == [3, 0]

    follow(start_anew)
    with pytest.raises(AccessDenied):
        Engine(key_file="new-worker.keys", disk="kv")
    with Engine(key_file="new-worker.keys", disk="new-kv") as engine:
        engine.save(TOKENS, tenant="acme")
    assert [
        attempt("audit", "verify", log, "--key-file", keys).status
        for log in ("keys.log", "new-keys.log")
        for keys in ("auditor.keys", "new-auditor.keys")
    ] == [0, 1, 1, 0]

    assert "Warning" not in follow(inspect)
    Path("worker.keys").chmod(0o644)
    assert "chmod 600 worker.keys" in follow(inspect)


def shut_out(rank, folder, code):
    host = f"host-{'abc'[rank]}"
    names = {"tokenferry": tokenferry, "host": host}
    exec(code.replace("pki/", f"{folder}/pki/"), names)
    options = {"num_experts": 6, "hidden": 8, "top_k": 1, "dtype": torch.float32, "device": "cpu"}
    others = dist.new_group([0, 1])
    with observe(audit_log=folder / "{rank}.log", key_file=folder / "worker.keys"):
        with pytest.raises(AccessDenied, match="certificate of rank 2"):
            ExpertGroup(credentials=names["credentials"], **options)
        if host != "host-c":
            with ExpertGroup(others, credentials=names["credentials"], **options) as group:
                x, ids = torch.randn(4, 8), torch.full((4, 1), 5 * (1 - rank))
                assert torch.equal(group.apply(x, ids, torch.ones(4, 1), lambda b: b.x), x)


def test_a_bad_host(tmp_path):
    credentials, verify, inspect = blocks("A bad host")
    run_ranks(3, shut_out, tmp_path, credentials)
    log = Path(shutil.move("0.log", "host-a.log"))
    assert "Sound" in follow(verify)
    entries = {entry["event"]: entry for entry in map(json.loads, log.read_text().splitlines())}
    assert "rank 2" in entries["refusal"]["cause"]
    assert "host-b" in entries["handshake"]["certificate"]
    assert entries["exchange"]["received"][1] > 0
    assert len(re.findall("(openssl|linux).*passed", follow(inspect))) == 2


def test_an_integrity_alarm():
    verify, find = blocks("An integrity alarm")
    options = {"key_file": "worker.keys", "disk": "kv"}
    with Engine(**options) as engine:
        engine.save(TOKENS, tenant="acme")
    data = bytearray((file := Path("kv/tokenferry-data-0")).read_bytes())
    data[1000] ^= 1
    file.write_bytes(data)
    with observe(audit_log="live.log", key_file="worker.keys"), Engine(**options) as engine:
        with pytest.raises(IntegrityError):
            engine.restore(TOKENS, tenant="acme")
        assert engine.found(TOKENS, tenant="acme") == 0
        engine.save(TOKENS, tenant="acme")
        assert engine.restore(TOKENS, tenant="acme") == 3
    # As a copy that was taken while the process ran.
    lines = Path("live.log").read_text().splitlines(keepends=True)[:-1]
    Path("host-a.log").write_text("".join(lines))
    assert "Sound" in follow(verify)
    failed = json.loads(follow(find))
    assert (failed["event"], failed["disk_bytes"] > 0) == ("load", True)

    Path("host-a.log").write_text("".join(lines).replace(',"error":"integrity"', ""))
    assert attempt(*shlex.split(verify)[1:]).status == 1
