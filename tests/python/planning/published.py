"""The cost model beside published figures. Run it to print the table in the manual.

All are at H 7168, with 256 experts, an 8-bit dispatch and a BF16 combine. A rate is turned into a
time with the bytes that its source's test script counts.
"""

from typing import NamedTuple

import numpy as np

from tokenferry import _native
from tokenferry.planning import topology
from tokenferry.planning.placement import fill_hosts

HIDDEN, EXPERTS = 7168, 256
BF16, FP8 = 2 * HIDDEN, HIDDEN + HIDDEN // 32

# Setting: {ranks: (dispatch, combine)}. Of a published range, the middle.
FIGURES = {
    ("h800", "µs"): {
        8: (77, 114), 16: (118, 195), 32: (155, 273), 64: (173, 314), 128: (192, 369),
        256: (194, 360),
    },
    ("ascend-910a3", "µs"): {8: (132, 126), 16: (139, 135), 32: (153, 151)},
    ("h800", "GB/s"): {8: (153, 158), 16: (43, 43), 32: (58, 57), 64: (51, 50)},
    ("ascend-910a3", "GB/s"): {
        8: (146, 125), 16: (107, 103), 32: (102, 95), 64: (81, 91), 128: (57, 81),
    },
    ("h20", "GB/s"): {8: (327, 333), 16: (18, 23)},
    ("ascend-950", "GB/s"): {
        8: (374, 346), 16: (350, 340), 32: (337.5, 322), 64: (325, 296), 128: (316.5, 275),
    },
}  # fmt: skip


class Comparison(NamedTuple):
    platform: str
    unit: str
    ranks: int
    published: tuple[float, float]
    modelled: tuple[float, float]

    @property
    def errors(self):
        return [
            ours / theirs - 1 for ours, theirs in zip(self.modelled, self.published, strict=True)
        ]


def parts_reached(parts, top_k, groups=1, top_groups=1):
    """Of equal parts of the experts, how many a token reaches when random scores route it."""
    scores = np.random.default_rng(0).random((2000, groups, EXPERTS // groups))
    best = scores.max(-1, keepdims=True)
    scores *= best >= np.sort(best, 1)[:, [-top_groups]]
    ids = np.argpartition(-scores.reshape(-1, EXPERTS), top_k)[:, :top_k]
    return 1 + np.count_nonzero(np.diff(np.sort(ids // (EXPERTS // parts))), axis=1).mean()


def model(platform, hosts, tokens, routing, algorithm="direct", per_expert=False):
    found = _native.estimate(
        topology.bind(topology.describe(platform)),
        hosts,
        _native.Workload(
            tokens, HIDDEN, _native.Routing(EXPERTS, *routing), 1, 2, per_expert, per_expert
        ),
        _native.Algorithm[algorithm],
    )
    return np.array([found.dispatch.us, found.combine.us])


def modelled(platform, unit, ranks, per_expert=True):
    hosts = fill_hosts("plan", ranks, topology.describe(platform)["ranks_per_host"])
    if unit == "µs":
        # Both sources' low-latency kernels send a row for each (token, expert).
        return model(platform, hosts, 128, [8], per_expert=per_expert)
    if platform == "ascend-910a3":
        # A row for each (token, expert), local ones too, counted as BF16 in both directions.
        return 4096 * 8 * BF16 / model(platform, hosts, 4096, [8], per_expert=True) / 1e3
    if platform == "ascend-950":
        # A row for each (token, rank), local ones too. A host of one rank uses only the Clos.
        counted = 16384 * parts_reached(ranks, 6) * np.array([FP8 + 6 * 12, BF16])
        return counted / model(platform, [1] * ranks, 16384, [6]) / 1e3
    # DeepEP: a group for each host, and a row for each (token, host), its own too. On one host, a
    # row for each (token, rank).
    routing = [8, len(hosts), min(len(hosts), 4)]
    rows = parts_reached(len(hosts) if len(hosts) > 1 else ranks, *routing)
    return (
        4096 * rows * np.array([FP8, BF16]) / model(platform, hosts, 4096, routing, "relay") / 1e3
    )


def comparisons(per_expert=True):
    return [
        Comparison(platform, unit, ranks, pair, tuple(modelled(platform, unit, ranks, per_expert)))
        for (platform, unit), figures in FIGURES.items()
        for ranks, pair in figures.items()
    ]


if __name__ == "__main__":
    for row, merged in zip(comparisons(), comparisons(per_expert=False), strict=True):
        cells = [
            f"`{row.platform}`, {row.unit}",
            str(row.ranks),
            *(" / ".join(f"{v:.0f}" for v in pair) for pair in (row.published, row.modelled)),
            " / ".join(f"{error:+.0%}" for error in row.errors),
            " / ".join(f"{error:+.0%}" for error in merged.errors) * (row.unit == "µs"),
        ]
        print(f"| {' | '.join(cells)} |")
