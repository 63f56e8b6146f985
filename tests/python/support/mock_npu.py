"""A mock of torch_npu, written from its source. `install` changes PyTorch for good, so only a
process of `run_ranks` may call it.

Its tensors are on a real device type "npu" and keep their values in host memory. It refuses what an
NPU would get wrong: an operator or type that torch_npu lacks, tensors of two devices in one
operator, a download that is read too early, and memory used on a stream that does not own it.
"""

import os
import sys
import threading
import types
import weakref
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import ClassVar

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import tokenferry

FLOATS = {torch.bfloat16, torch.float16, torch.float32}
INDICES = {torch.int32, torch.int64}
PLAIN = FLOATS | INDICES | {torch.uint8, torch.int8, torch.int16, torch.bool}
FP8 = {torch.float8_e4m3fn}

# What tokenferry may call, and on which types. Each has a kernel in op-plugin's
# op_plugin_functions.yaml or in torch_npu's own aten folder, or PyTorch makes it of such. These
# types are among those that torch_npu's docs/zh/api/native_api lists.
# Only the 950 casts to FP8.
OPERATORS = {
    "_to_copy": PLAIN,
    "abs": FLOATS,
    "add": FLOATS | INDICES,
    "add_": FLOATS | INDICES,
    "amax": {torch.float32} | INDICES,
    "amin": INDICES,
    "any": {torch.bool},
    "arange": INDICES,
    "bitwise_and": INDICES | {torch.bool},
    "bitwise_not": {torch.bool},
    "bitwise_or": {torch.bool},
    "cat": FLOATS | INDICES | {torch.uint8},
    "clamp": INDICES,
    "clamp_min_": {torch.float32},
    "clone": PLAIN,
    "copy_": PLAIN | FP8,
    "cumsum": INDICES,
    "div_": FLOATS,
    "empty_like": PLAIN,
    "eq": INDICES,
    "fill_": FLOATS | INDICES,
    "floor_divide": INDICES,
    "gather": FLOATS | INDICES,
    "ge": INDICES,
    "index": INDICES | {torch.bool},
    "index_copy_": {torch.int16} | INDICES,
    "index_select": FLOATS | INDICES | {torch.int16},
    "lt": INDICES,
    "masked_fill": FLOATS | INDICES | {torch.bool},
    "masked_fill_": FLOATS | {torch.bool},
    "mul": FLOATS | INDICES,
    "mul_": FLOATS,
    "new_empty": PLAIN,
    "new_full": INDICES,
    "new_zeros": PLAIN,
    "ones_like": FLOATS | INDICES,
    "round_": {torch.float32},
    "scatter_": INDICES | {torch.bool},
    "scatter_add_": INDICES,
    "stack": INDICES,
    "sub": INDICES,
    "sum": FLOATS | INDICES | {torch.bool},
    "tril": {torch.bool},
    "where": FLOATS | INDICES | {torch.bool},
    "zero_": PLAIN,
}

issued = set()
"""The operators that tokenferry has called."""
_PACKAGE = str(Path(tokenferry.__file__).parent)
_TORCH = str(Path(torch.__file__).parent)
registered = {}
"""The sizes of the ranges of host memory that are pinned in place, by address."""
_pinned = weakref.WeakValueDictionary()
_chip = ""
_local = threading.local()


def _called_by_tokenferry():
    """Benchmarks and commands make their inputs with whatever they like."""
    frame = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((__file__, _TORCH)):
        frame = frame.f_back
    name = frame.f_code.co_filename if frame else ""
    return name.startswith(_PACKAGE) and not name.startswith(
        (f"{_PACKAGE}/bench", f"{_PACKAGE}/cli")
    )


class Stream:
    def __init__(self, device=None, priority=0):
        self.downloads = []

    def record_event(self):
        return Event([*self.downloads])

    def wait_event(self, event):
        assert isinstance(event, Event)

    def wait_stream(self, stream):
        assert isinstance(stream, Stream)


class Event:
    """Downloads happen only once the host has seen an event behind them pass."""

    _lock = threading.Lock()

    def __init__(self, downloads=()):
        self._downloads = downloads

    def record(self, stream):
        self._downloads = [*stream.downloads]

    def wait(self, stream):
        stream.wait_event(self)

    def synchronize(self):
        self.query()

    def query(self):
        with self._lock:
            for download in self._downloads:
                if download:
                    download.pop().copy_(download.pop())
        return True


_default_stream = Stream()


def current_stream(device=None):
    return getattr(_local, "stream", _default_stream)


@contextmanager
def _on_stream(stream):
    before, _local.stream = current_stream(), stream
    try:
        yield
    finally:
        _local.stream = before


@contextmanager
def _on_device(device):
    assert device.type == "npu"
    yield


class NpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, streams=None):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device="npu:0",
        )
        assert values.dtype not in FP8 or _chip.startswith("Ascend950"), f"{_chip} has no FP8"
        tensor.held = values
        tensor.streams = streams or {current_stream()}  # Views share the set.
        return tensor

    def __repr__(self):
        return f"NpuTensor({self.held})"

    def tolist(self):
        return self.held.tolist()

    def record_stream(self, stream):
        self.streams.add(stream)

    @classmethod
    def __torch_dispatch__(cls, operator, _, arguments=(), named=None):
        name, named = operator.overloadpacket.__name__, named or {}
        tensors = [t for t in tree_leaves((arguments, named)) if isinstance(t, torch.Tensor)]
        plain, plain_named = tree_map(_on_host, (arguments, named))
        if name == "allgather_":
            backend = dist.ProcessGroup.unbox(arguments[2])._get_backend(torch.device("npu"))
            return arguments[0], backend.allgather(*plain[:2]).boxed()
        if operator.is_view:
            result = operator(*plain, **plain_named)
            return tree_map(lambda view: NpuTensor(view, arguments[0].streams), result)
        _check(name, tensors)
        if name == "copy_" and not isinstance(arguments[0], cls) and any(arguments[2:]):
            assert _is_pinned(arguments[0]), "a download needs pinned memory"
            waiting = current_stream().downloads
            waiting[:] = [*filter(None, waiting), [plain[1].clone(), arguments[0]]]
            return arguments[0].fill_(99)
        result = operator(*plain, **plain_named)
        if operator._schema.is_mutable:
            return named.get("out", arguments[0])
        if named.get("device") == torch.device("cpu"):
            return result
        return tree_map(lambda t: NpuTensor(t) if isinstance(t, torch.Tensor) else t, result)


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.held if isinstance(value, NpuTensor) else value


def _is_pinned(tensor):
    if tensor.numel() == 0:  # All of those have the address 0, and displace each other.
        return True
    first, last = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    # A copy made in one step, since other threads add to it.
    live = [t for reference in _pinned.valuerefs() if (t := reference()) is not None]
    ranges = [*registered.items(), *((t.data_ptr(), t.nbytes) for t in live)]
    return any(start <= first and last <= start + size for start, size in ranges)


def _register(address, size, flags):
    assert flags == 0x10000000, "ACL_HOST_REG_PINNED"
    registered[address] = size
    return 0


def _check(name, tensors):
    on_host = [t for t in tensors if not isinstance(t, NpuTensor) and t.ndim]
    assert name == "copy_" or not on_host, f"{name} mixes the NPU and the CPU"
    if not _called_by_tokenferry():
        return
    issued.add(name)
    assert name in OPERATORS, f"{name} is not known to run on an NPU"
    # A download may have any type that the caller has put on the device.
    kinds = {t.dtype for t in tensors} - OPERATORS[name] - {torch.float64}
    assert not kinds, f"{name} is not known to take {kinds} on an NPU"
    if current_stream() is _default_stream:
        lent = [_default_stream in t.streams for t in tensors if isinstance(t, NpuTensor)]
        assert all(lent), f"{name} uses another stream's memory without record_stream"


class ProcessGroupHCCL:
    """As torch_npu/csrc/distributed/Init.cpp binds it, over Gloo."""

    made: ClassVar = []

    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id", "hccl_config")

        def __init__(self):
            self._timeout = timedelta(minutes=30)
            self.global_ranks_in_group, self.group_id, self.hccl_config = [], "", {}

    def __init__(self, store, rank, size, options, /):
        assert len(options.global_ranks_in_group) == size, "it would replace the default group"
        assert all(type(value) is int for value in options.hccl_config.values())
        assert os.environ["TORCH_HCCL_BLOCKING_WAIT"] == "1", "its watchdog would end the process"
        assert options.group_id not in [other.options.group_id for other in self.made]
        self.options, self.state = options, "open"
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=100))
        self.made.append(self)

    def alltoall_base(self, output, input, output_sizes, input_sizes, options, /):
        for tensor, sizes in ((output, output_sizes), (input, input_sizes)):
            assert isinstance(tensor, NpuTensor), "Tensors must be NPU and dense"
            assert tensor.is_contiguous(), "Tensors must be contiguous"
            assert tensor.dtype in PLAIN
            assert (len(sizes), sum(sizes)) == (self._gloo.size(), len(tensor))
        landing, out = (tensor.held.view(torch.uint8) for tensor in (output, input))
        return self._gloo.alltoall_base(landing, out, output_sizes, input_sizes, options)

    def shutdown(self):
        self.state = "shut down"

    def abort_hccl_comm(self, reason, /):
        self.state = "aborted"


def set_chip(name):
    global _chip
    _chip = name


def install(chip, count=8):
    """`chip` is what aclrtGetSocName answers. Returns a group of all ranks, with HCCL alone."""
    set_chip(chip)
    npu = types.ModuleType("torch_npu.npu")
    vars(npu).update(
        Stream=Stream,
        Event=Event,
        npurt=lambda: types.SimpleNamespace(
            npuHostRegister=_register, npuHostUnregister=registered.pop
        ),
        current_stream=current_stream,
        stream=_on_stream,
        device=_on_device,
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: count,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_device_name=lambda device=None: _chip,
        is_bf16_supported=lambda: _chip not in ("Ascend910A", "Ascend910B"),
        is_current_stream_capturing=lambda: False,
        synchronize=lambda device=None: current_stream().record_event().query(),
        empty_cache=lambda: None,
        mem_get_info=lambda device=None: (2**36, 2**36),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend("npu", npu)
    module = sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    module.get_npu_format = lambda tensor: 2
    c10d = types.SimpleNamespace(ProcessGroupHCCL=ProcessGroupHCCL)
    module.npu, module._C = npu, types.SimpleNamespace(_distributed_c10d=c10d)

    def make(size, dtype=None, **_):
        fresh = empty(size, dtype=dtype)
        fresh.view(-1).view(torch.uint8).fill_(0xFF)  # NaN, so that a use of it shows.
        return NpuTensor(fresh)

    def make_strided(size, stride, dtype=None, **_):
        return NpuTensor(torch.empty_strided(size, stride, dtype=dtype))

    def empty_or_pinned(*size, pin_memory=False, **named):
        tensor = empty(*size, **named)
        if pin_memory:  # Python cannot give PyTorch an allocator for that.
            _pinned[tensor.data_ptr()] = tensor
        return tensor

    def upload(source, target, non_blocking=False):
        """For copies that PyTorch makes without asking the tensor."""
        target.held.copy_(source)
        return target

    def arange_anywhere(*bounds, device=None, **named):
        values = arange(*bounds, **named)
        if device is None or torch.device(device).type != "npu":
            return values
        _check("arange", [result := NpuTensor(values)])
        return result

    empty, arange = torch.empty, torch.arange
    torch.empty, torch.arange = empty_or_pinned, arange_anywhere
    module.kernels = torch.library.Library("aten", "IMPL")
    module.kernels.impl("empty.memory_format", make, "PrivateUse1")
    module.kernels.impl("empty_strided", make_strided, "PrivateUse1")
    module.kernels.impl("_copy_from", upload, "PrivateUse1")
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    return dist.new_group(backend="hccl")
