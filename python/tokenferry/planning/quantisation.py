"""The bytes that a quantised checkpoint takes for a matrix, with its scales and zero points."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import ceil
from typing import Any

from tokenferry.planning.files import shown

_Size = Callable[[int, int], float]
"""From the numbers of outputs and of inputs."""

_KNOWN = "fp8, mxfp4, awq, gptq, compressed-tensors or modelopt"
# Checkpoints and transformers put these in front of a multimodal model's layers in several ways.
_PREFIXES = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_OUTER = re.compile(r"^(?:model\.|language_model\.)+")


class Exemptions:
    """The modules that are not quantised. A list may name thousands, so most are looked up."""

    def __init__(self, names: Sequence[str] = (), patterns: Sequence[str] = ()) -> None:
        """A name is a module's or its parent's, from any of the dots on, and * in it is any text.
        A pattern is a regular expression that matches the start of a module's name."""
        self._names = {_OUTER.sub("", name.strip(".")) for name in names if "*" not in name}
        globs = [re.escape(name).replace(r"\*", ".*") for name in names if "*" in name]
        patterns = [*patterns, *(rf"(?:.*\.)?{glob}(?:\.|$)" for glob in globs)]
        self._patterns = [re.compile(pattern) for pattern in patterns]

    def of_experts(self) -> set[str]:
        """Those that speak of routed experts."""
        every = {*self._names, *(pattern.pattern for pattern in self._patterns)}
        return {one for one in every if re.search("(?<!shared_)experts", one)}

    def matching(self, *modules: str) -> set[str]:
        """The modules' names start with "layers."."""
        runs = {
            ".".join(words[first:end])
            for words in (module.split(".") for module in modules)
            for first, end in combinations(range(len(words) + 1), 2)
        }
        spelt = [prefix + module for module in modules for prefix in _PREFIXES]
        return (runs & self._names) | {
            p.pattern for p in self._patterns if any(map(p.match, spelt))
        }


@dataclass(frozen=True)
class Scheme:
    name: str
    size: _Size
    exempt: Exemptions
    experts_only: bool = False


def scheme_of(table: dict[str, Any]) -> Scheme | None:
    """Raises ValueError for what it cannot size."""
    text = table.get("text_config")
    given = table.get("quantization_config") or table.get("compression_config")
    given = given or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not given:
        if key := next((key for key in ("quantization", "quantize") if table.get(key)), None):
            raise ValueError(f"its {key} {shown(table[key])} is not known, only {_KNOWN}")
        return None
    named = None
    if isinstance(given, dict):  # ModelOpt's earlier releases name no method.
        named = given.get("quant_method", "modelopt" if "quant_algo" in given else None)
    if (method := str(named).lower()) not in _METHODS:
        raise ValueError(f"quant_method must be {_KNOWN}, got {shown(named)}")
    try:
        return _METHODS[method](given)
    except (LookupError, TypeError, AttributeError, re.error) as error:
        raise ValueError(
            f"its {method} quantization_config has a missing or unknown value: {error}"
        ) from None


def _count(name: str, value: object) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"quantization_config: {name} must be a positive integer, got {value!r}")
    return value


def _grouped(bits: int, group: object, group_bytes: float, input_bytes: int = 0) -> _Size:
    """A `group` of -1 or None is a whole row."""
    width = None if group in (-1, None) else _count("group_size", group)
    return lambda outputs, inputs: (
        outputs * (inputs * bits / 8 + ceil(inputs / (width or inputs)) * group_bytes)
        + inputs * input_bytes
    )


def _blocked(bits: int, block: Any, scale_bytes: int) -> _Size:
    """Without a `block`, the matrix has one scale."""
    rows, columns = (_count("a block's size", n) for n in block) if block else (2**62, 2**62)
    return lambda outputs, inputs: (
        outputs * inputs * bits / 8 + ceil(outputs / rows) * ceil(inputs / columns) * scale_bytes
    )


def _listed(given: dict[str, Any], *keys: str) -> list[str]:
    lists = [given.get(key) or [] for key in keys]
    if not all(isinstance(names, list) for names in lists):
        raise ValueError(f"quantization_config: {' and '.join(keys)} must be lists")
    return [name for names in lists for name in names]


def _fp8(given: dict[str, Any]) -> Scheme:
    exempt = Exemptions(_listed(given, "modules_to_not_convert", "ignored_layers"))
    return Scheme("fp8", _blocked(8, given.get("weight_block_size"), 4), exempt)


def _mxfp4(given: dict[str, Any]) -> Scheme:
    exempt = Exemptions(_listed(given, "modules_to_not_convert"))
    return Scheme("mxfp4", _grouped(4, 32, 1), exempt, experts_only=True)


def _awq(given: dict[str, Any]) -> Scheme:
    bits = _count("bits", given["bits"])
    size = _grouped(bits, given["group_size"], 2 + bits / 8 * given.get("zero_point", True))
    return Scheme(f"awq, {bits} bits", size, Exemptions(_listed(given, "modules_to_not_convert")))


def _gptq(given: dict[str, Any]) -> Scheme:
    bits, rules = _count("bits", given["bits"]), list(given.get("dynamic") or {})
    if given.get("modules_in_block_to_quantize") or not all(r.startswith("-:") for r in rules):
        raise ValueError("its gptq quantization_config has settings for single modules")
    exempt = Exemptions(_listed(given, "modules_to_not_convert"), [rule[2:] for rule in rules])
    return Scheme(
        f"gptq, {bits} bits", _grouped(bits, given["group_size"], 2 + bits / 8, 4), exempt
    )


def _compressed_tensors(given: dict[str, Any]) -> Scheme:
    groups = list(given["config_groups"].values())
    sparse = (given.get("sparsity_config") or {}).get("format", "dense") != "dense"
    if len(groups) != 1 or groups[0]["targets"] != ["Linear"] or sparse:
        raise ValueError("its compressed-tensors must have one dense group, whose target is Linear")
    weights = groups[0]["weights"]
    bits, strategy = _count("num_bits", weights["num_bits"]), weights["strategy"]
    scale = 1 if (weights["type"], bits) == ("float", 4) else 2
    extra = scale + bits / 8 * (not weights.get("symmetric", True))
    sizes: dict[str, Callable[[], _Size]] = {
        "tensor": lambda: _blocked(bits, None, scale),
        "block": lambda: _blocked(bits, weights["block_structure"], scale),
        "channel": lambda: _grouped(bits, None, extra),
        "group": lambda: _grouped(bits, weights["group_size"], extra),
        "tensor_group": lambda: _grouped(bits, weights["group_size"], extra),
    }
    ignored = _listed(given, "ignore")
    names = [name for name in ignored if not name.startswith("re:")]
    exempt = Exemptions(names, [name[3:] for name in ignored if name.startswith("re:")])
    return Scheme(f"compressed-tensors, {bits} bits", sizes[strategy](), exempt)


def _modelopt(given: dict[str, Any]) -> Scheme:
    given = given.get("quantization") or given
    algorithm = given["quant_algo"]
    sizes = {"FP8": _blocked(8, None, 4), "NVFP4": _grouped(4, given.get("group_size") or 16, 1)}
    exempt = Exemptions(_listed(given, "exclude_modules", "ignore"))
    return Scheme(f"modelopt, {algorithm}", sizes[algorithm], exempt)


_METHODS = {
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "awq": _awq,
    "gptq": _gptq,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
