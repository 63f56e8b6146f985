"""Whether the installed vLLM, SGLang and transformers fit their integrations."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from inspect import isabstract
from typing import Any

from tokenferry.doctor.findings import Finding

# The oldest and the newest release that the integration has run with.
TESTED = {"vllm": ("0.32", "0.32"), "sglang": ("1.0", "1.0"), "transformers": ("5.17", "5.27")}
_IMPORT_SECONDS = 300
_VERDICT = "tokenferry doctor: "


def check(
    versions: Mapping[str, str | None],
    engine: str | None,
    configuration: dict[str, Any] | None,
    step: Callable[[str], None] | None,
) -> Iterator[Finding]:
    """Only the `engine` that is configured can fail. Without `step` nothing is imported."""
    for name, (oldest, newest) in TESTED.items():
        if (version := versions[name]) is None:
            where = "is not installed in this Python environment"
            yield Finding(name, "failed" if name == engine else "skipped", where)
            continue
        if step is not None:
            step(f"Importing {name}")
            if problem := probe(name, configuration if name == engine else None):
                yield Finding(
                    name, "failed" if name == engine else "warning", f"{version}: {problem}"
                )
                continue
        done = "the integration imports" if step else "not imported, because of --quick"
        if _release(oldest) <= _release(version) <= _release(newest):
            yield Finding(name, "passed", f"{version} is a tested release; {done}")
        else:
            tested = oldest if oldest == newest else f"{oldest} to {newest}"
            yield Finding(name, "warning", f"{version} is not tested, only {tested}; {done}")


def probe(name: str, configuration: dict[str, Any] | None) -> str | None:
    """What is wrong, if anything. A framework's import may crash, so it has its own process."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, name],
            input=json.dumps(configuration),
            env=os.environ | {"HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_IMPORT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"its import took over {_IMPORT_SECONDS} s"
    if found := re.search(f"^{_VERDICT}(.*)", done.stdout, re.MULTILINE):
        return found[1] or None
    return f"its import ended the process with status {done.returncode}"


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _try(name: str, configuration: dict[str, Any] | None) -> str:
    """Does what the framework does before it loads a model."""
    integration = import_module(f"tokenferry.integrations.{name}")
    for kind in (getattr(integration, exported) for exported in integration.__all__):
        if isabstract(kind):
            return f"{kind.__name__} lacks {', '.join(sorted(kind.__abstractmethods__))}"
    if name == "sglang":
        import_module("tokenferry.integrations.sglang._linker").install_hooks(lambda: None)
    if name == "vllm":  # It does nothing unless its variable is set.
        import_module("tokenferry.integrations.vllm._experts").register()
    if name == "vllm" and configuration is not None:
        try:
            import_module("vllm.config").KVTransferConfig(**configuration)
        except ValueError as error:  # Pydantic's own text would quote the values.
            listed: list[Any] = getattr(error, "errors", list)()
            causes = (" ".join([*map(str, one["loc"]), one["msg"]]) for one in listed)
            return f"it refuses the configuration: {'; '.join(causes) or error}"
    return ""


if __name__ == "__main__":
    try:
        verdict = _try(sys.argv[1], json.load(sys.stdin))
    except Exception as error:  # Another release may raise anything.
        verdict = f"the integration does not import: {type(error).__name__}: {error}"
    print(f"\n{_VERDICT}{' '.join(verdict.split())[:600]}", flush=True)
