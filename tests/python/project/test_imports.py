"""The Python package's imports point one way, also those in functions and for type checkers."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest
from paths import ROOT


def imports_under(folder):
    """For each module, the other modules under `folder` that it imports."""
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__"): file
        for file in folder.rglob("*.py")
    }

    def imported(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file} must import by absolute names"
                for name in (f"{node.module}.{alias.name}" for alias in node.names):
                    yield name if name in files or name.endswith("._native") else node.module

    return {module: {*imported(file)} & files.keys() for module, file in files.items()}


MODULES = imports_under(ROOT / "python")


def folder_imports():
    """The same for the package's top-level folders and modules."""
    graph = {}
    for module, others in MODULES.items():
        own, *theirs = (".".join(name.split(".")[:2]) for name in (module, *others))
        graph.setdefault(own, set()).update(set(theirs) - {own})
    return graph


def test_no_module_is_in_an_import_cycle():
    assert len(list(TopologicalSorter(MODULES).static_order())) > 100


def test_no_folder_is_in_an_import_cycle():
    assert "tokenferry.kv" in TopologicalSorter(folder_imports()).static_order()


def test_the_two_halves_are_apart_and_only_the_entry_point_imports_the_commands():
    graph = folder_imports()
    assert "tokenferry.kv" not in graph["tokenferry.experts"]
    assert "tokenferry.experts" not in graph["tokenferry.kv"]
    assert [name for name in graph if "tokenferry.cli" in graph[name]] == ["tokenferry.__main__"]


def test_a_cycle_through_a_late_import_is_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p/a.py").write_text("from p import b")
    (tmp_path / "p/b.py").write_text("def late():\n    from p.a import name")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_under(tmp_path)).prepare()
