"""How `import deep_ep` finds tokenferry, in a program and in its workers."""

import os
import runpy
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from tokenferry import Error
from tokenferry.integrations import deep_ep as ours

LOOKUP = "import importlib.util as u; print(u.find_spec('deep_ep').origin)"


@pytest.fixture(autouse=True)
def another_deep_ep(monkeypatch, tmp_path):
    """Puts a rival on the path, and undoes whatever a test installs."""
    (tmp_path / "deep_ep.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    yield
    for name in ("deep_ep", "deep_ep.utils"):
        sys.modules.pop(name, None)


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True).strip()


def test_imports_find_it(tmp_path):
    ours.install()
    assert find_spec("deep_ep").origin == import_module("deep_ep").__file__
    ours.install()
    assert os.environ["PYTHONPATH"].split(os.pathsep) == [sys.path[0], str(tmp_path)]
    from deep_ep import Buffer, Config, ElasticBuffer, EPHandle
    from deep_ep.utils import EventHandle, EventOverlap

    assert (Buffer, Config) == (ours.Buffer, ours.Config)
    assert (ElasticBuffer, EPHandle) == (ours.ElasticBuffer, ours.EPHandle)
    assert (EventHandle, EventOverlap) == (ours.EventHandle, ours.EventOverlap)
    with pytest.raises(ImportError):  # So frameworks know not to use it.
        from deep_ep import HybridEPBuffer  # noqa: F401


def test_it_is_too_late_once_another_is_imported():
    import_module("deep_ep")
    with pytest.raises(Error, match="must come before deep_ep is imported"):
        ours.install()


def test_workers_find_it():
    ours.install()
    spawner = (
        "import multiprocessing as m\n"
        f"worker = m.get_context('spawn').Process(target=exec, args=[{LOOKUP!r}])\n"
        "worker.start(); worker.join()"
    )
    assert python("-c", LOOKUP) == python("-c", spawner) == find_spec("deep_ep").origin


def test_the_printed_folder_needs_no_call(capsys, monkeypatch):
    runpy.run_module(ours.__name__, run_name="__main__")
    monkeypatch.setenv("PYTHONPATH", capsys.readouterr().out.strip(), prepend=":")
    assert (
        python("-c", "import deep_ep; print(deep_ep.Buffer.__module__)") == ours.Buffer.__module__
    )
