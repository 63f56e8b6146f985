"""What becomes of a parent's objects in a forked child, which lacks their threads."""

import ctypes
from typing import Any

from tokenferry.errors import InvalidArgument


def _refuse_attribute(self: object, name: str) -> Any:
    if name == "close":  # A child may leave a `with` block that its parent has entered.
        return lambda: None
    if name.startswith("__"):
        return object.__getattribute__(self, name)
    kind = type(self).__name__
    raise InvalidArgument(
        f"{kind if name.startswith('_') else name}: this {kind} belongs to the parent process,"
        " and a forked child cannot use it; make a new one in the child"
    )


def disown(inherited: object, kind: str) -> None:
    """In a new child, makes every use of `inherited` but `close` raise, under the name `kind`.

    It is never freed, since its destructors would wait for threads that the child does not have.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))
    members = {"__slots__": (), "__getattribute__": _refuse_attribute}
    inherited.__class__ = type(kind, (type(inherited),), members)
