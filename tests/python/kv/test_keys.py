"""Roles, rotation and revocation, through `tokenferry keys` and a store."""

import contextlib
import fcntl
import json
import os
import resource
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from in_process import refusal, run
from key_files import hkdf, keys_of, listed_keys, setting
from paths import DATA
from redis_server import Server
from tiered import Engine, prompt

from tokenferry import AccessDenied, InvalidArgument, _native

OLD, NEW = prompt(1, 3), prompt(2, 2)


@pytest.fixture(params=["new", "version 1"])
def admin(request, tmp_path):
    """In both, `ann` and `bob` have derived keys. Version 1 lists `acme`."""
    if request.param == "new":
        _native.generate_key_file(bytes(tmp_path / "admin"))
    else:
        shutil.copy(DATA / "keys-v1.txt", tmp_path / "admin")
    return tmp_path / "admin"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture(params=["disk", "remote"])
def tier(request, tmp_path):
    if request.param == "disk":
        return {"disk": tmp_path / "kv"}
    server = request.getfixturevalue("server")
    server.admin.flushall()
    return {"remote": server.url}


def named(*tenants):
    return [word for tenant in tenants for word in ("--tenant", tenant)]


def issue(admin, name, *tenants):
    """As the command does, in a hundredth of the time."""
    _native.issue_key_file(bytes(admin), bytes(admin.with_name(name)), tenants or None)
    return admin.with_name(name)


def show(path):
    return json.loads(run("keys", "show", path, "--json"))


def save(key_file, tier, tokens, *tenants):
    with Engine(key_file=key_file, **tier) as engine:
        for tenant in tenants:
            engine.save(tokens, tenant=tenant)


def restored(key_file, tier, tokens, *tenants):
    with Engine(key_file=key_file, **tier) as engine:
        return [engine.restore(tokens, tenant=tenant) for tenant in tenants]


def test_a_worker_holds_its_tenants_keys_and_no_other(admin, tier):
    save(admin, tier, OLD, "ann", "acme", "bob")
    worker = issue(admin, "worker", "ann", "acme")
    assert listed_keys(worker) == {
        *keys_of(admin, "ann").values(),
        *keys_of(admin, "acme").values(),
    }
    with Engine(key_file=worker, **tier) as engine:
        assert [engine.restore(OLD, tenant=tenant) for tenant in ("ann", "acme")] == [3, 3]
        for other in ("bob", "default", "Ann", "ann\0", "*", ""):
            for call in (engine.found, engine.save):
                with pytest.raises(AccessDenied, match="no keys for this tenant"):
                    call(OLD, tenant=other)
        engine.save(NEW, tenant="ann")
    assert restored(admin, tier, NEW, "ann", "bob") == [2, 0]


def test_an_auditor_has_no_kv_key_and_touches_no_tier(admin, tmp_path):
    auditor = issue(admin, "auditor")
    assert not listed_keys(auditor)
    for seal in (True, False):
        with pytest.raises(AccessDenied, match="opens no KV"):
            Engine(key_file=auditor, disk=tmp_path / "kv", seal=seal)
    assert not (tmp_path / "kv").exists()


@pytest.mark.parametrize("tenants", [["ann"], []])
def test_only_an_administrator_issues_and_changes_keys(admin, tenants):
    file = issue(admin, "issued", *tenants)
    before = file.read_text()
    for command in (
        ("issue", file, admin.with_name("more"), "--auditor"),
        ("issue", file, admin.with_name("more"), *named("bob")),
        ("rotate", file),
        ("replace", file, *named("bob")),
        ("revoke", file, *named("ann")),
    ):
        assert "must have the role administrator" in refusal("keys", *command)
    assert file.read_text() == before
    assert sorted(path.name for path in admin.parent.iterdir()) == ["admin", "issued"]


def test_a_worker_that_edits_its_file_gains_nothing(admin, tier):
    save(admin, tier, OLD, "bob")
    worker = issue(admin, "worker", "ann")
    text = worker.read_text().replace("role worker", "role administrator")
    for name in ("*", b"bob".hex()):
        worker.write_text(text.replace(f" {b'ann'.hex()} ", f" {name} "))
        assert restored(worker, tier, OLD, "bob") == [0]


@pytest.mark.parametrize("rotated", [[], ["ann"], ["acme"], ["bob"]])
def test_rotation_keeps_stored_data_readable(admin, tier, rotated):
    everyone = ("ann", "acme", "bob")
    save(issue(admin, "worker", *everyone), tier, OLD, *everyone)
    before = {tenant: keys_of(admin, tenant) for tenant in everyone}
    run("keys", "rotate", admin, *named(*rotated))
    for tenant in everyone:
        added = keys_of(admin, tenant).items() - before[tenant].items()
        assert [number for number, _ in added] == (
            [show(admin)["generation"]] if tenant in (rotated or everyone) else []
        )
    save(admin, tier, NEW, *everyone)
    for tenant in everyone:  # Also a worker that has none of the newest keys.
        worker = issue(admin, "worker", tenant)
        assert restored(worker, tier, OLD, tenant) + restored(worker, tier, NEW, tenant) == [3, 2]


def test_a_worker_from_before_a_rotation_misses_and_harms_nothing(admin, server, tmp_path):
    server.admin.flushall()
    remote, disk = {"remote": server.url}, {"disk": tmp_path / "kv"}
    run("keys", "rotate", admin, *named("bob"))  # So the stale file's highest id is not ann's.
    stale = issue(admin, "stale", "ann", "bob")
    save(stale, remote | disk, OLD, "ann")
    run("keys", "rotate", admin, *named("ann"))
    save(admin, remote | disk, NEW, "ann")
    assert restored(stale, remote, OLD, "ann") + restored(stale, remote, NEW, "ann") == [3, 0]
    with pytest.raises(AccessDenied, match="later key_file"):
        Engine(key_file=stale, **disk)
    assert restored(admin, remote, NEW, "ann") + restored(admin, disk, NEW, "ann") == [2, 2]


@pytest.mark.parametrize("revoked", ["ann", "acme"])
def test_a_revoked_tenant_is_denied_and_the_others_go_on(admin, tier, revoked):
    save(admin, tier, OLD, revoked, "bob")
    old_keys = set(keys_of(admin, revoked).values())
    listed = revoked == "acme" and admin.read_bytes() == (DATA / "keys-v1.txt").read_bytes()
    told = run("keys", "revoke", admin, *named(revoked))
    assert ("can still be derived" in told) is not listed
    run("keys", "rotate", admin)
    assert not old_keys & listed_keys(admin)
    with Engine(key_file=admin, **tier) as engine:
        for call in (engine.found, engine.save):
            with pytest.raises(AccessDenied, match="revoked"):
                call(OLD, tenant=revoked)
    for command in (("issue", admin, admin.with_name("worker")), ("rotate", admin)):
        assert f"revoked this tenant: '{revoked}'" in refusal("keys", *command, *named(revoked))
    assert restored(issue(admin, "worker", "bob"), tier, OLD, "bob") == [3]

    run("keys", "replace", admin, *named(revoked))  # It comes back without its data.
    assert restored(admin, tier, OLD, revoked, "bob") == [0, 3]


def test_replacing_all_keys_leaves_none_from_which_a_revoked_tenants_follow(admin, tier):
    save(admin, tier, OLD, "ann", "bob")
    run("keys", "revoke", admin, *named("ann"))
    before = listed_keys(admin)
    run("keys", "replace", admin, "--all")
    assert not before & listed_keys(admin)
    assert show(admin)["revoked"] == ["ann"]
    admin.write_text(admin.read_text().replace("revoked", "# revoked"))
    assert restored(admin, tier, OLD, "ann", "bob") == [0, 0]


def test_the_id_and_the_audit_key_never_change(tmp_path):
    # Without *, both come from the first tenant, which is then revoked.
    lines = (DATA / "keys-v1.txt").read_text().splitlines()
    admin = tmp_path / "admin"
    admin.write_text("\n".join(line for line in lines if " * " not in line))
    expected = [hkdf(b"\x44" * 32, bytes(32), f"tokenferry {of}").hex() for of in ("ring", "audit")]
    assert show(admin)["ring"] == expected[0]
    assert "no keys for this tenant: 'ann'" in refusal("keys", "rotate", admin, *named("ann"))
    assert "has no tenant 'ann'" in refusal("keys", "revoke", admin, *named("ann"))
    files = [admin, issue(admin, "worker", "acme"), issue(admin, "auditor")]
    for command in ("rotate", "revoke", "replace"):
        run("keys", command, admin, *named("acme"))
        for file in files:
            assert [setting(file, "ring"), setting(file, "audit")] == expected


def test_the_stored_samples_open(tmp_path):
    admin, worker, auditor = (DATA / f"keys-v2{role}.txt" for role in ("", "-worker", "-auditor"))
    common = {"ring": show(DATA / "keys-v1.txt")["ring"], "generation": 4}
    acme = {"name": "acme", "key_ids": [1, 3]}
    assert show(admin) == common | {
        "role": "administrator",
        "tenants": [{"name": None, "key_ids": [1, 2]}, acme],
        "revoked": ["gone"],
    }
    assert show(auditor) == common | {"role": "auditor", "tenants": [], "revoked": []}
    assert show(worker)["tenants"] == [acme, {"name": "default", "key_ids": [1, 2]}]
    tier = {"disk": tmp_path}
    save(DATA / "keys-v1.txt", tier, OLD, "acme", "default")
    for file in (admin, worker):
        assert restored(file, tier, OLD, "acme", "default") == [3, 3]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("end\n", "", "no 'end' line"),
        ("end\n", "end\nend\n", "comes after 'end'"),
        ("role administrator", "", "no 'role' line"),
        ("role administrator", "role root", "line 3 must have the role"),
        ("role administrator", "role", "line 3 has too many words, or too few"),
        ("role administrator", "role worker", r"no keys for \*"),
        ("role administrator", "role auditor", "no tenant's keys"),
        ("generation 4", "generation 0", "line 5 must have a key id"),
        ("generation 4", "role worker", "line 5 repeats"),
        ("audit ", "audit 0", "line 6 must end in a key"),
        ("revoked ", "revoke ", "line 7 must start with"),
        ("676f6e65", "*", "line 7 must name the revoked tenant"),
        ("676f6e65", "61636d65", "revoked tenant must have no keys"),
    ],
)
def test_a_bad_file_of_version_2_is_refused(tmp_path, old, new, words):
    text = (DATA / "keys-v2.txt").read_text().replace(old, new)
    for newline in ("\n", "\r\n", "\r"):
        (tmp_path / "keys").write_text(text, newline=newline)
        with pytest.raises(InvalidArgument, match=words):
            Engine(key_file=tmp_path / "keys")


def test_names_stay_text_and_no_key_is_shown(admin):
    names = ["", "*", "-", "a b#c", "x\nrevoked 00", "\x1b[2J[bold]", "', '", "名前", "\u202eevil"]
    worker = issue(admin, "worker", *names)
    assert sorted(tenant["name"] for tenant in show(worker)["tenants"]) == sorted(names)
    with Engine(key_file=worker) as engine:
        assert [engine.found(OLD, tenant=name) for name in names] == [0] * len(names)
    printed = run("keys", "revoke", admin, *named(*names)) + run("keys", "show", admin)
    assert sorted(show(admin)["revoked"]) == sorted(names)
    assert all(printed.count(repr(name)) >= 2 for name in names)
    assert not {"\x1b", "\u202e"} & set(printed)
    printed += run("keys", "show", admin, "--json")
    secrets = [setting(admin, "audit"), *(key.hex() for key in listed_keys(admin))]
    assert not [secret for secret in secrets if secret[:16] in printed]


def test_bad_arguments_change_nothing(admin, tmp_path):
    before, new = admin.read_text(), tmp_path / "new"
    os.mkfifo(tmp_path / "pipe")
    for words, *command in (
        ("either --tenant or --auditor", "issue", admin, new),
        ("either --tenant or --auditor", "issue", admin, new, "--auditor", *named("ann")),
        ("either --tenant or --all", "replace", admin),
        ("give --tenant", "revoke", admin),
        ("valid text", "revoke", admin, *named("ann", "\udcff")),
        ("No such file", "rotate", new),
        ("No such file", "issue", admin, new / "worker", "--auditor"),
        ("not a regular file", "rotate", tmp_path),
        ("not a regular file", "issue", admin, tmp_path / "pipe", "--auditor"),
    ):
        assert words in refusal("keys", *command)
    with pytest.raises(InvalidArgument, match="at least one"):  # An empty list never means all.
        _native.replace_keys(bytes(admin), [])
    assert (admin.read_text(), new.exists()) == (before, False)


def test_the_last_key_id_does_not_wrap(tmp_path):
    (tmp_path / "k").write_text((DATA / "keys-v1.txt").read_text().replace("* 2 ", "* 4294967295 "))
    assert "last key id" in refusal("keys", "rotate", tmp_path / "k")


def test_issue_overwrites_only_what_can_be_issued_again(admin, tmp_path):
    shutil.copy(admin, tmp_path / "backup")
    run("keys", "rotate", admin)
    run("keygen", tmp_path / "other")
    (tmp_path / "notes").write_text("mine")
    for source, target, words in (
        (admin, admin, "has the role administrator"),
        (admin, issue(admin, "auditor"), "has the role auditor"),
        (admin, issue(tmp_path / "other", "theirs", "ann"), "another ring"),
        (admin, tmp_path / "notes", "line 1 must be"),
        (tmp_path / "backup", issue(admin, "worker", "ann"), "later generation"),
    ):
        before = target.read_text()
        assert words in refusal("keys", "issue", source, target, *named("ann"))
        assert target.read_text() == before


def test_a_change_keeps_links_comments_and_the_owner_and_is_private(admin, tmp_path):
    admin.write_text(admin.read_text() + "# Ask the on-call first.\r\n")
    admin.chmod(0o664)
    owner = 4321 if os.geteuid() == 0 else os.geteuid()
    os.chown(admin, owner, -1)
    (tmp_path / "link").symlink_to(admin)
    (tmp_path / ".admin.tokenferry-draft").write_text("what a crash left")
    umask = os.umask(0)
    try:
        run("keys", "rotate", tmp_path / "link")
        worker = issue(admin, "worker", "ann")
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (admin, worker)} == {0o600}
    assert (admin.stat().st_uid, (tmp_path / "link").is_symlink()) == (owner, True)
    assert ["# Ask the on-call first.\n" in file.read_text() for file in (admin, worker)] == [1, 0]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["admin", "link", "worker"]


def test_changes_at_once_all_count_and_readers_see_whole_files(admin):
    path, start = bytes(admin), show(admin)["generation"]
    names = [f"tenant {n}" for n in range(8)]
    with ThreadPoolExecutor(16) as pool:
        with admin.open() as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            calls = [pool.submit(_native.revoke_tenants, path, [name]) for name in names]
            calls += [pool.submit(_native.rotate_keys, path, None) for _ in names]
            assert not wait(calls, 0.05).done
        seen = [start]
        while not all(call.done() for call in calls):
            seen.append(_native.describe_key_file(path).generation)
    assert [call.result() for call in calls] == [None] * 16
    assert seen == sorted(seen)
    assert (show(admin)["generation"], show(admin)["revoked"]) == (start + 16, names)
    assert len(show(admin)["tenants"][0]["key_ids"]) == start + 8


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_write_that_fails_leaves_the_old_file(admin):
    before = admin.read_text()
    with files_of_at_most(100):
        assert "cannot write" in refusal("keys", "rotate", admin)
    assert [path.read_text() for path in admin.parent.iterdir()] == [before]


def test_each_event_is_audited_under_a_pseudonym(tmp_path):
    admin, worker, auditor, log = (tmp_path / name for name in ("admin", "w", "a", "log"))
    run("keygen", admin, "--audit-log", log)
    for command in (
        ("issue", admin, worker, *named("ann", "bob")),
        ("issue", admin, auditor, "--auditor"),
        ("rotate", admin),
        ("revoke", admin, *named("ann")),
        ("replace", admin, *named("bob")),
    ):
        run("keys", *command, "--audit-log", log)
    refusal("keys", "revoke", worker, *named("bob"), "--audit-log", log)
    ann, bob = (run("audit", "pseudonym", n, "--key-file", auditor).strip() for n in ("ann", "bob"))
    entries = map(json.loads, log.read_text().splitlines())
    assert [(e["action"], e.get("tenant")) for e in entries if e["event"] == "key"] == [
        ("generate", None),
        ("issue worker", ann),
        ("issue worker", bob),
        ("issue auditor", None),
        ("rotate", None),
        ("revoke", ann),
        ("replace", bob),
        ("revoke denied", bob),
    ]
    for file in (admin, worker, auditor):
        assert "Sound" in run("audit", "verify", log, "--key-file", file)

    before = admin.read_text(), worker.read_text()
    for unusable in (tmp_path / "absent/log", admin, worker):
        refusal("keys", "rotate", admin, "--audit-log", unusable)
    assert (admin.read_text(), worker.read_text()) == before
    with files_of_at_most(log.stat().st_size + 350):  # Room for the opening entry alone.
        assert "done, but is not in the log" in refusal("keys", "rotate", admin, "--audit-log", log)
    assert show(admin)["generation"] == 5
