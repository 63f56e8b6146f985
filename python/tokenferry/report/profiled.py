"""Reads the PyTorch profiler's traces. Communication is exposed while nothing computes."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tokenferry import _native
from tokenferry.report import messages
from tokenferry.report.kernels import COMPUTE, LONGEST_NAME, UNKNOWN, Kernel, classify
from tokenferry.report.model import (
    ALLTOALL,
    KINDS,
    MOST_SERIES,
    TRANSFERS,
    Calls,
    Flow,
    Process,
    TooVaried,
    count_in,
    quantity,
    text,
)
from tokenferry.report.spans import SpanLog, Spans, union

Event: TypeAlias = dict[str, Any]

# Other operators, such as an autograd function, may only be waiting for a collective inside them.
_ARITHMETIC = ("aten::", "mkldnn::", "mkl::", "onednn::", "quantized::", "graph_", "cpp_fused")
# An operator on a DTensor, or on a functional collective's result, has these inside it.
_COMMUNICATING = ("c10d::", "_c10d_functional::", "c10d_functional::")
_NPU_COMPUTE = re.compile(r"AI_?(CORE|CPU|VEC)|MIX_AI|FFTS")
_MOST_DEVICES, _MOST_THREADS = 64, 65536


class _Series:
    """The runs of one kernel in one group."""

    def __init__(self) -> None:
        self.log = SpanLog()
        self.numbers = array("d")


class _Track:
    """What a device did, or the host."""

    def __init__(self) -> None:
        self.compute = SpanLog()
        self.series: defaultdict[tuple[Kernel, str], _Series] = defaultdict(_Series)
        self.flows: defaultdict[str, Flow] = defaultdict(Flow)
        self.unknown: defaultdict[str, float] = defaultdict(float)
        self._to_each = 0.0
        self._to_some: defaultdict[int, float] = defaultdict(float)

    def logs(self) -> list[SpanLog]:
        return [log for log in (self.compute, *(s.log for s in self.series.values())) if log]

    def send(self, message: messages.Message | None, us: float) -> None:
        if message is not None:
            self.flows["ranks"].add(0, us)
            self._to_each += message.to_each
            for rank, size in message.to_some.items():
                self._to_some[rank] += size
            if len(self._to_some) > _native.MAX_RANKS:
                raise TooVaried(f"{_native.MAX_RANKS:,} ranks")

    def sent(self, world: int) -> dict[int, float]:
        everyone = range(world if self._to_each else 0)
        return dict(self._to_some) | {r: self._to_each + self._to_some.get(r, 0) for r in everyone}


class ProfiledReader:
    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        self._path, self._header = path, header
        about = header.get("distributedInfo")
        counts = about.items() if isinstance(about, dict) else ()
        self._about = {key: n for key, value in counts if (n := count_in(value)) is not None}
        self._host = _Track()
        self._devices: defaultdict[str, _Track] = defaultdict(_Track)
        self._arithmetic: defaultdict[Any, SpanLog] = defaultdict(SpanLog)
        self._communicating: defaultdict[Any, SpanLog] = defaultdict(SpanLog)
        self._operators = SpanLog()
        self._launches = SpanLog()
        self._threads: set[str] = set()
        self._callers: set[Any] = set()
        self._workers: set[Any] = set()
        self._notes: dict[str, None] = {}
        self._offloaded = False
        self._series_count = 0
        # The names with a capital are those of PyTorch 1.
        self._readers: dict[str, Callable[[Event], None]] = {
            **dict.fromkeys(("kernel", "Kernel"), self._kernel),
            **dict.fromkeys(("gpu_memcpy", "Memcpy"), self._copy),
            **dict.fromkeys(("cpu_op", "Operator", "user_annotation"), self._operator),
            **dict.fromkeys(("cuda_runtime", "mtia_runtime", "xpu_runtime"), self._runtime),
            "": self._npu_task,
        }

    def read(self, event: Event) -> None:
        if event.get("ph") == "X" and (reader := self._readers.get(event.get("cat", ""))):
            reader(event)

    def _kernel(self, event: Event) -> None:
        self._run(self._device(event), event)

    def _device(self, event: Event) -> _Track:
        track = self._devices[str(event["pid"])[:LONGEST_NAME]]
        if len(self._devices) > _MOST_DEVICES:
            raise TooVaried(f"{_MOST_DEVICES} devices")
        return track

    def _series(self, track: _Track, kernel: Kernel, group: str = "") -> _Series:
        if (series := track.series.get((kernel, group))) is None:
            self._series_count += 1
            if self._series_count > MOST_SERIES:
                raise TooVaried(f"{MOST_SERIES:,} kinds of communication")
            series = track.series[kernel, group]
        return series

    def _thread(self, event: Event) -> str:
        self._threads.add(thread := str(event["tid"])[:100])
        if len(self._threads) > _MOST_THREADS:
            raise TooVaried(f"{_MOST_THREADS:,} threads")
        return thread

    def _runtime(self, _: Event) -> None:
        self._offloaded = True

    def _npu_task(self, event: Event) -> None:
        task = event.get("args", {}).get("Task Type", "")
        # A collective shows twice: on HCCL's own line, and as a task of the device.
        if bool(_NPU_COMPUTE.search(task)) if task else event["name"].startswith("hcom_"):
            self._run(self._devices["npu"], event)

    def _run(self, track: _Track, event: Event) -> None:
        args = event.get("args") or {}
        name, collective = event["name"], args.get("Collective name", "")
        kernel = classify(name[:LONGEST_NAME], collective[:LONGEST_NAME])
        if kernel is None:
            return
        if kernel.kind == COMPUTE:
            track.compute.add(event)
            return
        if kernel.kind == UNKNOWN:
            listed = kernel.name in track.unknown or len(track.unknown) < MOST_SERIES
            track.unknown[kernel.name if listed else "others"] += track.compute.add(event)
            return
        group = f"{args.get('Process Group Name', '')} {args.get('Process Group Ranks', '')}"
        series = self._series(track, kernel, group[:LONGEST_NAME] if kernel.together else "")
        length = series.log.add(event)
        if kernel.together:
            if "Seq" in args:
                series.numbers.append(quantity(args["Seq"]))
            track.send(messages.of_kernel(args, self._about.get("world_size")), length)

    def _copy(self, event: Event) -> None:
        name = event["name"]
        if link := "to_device" if "HtoD" in name else "to_host" if "DtoH" in name else None:
            track = self._device(event)
            length = self._series(track, Kernel(TRANSFERS, name[:LONGEST_NAME])).log.add(event)
            if size := event.get("args", {}).get("bytes"):
                track.flows[link + "_pageable" * ("Pageable" in name)].add(quantity(size), length)

    def _operator(self, event: Event) -> None:
        name = event["name"]
        if name.startswith(_ARITHMETIC):
            self._arithmetic[self._thread(event)].add(event)
            return
        self._operators.add(event)
        if name.startswith(_COMMUNICATING):
            self._communicating[self._thread(event)].add(event)
        if name.startswith(("gloo:", "mpi:")):
            self._workers.add(self._thread(event))
            self._run(self._host, event)
        elif name.startswith("c10d::"):
            self._callers.add(self._thread(event))
            if name.startswith("c10d::alltoall"):
                self._launches.add(event)
            if name == "c10d::alltoall_base_" and self._about.get("pg_count") == 1:
                world = self._about.get("world_size", 0)
                self._host.send(messages.of_operator(event.get("args", {}), world), 0)
        elif name.startswith(("nccl:", "Hccl")):
            self._offloaded = True

    def finish(self) -> list[Process]:
        tracks = {name: track for name, track in self._devices.items() if track.logs()}
        # A rank may touch a device that is not its own, to copy a tensor.
        tracks = {name: track for name, track in tracks.items() if track.compute} or tracks
        if not tracks:
            return self._on_the_host()
        found = []
        for name, track in tracks.items():
            track.series.update(self._host.series)
            origin, process = self._process(track.logs(), self._device_name(name))
            process.label = f"device {text(name)}" * (len(tracks) > 1)
            found.append(self._filled(process, track, origin, track.compute.spans(origin)))
        return found

    def _on_the_host(self) -> list[Process]:
        if not (logs := [log for log in (self._operators, *self._arithmetic.values()) if log]):
            return []
        if self._offloaded or self._header.get("deviceProperties"):
            self._notes[
                "has no GPU or NPU kernels, so only the host's work is counted; on a GPU, record"
                " with ProfilerActivity.CUDA"
            ] = None
        elif self._about.get("world_size", 1) > 1 and not self._host.series:
            self._notes["shows no call of Gloo or MPI; tokenferry's own calls need observe()"] = (
                None
            )
        origin, process = self._process(logs, "cpu")
        if any(kernel.together for kernel, _ in self._host.series):
            self._host.series[Kernel(ALLTOALL, "c10d::alltoall"), ""].log = self._launches
        # Gloo's own threads copy tensors too. A send or a receive runs on the caller's.
        others = self._workers - self._callers if self._callers else set()
        work = (
            log.spans(origin) - self._communicating[tid].spans(origin)
            for tid, log in self._arithmetic.items()
            if tid not in others
        )
        return [self._filled(process, self._host, origin, union(*work))]

    def _process(self, logs: list[SpanLog], device: str) -> tuple[float, Process]:
        bounds = [log.bounds() for log in logs]
        origin = min(start for start, _ in bounds)
        named = re.search(r"rank[-_]?(\d{1,6})", self._path.name, re.IGNORECASE)
        return origin, Process(
            self._path,
            True,
            self._about.get("rank", int(named[1]) if named else None),
            host=text(self._header.get("host_name") or ""),
            device=device,
            world=self._about.get("world_size"),
            length=max(end for _, end in bounds) - origin,
            notes=list(self._notes),
        )

    def _device_name(self, track: str) -> str:
        listed = self._header.get("deviceProperties")
        for device in listed if isinstance(listed, list) else []:
            if isinstance(device, dict) and str(device.get("id")) == track and device.get("name"):
                return text(device["name"])
        return "npu" if track == "npu" else "gpu"

    def _filled(self, process: Process, track: _Track, origin: float, compute: Spans) -> Process:
        named: defaultdict[tuple[str, str], list[SpanLog]] = defaultdict(list)
        for (kernel, group), series in track.series.items():
            if series.log:
                named[kernel.kind, text(kernel.name)].append(series.log)
                if kernel.together:
                    process.calls[group, kernel.name] = _in_order(series, origin)
        sets = {key: union(*(log.spans(origin) for log in logs)) for key, logs in named.items()}
        for key, spans in sets.items():
            hidden = (compute.before(spans.ends) - compute.before(spans.starts)).sum()
            process.causes[key] = (sum(map(len, named[key])), max(spans.total() - float(hidden), 0))
        for kind in KINDS:
            process.busy[kind] = union(*(spans for key, spans in sets.items() if key[0] == kind))
            process.exposed[kind] = process.busy[kind] - compute
        process.compute, process.flows = compute, track.flows
        process.unknown = dict(track.unknown)
        idle = (series.log.spans(origin) for (k, _), series in track.series.items() if k.waits)
        process.waiting = union(*idle) & process.exposed[ALLTOALL]
        ours = [kernel for kernel, _ in track.series if kernel.name.startswith("tokenferry::ep")]
        if ours and not any(kernel.together for kernel in ours):
            process.notes.append(
                "shows only the kernels of tokenferry's calls, which also wait and copy without"
                " one; observe() traces all of that"
            )
        world = self._about.get("world_size", 0)
        process.sent = track.sent(world) or self._host.sent(world)
        if process.sent and not process.flows["ranks"].us:
            count = self._host.flows["ranks"].count
            process.flows["ranks"] = Flow(0, process.busy[ALLTOALL].total(), count)
        return process


def _in_order(series: _Series, origin: float) -> Calls:
    starts = np.asarray(series.log.starts) - origin
    numbers, order = np.unique(series.numbers, return_index=True)
    numbered = len(numbers) == len(starts)
    if not numbered:
        order = np.argsort(starts)
    lengths = np.asarray(series.log.lengths)[order]
    return Calls(numbers if numbered else None, starts[order], lengths, exact=False)
