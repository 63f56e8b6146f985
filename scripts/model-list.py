#!/usr/bin/env python
"""Runs every causal model of transformers with `StoredCache`, and prints docs/reference/models.md.

It fails if a model gives a wrong answer.
"""

import contextlib
import sys
import textwrap
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python/support"))

from causal_models import MODEL_TYPES, TOLERANCE, judge

INTRODUCTION = """\
# Models that `StoredCache` restores

Of the {total} causal model types of transformers {version}, {built} can be built tiny and run.
[`StoredCache`](../guides/stored_cache.md) serves {served} of them ({share:.0%}), refuses {refused}
with an error that gives the reason, and answers wrongly for {wrong}.

`scripts/model-list.py > docs/reference/models.md` writes this page. It builds each model with about
four layers of random FP32 weights on the CPU, and checks that the output depends on the context.
The model then answers a prompt, the next turn of that chat, that turn again, and a question on a
saved document. It is served if each restore ends at the expected chunk bound, and each logit is
within {tolerance:.1%} of a standard deviation of the stock model's. A windowed model runs with and
without `trim_windows`. The input is text alone, also for a model that takes images.
"""
SECTIONS = {
    "served": ("Served", "What the layers hold"),
    "refused": ("Refused", "Reason"),
    "wrong": ("Wrong", "Fault"),
    "not built": ("Not built tiny, and so not tested", "Error without `StoredCache`"),
}


def main() -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Some models print.
        verdicts = [judge(model_type) for model_type in MODEL_TYPES]
    counts = {result: sum(v.result == result for v in verdicts) for result in SECTIONS}
    built = len(verdicts) - counts.pop("not built")
    figures = {"total": len(verdicts), "built": built, "share": counts["served"] / built}
    text = INTRODUCTION.format(
        version=transformers.__version__, tolerance=TOLERANCE, **figures, **counts
    )
    print(
        "\n\n".join(textwrap.fill(part, 116, break_on_hyphens=False) for part in text.split("\n\n"))
    )
    for result, (title, column) in SECTIONS.items():
        rows: dict[str, list[str]] = {}
        for verdict in verdicts:
            if verdict.result == result:
                rows.setdefault(verdict.detail, []).append(f"`{verdict.model_type}`")
        if rows:
            print(f"\n## {title}\n\n| {column} | Model types |\n|---|---|")
        for detail, names in sorted(rows.items()):
            print(f"| {detail[0].upper()}{detail[1:]} | {', '.join(names)} |")
    return 1 if counts["wrong"] else 0


if __name__ == "__main__":
    sys.exit(main())
