"""`tokenferry replay`, and the eviction that it predicts."""

import gzip
import json
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from in_process import answer

from tokenferry import KVStore, _native
from tokenferry.planning import requests

# The last block of the first request is not whole, so only the third request stores it.
REQUESTS = [
    {"timestamp": 0, "input_length": 1100, "hash_ids": [0, 1, 2]},
    {"timestamp": 1, "input_length": 1024, "hash_ids": [0, 3]},
    {"timestamp": 2, "input_length": 1536, "hash_ids": [0, 1, 2]},
]
LINES = "".join(json.dumps(request) + "\n" for request in REQUESTS)


@pytest.fixture
def replay(tmp_path):
    def run(content, *options):
        path = tmp_path / "trace"
        if content is not None:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return answer("replay", path, *options)

    return run


def conversations(count):
    """Prompts of blocks. Some conversations go on for many turns, and most end after one."""
    rng = random.Random(1)
    turns = []
    for start in range(count):
        prompt, time = [-1] + [start] * rng.randint(2, 12), start
        turns.append((time, prompt))
        while rng.random() < (0.2 if time == start else 0.75):
            prompt, time = [*prompt, start], time + rng.uniform(10, 60)
            turns.append((time, prompt))
    return [prompt for _, prompt in sorted(turns)]


def test_hits_and_time_for_capacities_in_tokens_and_bytes(replay):
    options = "--capacity 1.5MiB --capacity 1.1k --kv-bytes 1024 --prefill-rate 256"
    report = replay(LINES, *options.split(), "--restore-rate", "1024", "--json")
    assert (report["requests"], report["tokens"], report["distinct_tokens"]) == (3, 3584, 2048)
    small, large = report["capacities"]
    assert (small["capacity_tokens"], large["capacity_bytes"]) == (1024, 1536 * 1024)
    for policy in ("tokenferry", "lru"):
        assert small[policy]["hit_tokens"] == 1024
        assert large[policy] == {
            "hit_tokens": 1536,
            "hit_share": 3 / 7,
            "modelled_seconds_saved": 4.5,
        }


def test_a_store_gets_the_hits_that_replay_predicts_and_more_than_lru(replay):
    prompts = conversations(1500)
    trace = json.dumps([{"input_length": 4 * len(ids), "hash_ids": ids} for ids in prompts])
    (row,) = replay(trace, "--block-tokens", "4", "--capacity", "800", "--json")["capacities"]
    assert row["tokenferry"]["hit_tokens"] > 1.2 * row["lru"]["hit_tokens"]

    pages = [torch.zeros(64, 4, 8) for _ in range(2)]
    room = 200 * 2 * (96 + 4 * 8 * 4)
    with KVStore(pages, model="m", page_tokens=4, chunk_tokens=4, capacity=room) as store:
        for ids in prompts:
            tokens = np.repeat(ids, 4) + 1
            with store.lookup(tokens):
                store.save(tokens, range(64)).wait()
        stats = store.stats()
    assert (stats["chunks"], stats["hit_tokens"]) == (200, row["tokenferry"]["hit_tokens"])


def test_table_and_picture_reach_room_for_everything(replay, tmp_path):
    printed = replay(LINES, "--kv-bytes", "1024", "--plot", str(tmp_path / "hits.svg"))
    assert "2,048 2.0 MiB 42.9% 42.9%" in " ".join(printed.split())
    assert "modelled" in printed
    assert "seconds saved, modelled" in (tmp_path / "hits.svg").read_text()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
        LINES.rstrip(),
        json.dumps(REQUESTS, indent=2),
        gzip.compress(LINES.encode(), mtime=0),
        json.dumps([REQUESTS[i] for i in (2, 0, 1)]),
        json.dumps([one | {"hash_ids": [f"h{i}" for i in one["hash_ids"]]} for one in REQUESTS]),
        json.dumps([one | {"hash_ids": [i << 64 for i in one["hash_ids"]]} for one in REQUESTS]),
        json.dumps([one | {"hash_ids": [float(i) for i in one["hash_ids"]]} for one in REQUESTS]),
        json.dumps({"requests": REQUESTS}),
    ],
    ids=["windows", "unended", "list", "gzip", "unsorted", "text", "wide", "floats", "wrapped"],
)
def test_a_trace_saved_another_way_gives_the_same_result(replay, content):
    assert replay(content, "--json") == replay(LINES, "--json")


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, "", "cannot be read: No such file"),
        ("\n", "", "holds no requests"),
        ("Monday's requests\n" + LINES, "", "line 1 is not JSON"),
        (LINES[:-9], "", "line 3 is not JSON"),
        (LINES.encode("utf-16"), "", "not UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-9], "", "damaged gzip"),
        ("[" * 100_000, "", "nested too deeply"),
        (LINES + "{}", "", 'line 4: a request must be an object with "hash_ids"'),
        ('[{"hash_ids": [1.5]}]', "", "request 1 of the list at line 1: hash_ids must be"),
        ('{"hash_ids": [1, null]}', "", "integers or strings, got None"),
        ('{"hash_ids": "1 2"}', "", "hash_ids must be a list"),
        ('{"hash_ids": [1]}', "", "input_length must be"),
        (LINES.replace(": 2,", ': "noon",'), "", "line 3: timestamp must be a number"),
        ('{"hash_ids": [1], "input_length": 5}', "", "no prompt with a whole block"),
        (LINES, "--block-tokens 16", "line 1: 3 hash_ids do not fit"),
        ('{"hash_ids": [1e17]}', "", "integers or strings, got 1e+17"),
        ('{"requests": [{"hash_ids": [], "in": -1}]}', "", "item 1 of requests: in must be"),
        ('{"block_size": 64, "requests": []}', "--block-tokens 16", "block_size must be 16"),
        ('{"hash_id_scope": "all", "requests": []}', "", "hash_id_scope must be"),
        (LINES, "--capacity 1GiB", "needs --kv-bytes"),
        (LINES, "--capacity 3,000", "--capacity must be tokens such as"),
        (LINES, "--capacity 511", "must hold a block"),
        (LINES, "--plot hits.txt", "--plot must end in"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_with_its_cause(replay, content, options, cause):
    assert cause in replay(content, *options.split())


def conversation(scope):
    """A sub-agent starts at 10, so its request comes between the two of its parent."""

    def turn(time, ids):
        return {"t": time, "type": "n", "in": 64 * len(ids) + 9, "out": 20, "hash_ids": ids}

    agent = {"t": 10, "type": "subagent", "requests": [turn(0, [1, 7, 8])]}
    turns = [turn(5, [1, 2]), turn(20, [1, 2, 3, 4]), agent]
    return {"block_size": 64, "hash_id_scope": scope, "requests": turns}


@pytest.mark.parametrize(("scope", "hits"), [("per_context", 4), ("local", 6), ("global", 12)])
def test_conversations_share_blocks_within_their_scope(tmp_path, scope, hits):
    for name in ("a.json", "b.json"):
        (tmp_path / name).write_text(json.dumps(conversation(scope)))
    report = answer("replay", tmp_path, "--capacity", "1M", "--json")
    assert report["capacities"][0]["tokenferry"]["hit_tokens"] == 64 * hits
    assert answer("replay", *tmp_path.iterdir(), "--capacity", "1M", "--json") == report
    assert requests.read_requests([tmp_path]).lengths == [2, 2, 3, 3, 4, 4]


def test_input_past_a_limit_is_refused(replay, monkeypatch):
    monkeypatch.setattr(requests, "MOST_MIB", 1)
    assert "at most 1 MiB" in replay(gzip.compress(b" " * 2**21))
    monkeypatch.setattr(_native, "MAX_REPLAYED_CHUNKS", 6)
    assert "at most 6 blocks" in replay(LINES)
    monkeypatch.setattr(requests, "_MOST_PROMPT_BLOCKS", 2)
    assert "line 1: a prompt must have at most 2 blocks" in replay(LINES)


def test_it_runs_without_pytorch(tmp_path):
    (tmp_path / "trace").write_text(LINES)
    program = "import sys; sys.modules['torch'] = None; from tokenferry import cli; cli.main()"
    command = [sys.executable, "-c", program, "replay", tmp_path / "trace", "--json"]
    assert json.loads(subprocess.check_output(command))["requests"] == 3
