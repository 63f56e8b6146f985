"""`with` for the objects that have a `close`."""

from typing import Any, Self


class Closing:
    def __enter__(self) -> Self:
        return self

    def __exit__(self: Any, *exception: object) -> None:
        self.close()
