"""Finds the traces that a command names, and reads each once."""

import glob
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenferry.errors import InvalidArgument
from tokenferry.report.events import CUT_SHORT, NotATrace, TraceFile
from tokenferry.report.model import MALFORMED, Process, TooVaried, text
from tokenferry.report.profiled import ProfiledReader
from tokenferry.report.recorded import RecordedReader

_SECONDS_A_STEP = 2


@dataclass(frozen=True)
class Run:
    processes: list[Process]
    notes: list[str]


def find(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its JSON files, and `run.json` for the `run.rank0.json` of each rank."""
    found: dict[Path, Path] = {}
    for path in paths:
        if path.is_dir():
            files = sorted(f for f in path.iterdir() if f.name.endswith((".json", ".json.gz")))
            files = [file for file in files if file.is_file()]
            problem = "is a folder without a .json or .json.gz file"
        elif path.exists():
            files, problem = [path] * path.is_file(), "must be a file or a folder, and is neither"
        else:
            files, problem = _of_ranks(path), "does not exist"
        if not files:
            raise InvalidArgument(f"report: {text(path)} {problem}")
        found |= {file.resolve(): file for file in files}
    return list(found.values())


def _of_ranks(path: Path) -> list[Path]:
    pattern = f"{glob.escape(path.stem)}.rank*{glob.escape(path.suffix)}"
    return sorted({*path.parent.glob(pattern), *path.parent.glob(f"{pattern}.gz")})


def load(files: Sequence[Path], step: Callable[[str], None]) -> Run:
    """Leaves out what is no trace, unless that is all: a rank that crashes may write nothing."""
    total = sum(path.stat().st_size for path in files)
    done, due = 0, 0.0

    def advance(position: int) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + _SECONDS_A_STEP
            step(f"Reading {text(path.name)}, {(done + position) / max(total, 1):.0%} of all")

    processes: list[Process] = []
    refusals, notes = [], []
    for path in files:
        try:
            processes += _read(path, advance)
        except NotATrace as refusal:
            refusals.append(refusal)
            notes.append(f"{text(path.name)} is left out: it {refusal.reason}")
        done += path.stat().st_size
    if not processes:
        raise refusals[0]
    sources = {process.profiled: process.path for process in processes}
    if len(sources) > 1:
        raise InvalidArgument(
            f"report: the traces must be of one kind, got tokenferry's {text(sources[False])} and"
            f" the profiler's {text(sources[True])}"
        )
    processes = _without_copies(processes, notes)
    # A run of one process leaves `run.json`, which a later run of several ranks does not replace.
    if len(files) == 1 and (unread := _of_ranks(files[0])):
        notes.append(
            f"{text(files[0].name)} is read, and not {text(unread[0].name)} beside it, which is of"
            " another run"
        )
    processes.sort(key=lambda process: (process.rank is None, process.rank))
    return Run(processes, notes + _label(processes) + _gathered_notes(processes))


def _read(path: Path, advance: Callable[[int], None]) -> list[Process]:
    with path.open("rb") as file:
        trace = TraceFile(path, file, advance)
        first = next(trace.events(), None)
        reader: RecordedReader | ProfiledReader
        if isinstance(first, dict) and (first.get("ph"), first.get("name")) == ("M", "tokenferry"):
            reader = RecordedReader(path, first)
        else:
            reader = ProfiledReader(path, trace.header)
        read, malformed = reader.read, 0
        for event in trace.events(wide=isinstance(reader, ProfiledReader)):
            try:
                read(event)
            except MALFORMED:
                malformed += 1
            except TooVaried as limit:
                raise NotATrace(path, f"has more than {limit}") from None
    if not (processes := [process for process in reader.finish() if process.length > 0]):
        lack = "has no timed event of tokenferry or of the PyTorch profiler"
        raise NotATrace(path, f"{trace.flaw}, and {lack}" if trace.flaw else lack)
    for process in processes:
        if flaw := trace.flaw or (None if process.complete else "has no closing event"):
            process.complete = False
            running = ", as while its process runs" * (flaw == CUT_SHORT)
            process.notes.append(
                f"{flaw}; the profiler writes events out of order, so any figure may lack some"
                if process.profiled
                else f"{flaw}{running}; the figures end at its last event"
            )
        if malformed:
            process.notes.append(f"has malformed events, which are left out: {malformed:,}")
    return processes


def _without_copies(processes: list[Process], notes: list[str]) -> list[Process]:
    """Such as `gzip --keep` leaves. No two recordings have all their times alike."""
    kept: dict[object, Process] = {}
    for process in processes:
        key = (process.rank, process.host, process.label, process.length, *process.causes.items())
        if (first := kept.setdefault(key, process)) is not process:
            alike = first.path.name == process.path.name
            copy, original = (text(p.path if alike else p.path.name) for p in (process, first))
            if (note := f"{copy} is left out: it is a copy of {original}") not in notes:
                notes.append(note)
    return list(kept.values())


def _label(processes: list[Process]) -> list[str]:
    """Names each process by its rank where that tells it apart."""
    ranks = Counter(process.rank for process in processes)
    files = Counter(path.name for path in {process.path for process in processes})
    for process in processes:
        if process.rank is not None and ranks[process.rank] == 1:
            process.label = str(process.rank)
        elif files.total() == 1:
            process.label = f"{process.rank or 0} {process.label}".strip()
        else:
            name = process.path.name if files[process.path.name] == 1 else process.path
            process.label = f"{text(name)} {process.label}".strip()
    owners = Counter(rank for rank, _ in {(p.rank, p.path) for p in processes} if rank is not None)
    notes = []
    if repeated := sorted(rank for rank, count in owners.items() if count > 1):
        notes.append(
            f"Several files are of rank {repeated[0]}, so these may be several runs or cycles of"
            " the profiler; to compare ranks, give one file of each rank"
        )
    sizes = [p.world or 0 for p in processes]
    sizes += [sum(map(len, group.hosts)) for p in processes for group in p.groups.values()]
    # Under tokenferry, processes that were not started as ranks all call themselves 0.
    traced = len(owners) if processes[0].profiled and None not in ranks else len(processes)
    if max(sizes) > traced:
        notes.append(f"The traces are of {traced:,} of {max(sizes):,} ranks")
    return notes


def _gathered_notes(processes: list[Process]) -> list[str]:
    files: dict[str, dict[Path, None]] = {}
    for process in processes:
        for note in process.notes:
            files.setdefault(note, {})[process.path] = None
    return [
        text(next(iter(paths)).name)
        + f", like {len(paths) - 1:,} more," * (len(paths) > 1)
        + f" {n}"
        for n, paths in files.items()
    ]
