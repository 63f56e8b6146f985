"""What a check of an operator's set-up says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    subject: str
    result: Literal["passed", "warning", "failed", "skipped"]
    detail: str
