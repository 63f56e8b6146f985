"""Sets of moments, as sorted spans that do not touch. All times are microseconds."""

from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]


@dataclass(frozen=True)
class Spans:
    starts: Floats
    ends: Floats

    def __len__(self) -> int:
        return len(self.starts)

    def __sub__(self, other: "Spans") -> "Spans":
        rest = _merged(
            np.concatenate([[-np.inf], self.ends, other.starts]),
            np.concatenate([self.starts, [np.inf], other.ends]),
        )
        return Spans(rest.ends[:-1], rest.starts[1:])

    def __and__(self, other: "Spans") -> "Spans":
        return self - (self - other)

    @cached_property
    def _sums(self) -> Floats:
        return np.cumsum(self.ends - self.starts)

    def total(self) -> float:
        return float((self.ends - self.starts).sum())

    def before(self, moments: Floats) -> Floats:
        """How much of the set lies before each moment."""
        if not self:
            return np.zeros_like(moments)
        last = np.maximum(np.searchsorted(self.starts, moments) - 1, 0)
        ahead = np.clip(self.ends[last] - moments, 0, self.ends[last] - self.starts[last])
        return np.asarray(self._sums[last] - ahead)


def between(starts: Floats, ends: Floats) -> Spans:
    """Of spans in any order, which may overlap or be empty."""
    filled = ends > starts
    return _merged(starts[filled], ends[filled]) if filled.any() else union()


def union(*sets: Spans) -> Spans:
    filled = [spans for spans in sets if spans]
    if len(filled) < 2:
        return filled[0] if filled else Spans(np.empty(0), np.empty(0))
    return _merged(
        np.concatenate([spans.starts for spans in filled]),
        np.concatenate([spans.ends for spans in filled]),
    )


def _merged(starts: Floats, ends: Floats) -> Spans:
    """Sorts its arguments in place. A gap is where as many spans have ended as have started."""
    starts.sort()
    ends.sort()
    gaps = starts[1:] > ends[:-1]
    return Spans(starts[np.append(True, gaps)], ends[np.append(gaps, True)])


class SpanLog:
    """Spans as they are read, in any order, at 16 bytes each."""

    def __init__(self) -> None:
        self.starts = array("d")
        self.lengths = array("d")

    def __len__(self) -> int:
        return len(self.starts)

    def add(self, event: dict[str, Any]) -> float:
        """Returns the event's length."""
        start, length = float(event["ts"]), float(event["dur"])
        if not (-1e19 < start < 1e19 and 0 <= length < 1e19):
            raise ValueError("not a time")
        self.starts.append(start)
        self.lengths.append(length)
        return length

    def bounds(self) -> tuple[float, float]:
        starts = np.asarray(self.starts)
        return float(starts.min()), float((starts + np.asarray(self.lengths)).max())

    def spans(self, origin: float) -> Spans:
        """Since `origin`. Near a date, a double holds only quarters of a microsecond."""
        starts = np.asarray(self.starts) - origin
        ends = starts + np.asarray(self.lengths)
        return _merged(starts, ends) if self else Spans(starts, ends)
