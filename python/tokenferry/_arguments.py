"""Checks the Python types of arguments. The engine checks their values."""

import contextlib
import operator
import os
import re
from decimal import Decimal
from typing import Any, TypeVar

from tokenferry.errors import InvalidArgument

T = TypeVar("T")

_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}


def typed(operation: str, name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidArgument(
            f"{operation}: {name} must be a {kind.__name__}, got {type(value).__name__}"
        )
    return value


def integer(operation: str, name: str, value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool) or number.bit_length() > 63:
        raise InvalidArgument(f"{operation}: {name} must be a 64-bit whole number, got {value!r}")
    return number


def utf8(operation: str, name: str, value: object) -> bytes:
    try:
        return typed(operation, name, value, str).encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"{operation}: {name} must be valid text, got {value!r}") from None


def path(operation: str, name: str, value: Any) -> bytes:
    with contextlib.suppress(TypeError, UnicodeEncodeError):
        if b"\0" not in (encoded := os.fsencode(value)):
            return encoded
    raise InvalidArgument(f"{operation}: {name} must be a path, got {value!r}")


def size(operation: str, name: str, value: int | str) -> int:
    """Bytes, from a number or from text such as "64GiB" or "1.5 GB"."""
    if isinstance(value, str):
        found = re.fullmatch(r"\s*(\d{1,20}(?:\.\d+)?)\s*([a-z]*)\s*", value.lower())
        if not found or found[2] not in _UNITS:
            raise InvalidArgument(
                f"{operation}: {name} must be a size such as '64GiB' or '500MB', got {value!r}"
            )
        value = int(Decimal(found[1]) * _UNITS[found[2]])
    return integer(operation, name, value)
