"""`tokenferry report` on broken files and odd names, and its picture."""

import codecs
import gzip
import json
import os
import random
import subprocess
import sys
from xml.etree import ElementTree

import matplotlib
import pytest
from report_traces import (
    mark,
    printed,
    refusal,
    report,
    span,
    write_profiled,
    write_ranks,
    write_recorded,
)

from tokenferry.report import advice, loading, summary
from tokenferry.report.events import NotATrace

ODD = '"[bold]$\\frac$<b>\n\x1b[2J\u202e'


@pytest.fixture
def trace(tmp_path):
    return write_ranks(tmp_path, lambda call, rank: 0, slots=[1, 2, 3, 4]) / "run.rank0.json"


def figures_of(path):
    figures = summary.summarise(loading.load([path], lambda step: None), None)
    advice.advise(figures)
    return figures


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_trace_cut_anywhere_reports_the_events_that_it_has(trace, pack):
    whole, counts = pack(trace.read_bytes()), []
    for size in range(len(whole) * 2 // 3, len(whole) - 10, len(whole) // 150):
        trace.write_bytes(whole[:size])
        figures = figures_of(trace)
        assert not figures.ranks[0].complete
        assert any("run.rank0.json is cut short" in note for note in figures.notes)
        assert 0.09 < figures.time["all"].exposed_share < 0.2
        counts.append(sum(cause.count for cause in figures.causes))
    assert counts == sorted(counts)
    assert counts[0] < counts[-1] <= 20


def test_ranks_are_compared_beyond_the_end_of_one_that_is_cut_short(tmp_path):
    cut = write_ranks(tmp_path, lambda call, rank: 300 * (rank == 1)) / "run.rank3.json"
    cut.write_bytes(cut.read_bytes().partition(b'"call": 7')[0] + bytes(4096))
    figures = report(tmp_path)
    late = figures["waiting"]["straggler"]
    assert (late["rank"], late["calls"]) == ("1", 10)
    assert late["caused_seconds"] == pytest.approx(0.003)
    assert "run.rank3.json is damaged" in figures["notes"][0]


def test_waiting_still_counts_after_the_late_ranks_trace_ends(tmp_path):
    cut = write_ranks(tmp_path, lambda call, rank: 400 * rank, hosts=[[0, 1]]) / "run.rank1.json"
    cut.write_bytes(cut.read_bytes().partition(b'"call": 3')[0])
    figures = report(tmp_path)
    assert figures["waiting"]["ranks"][0]["waited_seconds"] == pytest.approx(0.004)
    assert figures["waiting"]["straggler"]["caused_share"] == pytest.approx(0.08)
    assert figures["next"][0]["topic"] == "waiting"


def test_a_profiler_trace_that_is_cut_short_warns_of_gaps(tmp_path):
    path = write_profiled(tmp_path / "t.json", [span("kernel", "k", ts, 5) for ts in (0, 5, 10)])
    path.write_bytes(path.read_bytes()[:-30])
    figures = report(path)
    assert figures["seconds"] == 10e-6
    assert "any figure may lack some" in figures["notes"][0]


def test_gzip_a_byte_order_mark_and_a_repeated_name_change_nothing(trace):
    expected = report(trace)
    assert report(trace, trace) == expected
    trace.write_bytes(gzip.compress(codecs.BOM_UTF8 + trace.read_bytes()))
    assert report(trace) == expected


def test_a_copy_of_a_trace_counts_once(trace, tmp_path):
    expected = report(tmp_path)
    (tmp_path / "run.rank0.json.gz").write_bytes(gzip.compress(trace.read_bytes()))
    note = "run.rank0.json.gz is left out: it is a copy of run.rank0.json"
    assert report(tmp_path) == expected | {"notes": [note]}


def test_a_name_stands_for_its_ranks_once_they_are_gzipped(trace, tmp_path):
    for path in list(tmp_path.iterdir()):
        path.with_suffix(".json.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert len(report(tmp_path / "run.json")["ranks"]) == 4


def test_a_trace_of_one_process_does_not_hide_those_of_ranks(trace, tmp_path):
    (note,) = report(write_recorded(tmp_path / "run.json", [], 100))["notes"]
    assert "run.rank0.json" in note


@pytest.mark.parametrize("kind", ["recorded", "profiled"])
def test_a_wrong_value_in_any_field_is_no_crash(trace, kind):
    about = {"Collective name": "all_to_all", "In msg nelems": 8, "dtype": "Int", "Group size": 2}
    kernel = span("kernel", "ncclKernel_SendRecv", 0, 9, Seq=1, **about, **{"In split size": "[]"})
    copy = span("gpu_memcpy", "Memcpy HtoD", 3, 9, bytes=10)
    if kind == "profiled":
        write_profiled(trace, [kernel, copy, span("cpu_op", "c10d::alltoall_base_", 0, 1)], world=2)
    original, rng, reported = trace.read_text(), random.Random(0), 0
    wrong = [None, -1, 0, 1e300, 10**400, "nan", ODD, [], [[]], [1, "x"], {}, True, 0.5]

    def places(value):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            if isinstance(inner, dict | list):
                yield from places(inner)

    for _ in range(200):
        content = json.loads(original)
        content = content[:7] + content[-1:] if kind == "recorded" else content
        holder, key = rng.choice(list(places(content[1:] if kind == "recorded" else content)))
        holder[key] = rng.choice(wrong)
        trace.write_text(json.dumps(content))
        try:
            assert 0 <= figures_of(trace).time["all"].exposed_share <= 1
            reported += 1
        except NotATrace:
            pass
    assert reported > 180


def test_malformed_events_are_counted(tmp_path):
    events = [span("exposed", "load wait", 0, dur) for dur in (10, -1, "long", None)]
    events.append(span("Exposed", "load wait", 50, 10))
    figures = report(write_recorded(tmp_path / "run.json", events, 100))
    assert figures["time"]["all"]["exposed_share"] == pytest.approx(0.1)
    assert figures["notes"] == ["run.json has malformed events, which are left out: 4"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"rank,time\n0,1\n", "is not a trace"),
        (b"\x1f\x8b\x08rubbish, not gzip", "is not a trace"),
        ('[{"ph": "X"}]'.encode("utf-16"), "UTF-8"),
        (b'{"nodes": []}', "no list of traceEvents"),
        (b"[1, 2, 3]", "has no timed event"),
        pytest.param(b"[" + b"9" * 5000 + b"]", "a number of over 512", id="long number"),
        (b'[{"ph": "M", "name": "tokenf', "is cut short"),
        (b'[{"ph": "M", "name": "tokenferry", "args": {"version": 2}}]', "version 1, got 2"),
    ],
)
def test_what_is_no_trace_gets_one_line(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    assert words in refusal(tmp_path / "file")


def test_bad_arguments_get_one_line(trace, tmp_path):
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    profiled = write_profiled(tmp_path / "other.json", [span("kernel", "k", 0, 1)])
    assert "does not exist" in refusal(tmp_path / "missing\n.json")
    assert "folder without" in refusal(tmp_path / "empty")
    assert "is neither" in refusal(tmp_path / "pipe")
    assert "of one kind" in refusal(trace, profiled)
    assert "platform must be" in refusal(trace, "--platform", "abacus")
    assert "must end in" in refusal(trace, "--plot", tmp_path / "picture.txt")
    assert "no folder" in refusal(trace, "--plot", tmp_path / "missing" / "picture.png")


def test_odd_names_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    events = [mark("alert", ODD, 1, subject=ODD, message=ODD * 1000)]
    for tenant in (ODD, "b"):
        events.append(span("transfer", "load", 0, 50, tenant=tenant, bytes=9, stored_bytes=9))
    # Two files of one rank go by their names.
    for name, length in ((ODD, 100), (os.fsdecode(b"\xff"), 200)):
        write_recorded(tmp_path / f"{name}.json", events, length, host=ODD)
    picture = tmp_path / "picture.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        text = printed(tmp_path, "--plot", picture)
    assert all(character.isprintable() or character == "\n" for character in text)
    assert text.count(r'"[bold]$\frac$<b>\n\x1b[2J\u202e') >= 5
    assert len(text) < 5000
    assert r"\x1b[2J\u202e.json" in "".join(ElementTree.parse(picture).getroot().itertext())


def test_a_picture_without_pytorch(trace, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from tokenferry.cli import main; main()"
    picture = tmp_path / "picture.svg"
    command = [sys.executable, "-c", program, "report", tmp_path, "--plot", picture]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    for heading in ("The whole recording", "Traffic", "Experts' load"):
        assert heading in picture.read_text()
