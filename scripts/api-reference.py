#!/usr/bin/env python3
"""Prints docs/reference/api.md, from the signatures and docstrings of each `__all__`.

It reads the source and imports nothing, so it needs neither a build nor vLLM."""

import ast
import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

ROOT = Path(__file__).parents[1] / "python"
PACKAGES = ["", ".integrations.transformers", ".integrations.deep_ep", ".integrations.vllm"]
# Their methods are another project's interface, and the page that is named describes them.
FOREIGN = dict.fromkeys(["Buffer", "Config", "EventHandle", "EventOverlap"], "deep_ep.md")
FOREIGN |= dict.fromkeys(["ElasticBuffer", "EPHandle"], "deep_ep.md")
FOREIGN["TokenferryConnector"] = "vllm.md"
# Calls return these, and users do not make them.
RETURNED = {"Alert", "Batch", "Handle", "Hit", "Observer", "SpreadExperts", "Transfer"}
HEAD = """# API reference

All that is public in Python, from its docstrings. The headers in `include/tokenferry/` are the
reference for C++."""

Definition = ast.ClassDef | ast.FunctionDef


def parse(module: str) -> ast.Module:
    path = ROOT / module.replace(".", "/")
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def exports(package: str) -> Iterator[Definition]:
    nodes = list(ast.walk(parse(package)))
    homes = {a.name: n.module for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names}
    assigned = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    for name in ast.literal_eval(assigned["__all__"]):
        body = parse(homes[name] or "").body
        yield next(n for n in body if isinstance(n, Definition) and n.name == name)


def signature(name: str, function: ast.FunctionDef) -> str:
    """Without annotations, which an editor shows, and without private arguments."""
    given = function.args
    for argument in ast.walk(given):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    public = [pair for pair in pairs if not pair[0].arg.startswith("_")]
    given.kwonlyargs, given.kw_defaults = [a for a, _ in public], [d for _, d in public]
    given.args = [argument for argument in given.args if argument.arg != "self"]
    return f"{name}({ast.unparse(given)})"


def code(text: str) -> str:
    return f"```python\n{textwrap.fill(text, 96, subsequent_indent='    ')}\n```"


def table(title: str, rows: list[tuple[str, str]]) -> str:
    cells = [
        f"| `{name}` | {' '.join(text.split()).replace('|', '&#124;')} |" for name, text in rows
    ]
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *cells])


def prose(node: Definition) -> Iterator[str]:
    text, _, arguments = (ast.get_docstring(node) or "").partition("\n\nArgs:\n")
    if text:
        yield text
    if arguments:
        yield table("Argument", re.findall(r"^    (\w+): (.*(?:\n {8}.*)*)", arguments, re.M))


def members(kind: ast.ClassDef) -> Iterator[str]:
    fields = []
    for node, after in pairwise([*kind.body, None]):
        if isinstance(node, ast.AnnAssign):
            told = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            fields.append((ast.unparse(node.target), told))
    methods = {n.name: n for n in kind.body if isinstance(n, ast.FunctionDef)}  # The last overload.
    for name, method in list(methods.items()):
        if "property" in map(ast.unparse, method.decorator_list):
            fields.append((name, ast.get_docstring(methods.pop(name)) or ""))
    if fields := [field for field in fields if not field[0].startswith("_")]:
        yield table("Attribute", fields)
    for name, method in methods.items():
        if not name.startswith("_"):
            yield f"#### `{kind.name}.{name}`"
            yield code(signature(name, method))
            yield from prose(method)


def describe(node: Definition) -> Iterator[str]:
    yield f"### `{node.name}`"
    if isinstance(node, ast.FunctionDef):
        yield code(signature(node.name, node))
        yield from prose(node)
        return
    if node.name in FOREIGN:
        yield f"See [{FOREIGN[node.name]}](../guides/{FOREIGN[node.name]})."
        return
    for method in node.body:
        made = isinstance(method, ast.FunctionDef) and method.name == "__init__"
        if made and node.name not in RETURNED:
            yield code(signature(node.name, method))
    if node.decorator_list and node.name not in RETURNED:  # A dataclass.
        fields = [field for field in node.body if isinstance(field, ast.AnnAssign)]
        shown = ["=".join(map(ast.unparse, filter(None, (f.target, f.value)))) for f in fields]
        yield code(f"{node.name}({', '.join(shown)})")
    yield from prose(node)
    yield from members(node)


def main() -> None:
    parts = [HEAD]
    for package in (f"tokenferry{name}" for name in PACKAGES):
        parts.append(f"## `{package}`")
        parts += [part for node in exports(package) for part in describe(node)]
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
