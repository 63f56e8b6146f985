"""What was written against release 0.1.0 still works. tests/data/release-0.1.0 records it."""

import hashlib
import inspect
import json
import pickle
import runpy
import shutil
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
import typer
from in_process import run
from paths import DATA, ROOT
from tiered import CHUNK, Engine

import tokenferry
from tokenferry import cli

RELEASE = DATA / "release-0.1.0"
Parameter = inspect.Parameter


def lines(name):
    return (RELEASE / name).read_text().splitlines()


def test_the_examples_and_samples_are_those_of_the_release():
    """So test_examples.py runs the released programs. To change one, keep a copy and run both."""
    for line in lines("sha256sums"):
        digest, name = line.split()
        assert hashlib.sha256((ROOT / name).read_bytes()).hexdigest() == digest, name


@pytest.mark.parametrize("name", ["readme_experts.py", "readme_kv.py"])
def test_the_programs_of_its_readme_run(name):
    assert "\nassert " in (RELEASE / name).read_text()
    runpy.run_path(str(RELEASE / name))


def test_its_stored_samples_open(tmp_path, kv_backend):
    keys = DATA / "keys-v1.txt"
    for name, options in (("sealed", {"key_file": keys}), ("plain", {"seal": False})):
        folder = shutil.copytree(DATA / "disk-v1" / name, tmp_path / name)
        with Engine(disk=folder, layers=2, width=64, **options) as engine:
            assert engine.restore(list(range(3 * CHUNK))) == 3
    verdict = run("audit", "verify", DATA / "audit-v1.log", "--key-file", keys, "--json")
    assert json.loads(verdict)["sound"]
    files = list(DATA.glob("keys-v*.txt"))
    rings = [json.loads(run("keys", "show", file, "--json"))["ring"] for file in files]
    assert len(rings) >= 4
    assert len(set(rings)) == 1


def test_every_stored_sample_is_named_by_a_test():
    """The samples of a single record have no reader in Python, so the C++ tests open them."""
    sources = [*ROOT.glob("tests/python/**/*.py"), *ROOT.glob("tests/cpp/**/*.[ch]pp")]
    text = "".join(source.read_text() for source in sources)
    names = [sample.name for sample in DATA.iterdir() if not sample.match("keys-v*.txt")]
    assert [name for name in names if name not in text] == []


def test_its_pickles_load():
    quota, credentials, alert, lost, broken = pickle.loads(
        (RELEASE / "objects.pickle").read_bytes()
    )
    assert quota == tokenferry.Quota(pool="8GiB")
    assert credentials == tokenferry.Credentials("a.pem", "a.key", "ca.pem", ["a"])
    assert alert == tokenferry.Alert("spike", "acme", "did much")
    assert (type(lost), list(lost.ranks)) == (tokenferry.PeerLost, [1])
    assert (type(broken), list(broken.pages)) == (tokenferry.IntegrityError, [2, 3])
    assert b"tokenferry.kv\nQuota" in pickle.dumps(quota, protocol=0)


def assert_accepts_the_same_calls(function, released, name):
    scope = {"torch": torch}
    exec(f"def released({released}: pass", scope)
    before = inspect.signature(scope["released"]).parameters
    now = {n: p for n, p in inspect.signature(function).parameters.items() if n != "self"}
    for position, (argument, old) in enumerate(before.items()):
        assert argument in now, f"{name} has lost {argument}"
        assert old.default in (Parameter.empty, now[argument].default), f"{name}: {argument}"
        if old.kind is Parameter.POSITIONAL_OR_KEYWORD:
            assert (list(now)[position], now[argument].kind) == (argument, old.kind), name
    assert all(p.default is not Parameter.empty for n, p in now.items() if n not in before), name


def test_its_names_import_and_take_the_same_arguments():
    for line in lines("api.txt"):
        name, _, arguments = line.partition("(")
        module, _, path = name.partition(":")
        found = import_module(module)
        if path == "TokenferryConnector" and not find_spec("vllm"):
            assert path in found.__all__
            continue
        for part in path.split("."):
            fields = getattr(found, "__dataclass_fields__", {})
            found = fields[part] if part in fields else getattr(found, part)
        if arguments:
            assert_accepts_the_same_calls(found, arguments, name)


def test_its_commands_take_the_same_flags():
    tree = typer.main.get_command(cli._app(""))
    for line in lines("commands.txt"):
        command = tree
        for word in line.partition(" --")[0].split():
            command = command.commands[word]
        flags = {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)}
        assert {word for word in line.split() if word.startswith("-")} <= flags, line
