"""Steps that succeed on all ranks, or fail on all with the same message."""

import json
from collections.abc import Callable
from typing import Any

from tokenferry.errors import Error, PeerLost
from tokenferry.experts._ranks import Ranks


class Together:
    """Waits up to the process group's timeout, since some ranks read and write more slowly."""

    def __init__(self, operation: str, ranks: Ranks | None) -> None:
        """None is this rank alone."""
        self._operation = operation
        self._ranks = ranks
        self._failed = False
        self.rank = ranks.rank if ranks else 0

    def run(self, step: Callable[[], Any]) -> list[Any]:
        """Every rank's result of `step`, which JSON must be able to hold. Steps may nest."""
        try:
            result = step()
        except Exception as error:
            if self._failed:
                raise
            cause = str(error).strip() or type(error).__name__
            self._share(None, cause.removeprefix(f"{self._operation}: "))
            if isinstance(error, Error):
                raise
            raise Error(f"{self._operation}: {cause}") from error
        results, failures = zip(*self._share(result, None), strict=True)
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise Error(f"{self._operation}: on rank {rank}, {failure}")
        return list(results)

    def _share(self, result: Any, failure: str | None) -> list[Any]:
        mine = json.dumps([result, failure]).encode()
        gather = self._ranks.gather if self._ranks else bytes
        self._failed = True
        try:
            longest = max(map(int, gather(b"%20d " % len(mine)).split()))
            joined = gather(mine.ljust(longest))
        except PeerLost as error:
            if failure is not None:
                return []  # This rank's own failure says more.
            cause = str(error).removeprefix("ExpertGroup: ")
            raise PeerLost(f"{self._operation}: {cause}", error.ranks) from error
        shared = [json.loads(joined[at : at + longest]) for at in range(0, len(joined), longest)]
        self._failed = any(failure is not None for _, failure in shared)
        return shared
