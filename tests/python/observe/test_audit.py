"""The audit log, and `tokenferry audit`."""

import json
import resource
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from in_process import attempt, refusal, run
from paths import DATA
from ranks import run_ranks
from tiered import CHUNK, Engine, prompt

from tokenferry import (
    AccessDenied,
    Credentials,
    Error,
    ExpertGroup,
    InvalidArgument,
    Quota,
    observe,
)

TENANT = 'Acme "Ltd"\n'


@pytest.fixture
def log(tmp_path):
    return tmp_path / "audit.log"


def entries(log, event=None):
    found = [json.loads(line) for line in log.read_text().splitlines()]
    return [entry for entry in found if event in (None, entry["event"])]


def findings(log, key_file, *options):
    done = attempt("audit", "verify", log, "--key-file", key_file, "--json", *options)
    verdict = json.loads(done.out)
    assert done.status == (0 if verdict["sound"] else 1)
    assert verdict["sound"] is (not verdict["findings"] or bool(options))
    return [(finding["kind"], finding["line"]) for finding in verdict["findings"]]


def write(log, key_file, lookups=6, **options):
    with Engine() as engine, observe(audit_log=log, key_file=key_file, **options):
        for _ in range(lookups):
            engine.found(prompt(0, 1))


def test_the_log_tells_who_moved_what_under_a_pseudonym(log, key_file, tmp_path):
    run("keys", "issue", key_file, tmp_path / "worker", "--tenant", TENANT)
    run("keys", "issue", key_file, tmp_path / "auditor", "--auditor")
    keys = {"key_file": tmp_path / "worker"}
    with observe(audit_log=log, **keys), Engine(**keys) as engine:
        engine.save(prompt(0, 2), tenant=TENANT)
        engine.restore(prompt(0, 3), tenant=TENANT)
        with pytest.raises(AccessDenied):
            engine.found(prompt(0, 1), tenant="Rival")
    own, rival = (
        run("audit", "pseudonym", name, "--key-file", tmp_path / "auditor").strip()
        for name in (TENANT, "Rival")
    )
    assert [(e["event"], e.get("tenant"), e.get("token_count")) for e in entries(log)] == [
        ("open", None, None),
        ("key", None, None),
        ("save", own, 2 * CHUNK),
        ("lookup", own, 3 * CHUNK),
        ("load", own, 2 * CHUNK),
        ("refusal", rival, None),
        ("close", None, None),
    ]
    assert not any(name in log.read_text() for name in ("Acme", "Rival"))
    assert log.stat().st_mode & 0o777 == 0o600
    assert findings(log, tmp_path / "auditor") == []


def join_and_exchange(rank, folder, key_file):
    def group(allowed):
        files = (folder / name for name in (f"r{rank}.pem", f"r{rank}.key", "ca.pem"))
        options = {"num_experts": 2, "hidden": 64, "top_k": 1, "device": "cpu"}
        return ExpertGroup(**options, dtype=torch.float32, credentials=Credentials(*files, allowed))

    with observe(audit_log=folder / "a.log", key_file=key_file):
        with pytest.raises(AccessDenied):
            group(["r0"])
        with group(["r0", "r1"]) as ep:
            for _ in range(3):
                ids = torch.full((5, 1), 1 - rank)
                ep.apply(torch.ones(5, 64), ids, torch.ones(5, 1), lambda batch: batch.x)


def test_the_log_has_handshakes_groups_and_the_sum_of_the_exchange(tmp_path, key_file):
    run("certs", tmp_path, "r0", "r1")
    run_ranks(2, join_and_exchange, tmp_path, key_file)
    found = entries(tmp_path / "a.rank0.log")
    kinds = ["open", "refusal", "handshake", "join", "exchange", "leave", "close"]
    assert [entry["event"] for entry in found] == kinds
    assert "allowed_names" in found[1]["cause"]
    assert (found[2]["peer"], found[2]["certificate"]) == (1, "/CN=r1")
    assert (found[4]["calls"], found[4]["received"]) == (6, [0, 6 * 5 * 256])


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda lines: lines, []),
        (lambda lines: ["\ufeff", *(line.replace("\n", "\r\n\r\n") for line in lines)], []),
        (lambda lines: [*lines[:2], lines[2].replace(":8,", ":9,"), *lines[3:]], [("edited", 3)]),
        (lambda lines: [*lines[:2], "{}\n", *lines[2:]], [("edited", 3)]),
        (lambda lines: lines[:2] + lines[4:], [("removed", 3)]),
        (lambda lines: [*lines[:2], lines[3], lines[2], *lines[4:]], [("reordered", 4)]),
        (lambda lines: [*lines[:3], *lines[2:]], [("reordered", 4)]),
        (lambda lines: lines[:-1], [("unclosed", 7)]),
        (lambda lines: [*lines[:-1], lines[-1][:-20]], [("unclosed", 8), ("unclosed", 8)]),
        (lambda lines: lines[2:], [("pruned", 1)]),
    ],
)
def test_verify_finds_each_change(log, key_file, change, expected):
    write(log, key_file)
    log.write_text("".join(change(log.read_text().splitlines(keepends=True))), newline="")
    assert findings(log, key_file) == expected


def test_verify_finds_a_change_to_any_byte_and_a_line_from_another_log(log, key_file, tmp_path):
    write(log, key_file, lookups=1)
    write(tmp_path / "other", key_file, lookups=2)
    sound = log.read_bytes()
    lines = sound.splitlines(keepends=True)
    for at in range(len(lines[0]), len(lines[0]) + len(lines[1]), 7):
        log.write_bytes(sound[:at] + bytes([sound[at] ^ 1]) + sound[at + 1 :])
        assert ("edited", 2) in findings(log, key_file)
    lines[1] = (tmp_path / "other").read_bytes().splitlines(keepends=True)[1]
    log.write_bytes(b"".join(lines))
    assert "edited" in dict(findings(log, key_file))


def test_the_chain_goes_on_across_rotations_restarts_and_a_crash(log, key_file):
    for _ in range(3):
        write(log, key_file, audit_rotate=1000)
    assert findings(log, key_file) == []
    files = sorted(log.parent.glob("audit.log.[0-9]*"))
    assert len(files) >= 3
    log.write_bytes(log.read_bytes()[:-30])
    write(log, key_file)
    assert [entry["was_closed"] for entry in entries(log, "open")][-1] is False
    assert [kind for kind, _ in findings(log, key_file, "--allow", "unclosed")] == ["unclosed"]
    files[1].unlink()
    assert "removed" in dict(findings(log, key_file))


def test_a_wrong_key_or_another_file_is_refused_and_left_alone(log, key_file, tmp_path):
    write(log, key_file)
    (tmp_path / "notes").write_text("my notes")
    for file, keys in ((log, DATA / "keys-v1.txt"), (tmp_path / "notes", key_file)):
        before = file.read_bytes()
        with pytest.raises(AccessDenied, match="does not end in an entry"):
            observe(audit_log=file, key_file=keys)
        assert file.read_bytes() == before
        done = attempt("audit", "verify", file, "--key-file", keys)
        assert (done.status, "has no entry" in done.err) == (1, True)
    (tmp_path / "notes").write_text("\n")
    done = attempt("audit", "verify", tmp_path / "notes", "--key-file", key_file)
    assert (done.status, "is empty" in done.err) == (1, True)
    assert "key_file" in refusal("audit", "pseudonym", "a", "--key-file", tmp_path / "none")


def open_the_log_of_another(rank, log, key_file):
    with pytest.raises(InvalidArgument, match="another process"):
        observe(audit_log=log, key_file=key_file)


def test_a_second_process_cannot_write_the_same_log(log, key_file):
    with observe(audit_log=log, key_file=key_file):
        run_ranks(1, open_the_log_of_another, log, key_file)
    assert findings(log, key_file) == []


@contextmanager
def full_disk(log):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (log.stat().st_size + 50, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def served(engine):
    time.sleep(0.01)
    try:
        engine.found(prompt(0, 1))
    except Error as error:
        assert "could not be audited" in str(error)  # noqa: PT017
        return False
    return True


def test_a_full_disk_stops_work_and_loses_no_entry(log, key_file):
    alerts, count = [], 0
    with Engine() as engine, observe(audit_log=log, key_file=key_file, on_alert=alerts.append):
        with full_disk(log):
            while served(engine):
                count += 1
        while not served(engine):
            pass
    assert len(entries(log, "lookup")) == count + 1
    assert [alert.kind for alert in alerts] == ["audit"]
    assert findings(log, key_file) == []


def test_or_else_it_leaves_a_counted_gap(log, key_file):
    alerts, count = [], 0
    options = {"audit_when_full": "gap", "on_alert": alerts.append}
    with Engine() as engine, observe(audit_log=log, key_file=key_file, **options), full_disk(log):
        while not alerts or count % 10:
            assert served(engine)
            count += 1
    (gap,) = entries(log, "gap")
    assert gap["lost"] + len(entries(log, "lookup")) + len(entries(log, "alert")) == count + 1
    assert findings(log, key_file) == [("gap", 2)]


def test_entries_that_remain_unwritten_at_the_end_are_an_error(log, key_file):
    observer = observe(audit_log=log, key_file=key_file)
    with full_disk(log), pytest.raises(Error, match="1 audit entries are lost"):
        observer.close()


def test_the_stored_sample_of_format_1_is_sound_and_can_be_continued(tmp_path):
    log = Path(shutil.copy(DATA / "audit-v1.log", tmp_path))
    keys = DATA / "keys-v1.txt"
    write(log, keys)
    assert findings(log, keys) == []
    pseudonym = run("audit", "pseudonym", "acme", "--key-file", keys).strip()
    assert entries(log, "save")[0]["tenant"] == pseudonym


def test_an_edit_cannot_pass_for_a_crash(log, key_file):
    write(log, key_file)
    lines = log.read_text().splitlines(keepends=True)
    log.with_name("audit.log.1").write_text("".join(lines[:3]).rstrip()[:-5])
    log.write_text("".join(lines[3:]))
    assert findings(log, key_file) == [("edited", 3)]


@pytest.mark.parametrize("harm", [Path.unlink, lambda log: log.write_text("")])
def test_a_log_that_is_taken_away_raises_an_alert_and_goes_on(log, key_file, harm):
    alerts = []
    with Engine() as engine, observe(audit_log=log, key_file=key_file, on_alert=alerts.append):
        harm(log)
        engine.found(prompt(0, 1))
    assert [alert.kind for alert in alerts] == ["audit"]
    assert len(entries(log, "lookup")) == 1
    assert findings(log, key_file) == [("pruned", 1)]


def test_a_gap_can_start_a_run(log, key_file):
    write(log, key_file)
    with full_disk(log):
        observer = observe(audit_log=log, key_file=key_file, audit_when_full="gap")
    observer.close()
    assert len(entries(log, "open")) == 2


def test_the_log_waits_for_what_goes_to_a_tier_and_names_no_folder(log, key_file, tmp_path):
    options = {"disk": tmp_path / "acme", "quotas": {"default": Quota(rate=200_000)}}
    with Engine(**options, key_file=key_file) as engine, observe(audit_log=log, key_file=key_file):
        engine.store.reset()
        engine.save(prompt(0, 3))
        engine.start_save(prompt(0, 5))
    with observe(audit_log=log, key_file=key_file), pytest.raises(AccessDenied):
        Engine(**options, key_file=DATA / "keys-v1.txt")
    assert [(e["tier"], e["chunks"]) for e in entries(log, "write")] == [("disk", 3), ("disk", 2)]
    assert [len(entries(log, kind)) for kind in ("save", "reset", "refusal")] == [2, 1, 1]
    assert "acme" not in log.read_text()
