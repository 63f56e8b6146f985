"""What every reader does with a pipe, and with a file that would cost much time or memory."""

import gzip
import json
import os
import subprocess
import sys
import threading

import pytest
from in_process import answer, refusal
from paths import DATA
from report_traces import mark, span, write_profiled, write_recorded

from tokenferry import _native
from tokenferry.planning import files, json_records

KEYS = DATA / "keys-v2.txt"


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("balance {} --ranks 2", "holds none"),
        ("replay {}", "holds no requests"),
        ("plan --ranks 2 --platform {}", "ranks_per_host must be given"),
        ("keys show {}", "is empty"),
    ],
)
def test_a_pipe_that_nothing_writes_is_empty(pipe, monkeypatch, line, words):
    monkeypatch.setattr(files, "_WRITER_PATIENCE_MS", 1)
    assert words in refusal(*line.format(pipe).split())


def test_an_audit_log_cannot_be_a_pipe(pipe):
    # In a process of its own, since no signal would end a wait in the engine.
    command = [sys.executable, "-m", "tokenferry", "audit", "verify", pipe, "--key-file", KEYS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, "as a file" in done.stderr) == (1, True)


def test_a_writer_may_be_slower_than_the_wait_for_one(pipe, monkeypatch):
    monkeypatch.setattr(files, "_WRITER_PATIENCE_MS", 1)
    writer = os.open(pipe, os.O_RDWR)
    with files.open_file(pipe) as file:
        later = threading.Timer(0.05, lambda: (os.write(writer, b"[3, 1]"), os.close(writer)))
        later.start()
        assert file.read() == b"[3, 1]"
    later.join()


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (b'[{"a": "[[[{{{:::,,,"}, {"a": "\\"[\\\\"}, [1, 2, 3], 1, 2, 3, 4, 5]', ""),
        (b'{"a": 1, "b": 2, "c": 3, "d": 4, "e": [[1, 2, 3], [1, 2, 3]]}', ""),
        (b'["' + b"x" * 301, "a string of over 300 bytes"),
        (b'{"' + b"x" * 257 + b'" : 1', "a key of over 256 bytes"),
        (b"[" + b"1" * 513, "a number of over 512 digits"),
        (b"[[1, 2, 3, 4]]", "a record of over 3 values"),
        (b'{"e": [{"a": {"b": []}}]}', "a record of over 4 lists, objects and keys"),
        (b"[[" + b" " * 400, "a record of over 400 bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_limits_hold_wherever_the_text_is_cut(text, problem):
    whole, bytewise = (_native.JsonLimits(2, 300, 400, 3, 4) for _ in range(2))
    within = whole.feed(text)
    assert sum(bytewise.feed(text[i : i + 1]) for i in range(len(text))) == within
    assert (whole.problem, bytewise.problem, within < len(text)) == (
        problem,
        problem,
        bool(problem),
    )


def test_a_list_of_requests_is_limited_by_the_request(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "_MOST_MEMBERS", 10)
    request, path = {"input_length": 512, "hash_ids": [1]}, tmp_path / "trace"
    path.write_text(json.dumps([request] * 20))
    assert answer("replay", path, "--json")["requests"] == 20
    path.write_text("\n" + json.dumps(request | {"ignored": [{}] * 10}))
    assert "line 2 has a record of over 10 lists, objects and keys" in refusal("replay", path)
    monkeypatch.setattr(json_records, "MOST_RECORDS", 5)
    path.write_text("[]" * 6)
    assert "at most 5 records" in refusal("replay", path)


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        (b"[" * 100_000, "nested too deeply"),
        (b'"' + b"x" * (2 << 20), "a string of over"),
        (b'{"x": [' + b"[],  " * (1 << 20), "a record of over"),
    ],
    ids=["nesting", "string", "event"],
)
def test_a_report_ends_at_an_event_past_a_limit(tmp_path, tail, words):
    path = tmp_path / "trace"
    path.write_bytes(gzip.compress(b'{"other": [' + tail, 1))
    assert words in refusal("report", path)
    event = json.dumps(span("kernel", "gemm", 0, 5)).encode()
    path.write_bytes(gzip.compress(b'{"traceEvents": [' + event + b"," + tail, 1))
    figures = answer("report", path, "--json")
    assert (figures["seconds"], figures["ranks"][0]["complete"]) == (5e-6, False)
    assert words in figures["notes"][0]


def test_a_trace_with_too_many_names_is_refused(tmp_path):
    path, many = tmp_path / "trace.json", range(4097)
    write_profiled(path, [span("kernel", f"all_to_all_v{n}", n, 1) for n in many])
    assert "more than 4,096 kinds of communication" in refusal("report", path)
    write_profiled(path, [span("kernel", "gemm", 0, 1, pid=n) for n in many])
    assert "more than 64 devices" in refusal("report", path)
    write_recorded(path, [mark("group", "leave", 0, group=n) for n in many], 10)
    assert "more than 4,096 groups" in refusal("report", path)
