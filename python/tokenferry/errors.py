"""What tokenferry raises. A message names the operation, the rule and the value."""

from collections.abc import Iterable


class Error(Exception):
    """The base of all that tokenferry raises."""


class InvalidArgument(Error, ValueError):
    """The call was refused. It moved no data, and the object stays usable."""


class PeerLost(Error):
    """A rank exited, left or did not answer in time. This ends the group.

    `ranks` lists who is gone, by rank in the group; it is empty where that cannot be known.
    """

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class IntegrityError(Error):
    """Data is not what was written.

    `pages` lists the ids that a load could not restore. They hold zeros in the layers that failed.
    `group_pages` has the same ids in a list for each layer group.
    """

    def __init__(
        self, message: str, pages: Iterable[int] = (), group_pages: Iterable[Iterable[int]] = ()
    ) -> None:
        super().__init__(message)
        self.pages = list(pages)
        self.group_pages = [list(own) for own in group_pages]


class AccessDenied(Error):
    """The caller may not touch what it asked for."""
