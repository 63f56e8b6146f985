"""Reads the text with which an operator switches tokenferry on in vLLM or SGLang."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from tokenferry._text import path_text
from tokenferry.doctor.findings import Finding
from tokenferry.errors import InvalidArgument
from tokenferry.integrations._options import EngineOptions
from tokenferry.integrations.sglang._options import Options as SGLangOptions
from tokenferry.integrations.vllm._options import Options as VllmOptions
from tokenferry.planning.files import read_text, shown

_SUBJECT = "configuration"
_FLAGS = ("kv-transfer-config", "unified-cache-external-linker-config")
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_OPTIONS = {option.name for option in fields(VllmOptions)}


@dataclass
class Configuration:
    engine: str | None = None
    """None for bare options, which either engine may take."""
    stores: list[EngineOptions] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def read(given: str) -> dict[str, Any]:
    """JSON, or a file with JSON, or an engine's YAML file. No message quotes the text, which may
    have a password."""
    operation, text = "doctor: --config", given.strip()
    if not text.startswith(("{", "'{")):
        if "{" in text or "://" in text:
            raise InvalidArgument(f"{operation} must be a JSON object alone, or a file's name")
        operation += f" {path_text(Path(given))}"
        text = read_text(operation, Path(given), limit_kib=1024)
    value = _yaml(operation, text) if given.lower().endswith((".yaml", ".yml")) else text
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise InvalidArgument(
                f"{operation}: line {error.lineno}, column {error.colno} is not JSON"
                f" ({error.msg.lower()}); the engines take no comment, trailing comma or quotes"
                ' other than "'
            ) from None
        except (ValueError, RecursionError):
            raise InvalidArgument(f"{operation}: is nested too deeply, or too long") from None
    if not isinstance(value, dict):
        raise InvalidArgument(f"{operation}: must be an object, got a {type(value).__name__}")
    return value


def _yaml(operation: str, text: str) -> object:
    try:
        import yaml
    except ImportError:
        raise InvalidArgument(f"{operation}: needs the package pyyaml") from None
    try:
        table = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1} " if mark else ""
        raise InvalidArgument(f"{operation}: {where}is not valid YAML") from None
    for name, value in table.items() if isinstance(table, dict) else ():
        if str(name).replace("_", "-") in _FLAGS:
            # The engines hand it to their own flag as JSON.
            return value if isinstance(value, str) else json.dumps(value, default=str)
    raise InvalidArgument(f"{operation}: must have {' or '.join(_FLAGS)}")


def check(given: dict[str, Any]) -> Configuration:
    found = Configuration()
    if any(key.startswith("kv_") and key not in _OPTIONS for key in given):
        found.engine, problems = "vllm", _of_vllm(given, found)
    elif any(key.startswith("linker") for key in given):
        found.engine, problems = "sglang", _of_sglang(given, found)
    else:
        problems = _of_options(VllmOptions, "the options", given, found)
    found.findings = [Finding(_SUBJECT, "failed", problem) for problem in problems]
    if not found.findings:
        found.findings.append(Finding(_SUBJECT, "passed", "its names and values are valid"))
    return found


def _of_vllm(given: dict[str, Any], found: Configuration, outer: Any = None) -> Iterator[str]:
    name, extra = given.get("kv_connector"), given.get("kv_connector_extra_config", {})
    if (role := given.get("kv_role")) not in _ROLES:
        yield f"kv_role must be one of {', '.join(_ROLES)}, got {shown(role)}"
    if name == "MultiConnector" and outer is None:
        listed = extra.get("connectors") if isinstance(extra, dict) else None
        ours = [
            inner
            for inner in (listed if isinstance(listed, list) else ())
            if isinstance(inner, dict) and "tokenferry" in str(inner).lower()
        ]
        if not ours:
            yield "the connectors in kv_connector_extra_config must include TokenferryConnector"
        for inner in ours:
            yield from _of_vllm(inner, found, given)
        return
    yield from _expect(given, "kv_connector", "TokenferryConnector")
    yield from _expect(given, "kv_connector_module_path", "tokenferry.integrations.vllm")
    yield from _misplaced(given, "kv_connector_extra_config")
    yield from _of_options(VllmOptions, "kv_connector_extra_config", extra, found)
    waits = role != "kv_producer" and not (isinstance(extra, dict) and extra.get("layerwise"))
    if outer is not None and waits and outer.get("kv_load_failure_policy") != "recompute":
        yield 'under MultiConnector, the outer kv_load_failure_policy must be "recompute"'


def _of_sglang(given: dict[str, Any], found: Configuration) -> Iterator[str]:
    yield from _expect(given, "linker", "TokenferryLinker")
    yield from _expect(given, "linker_module_path", "tokenferry.integrations.sglang")
    yield from _misplaced(given, "linker_extra_config")
    if given.get("load_mode", "prefetch") != "prefetch":
        yield from _expect(given, "load_mode", "prefetch")
    extra = given.get("linker_extra_config", {})
    yield from _of_options(SGLangOptions, "linker_extra_config", extra, found)


def _expect(given: dict[str, Any], key: str, wanted: str) -> Iterator[str]:
    if given.get(key) != wanted:
        yield f'{key} must be "{wanted}", got {shown(given[key]) if key in given else "none"}'


def _misplaced(given: dict[str, Any], place: str) -> Iterator[str]:
    if names := sorted(_OPTIONS & given.keys()):
        yield f"{', '.join(names)} must be inside {place}"
    # A misspelt key would leave every option at its default.
    for key, value in given.items():
        if key != place and isinstance(value, dict) and _OPTIONS & value.keys():
            yield f"the options must be in {place}, got them in {shown(key)}"


def _of_options(
    kind: type[EngineOptions], place: str, given: object, found: Configuration
) -> Iterator[str]:
    if not isinstance(given, dict):
        yield f"{place} must be an object, got a {type(given).__name__}"
        return
    try:
        options = kind.parse(given)
        options.served().quotas_of_a_rank(kind.OPERATION, 1)
        found.stores.append(options)
    except InvalidArgument as error:
        yield str(error).removeprefix(f"{kind.OPERATION}: ")
