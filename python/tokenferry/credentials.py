"""What ranks prove themselves to each other with."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from tokenferry import _native
from tokenferry._arguments import path, utf8
from tokenferry.errors import InvalidArgument


@dataclass(frozen=True)
class Credentials:
    """Paths of PEM files, which are read when a group is made, and whom this rank accepts."""

    certificate: str | os.PathLike[str]
    """This rank's certificate, followed by any intermediate ones."""
    key: str | os.PathLike[str]
    """Its private key, without a passphrase."""
    ca: str | os.PathLike[str]
    """The only authorities that are trusted."""
    allowed_names: Sequence[str]
    """A peer's certificate must have one of these DNS names. Wildcards match nothing."""

    def __post_init__(self) -> None:
        names: object = self.allowed_names
        if isinstance(names, str) or not isinstance(names, Sequence) or not names:
            raise InvalidArgument(
                f"Credentials: allowed_names must be a list of one or more names, got {names!r}"
            )
        object.__setattr__(self, "allowed_names", tuple(names))
        self._to_native()  # Checks the other types.

    def _to_native(self) -> _native.Credentials:
        return _native.Credentials(
            path("Credentials", "certificate", self.certificate),
            path("Credentials", "key", self.key),
            path("Credentials", "ca", self.ca),
            [utf8("Credentials", "each of allowed_names", name) for name in self.allowed_names],
        )
