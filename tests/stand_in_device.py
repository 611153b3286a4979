"""A stand-in for a GPU, built on torch's backend for Python. Its numbers are real, and kept on the host.

It is like CUDA in what matters here: its tensors are not on the CPU and do not mix with those that are, reading one is
a sync, and a forked child can neither use it nor destroy one of its events.
"""

import functools
import os
import sys
import time
import weakref

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

is_default = False
syncs = []  # for each, the innermost function of the package that was running, if any
living_events = weakref.WeakSet()
failing = {}  # operations, with the text of an error that only their CUDA kernel raises
_aten, _OWNER = torch.ops.aten, os.getpid()
_TAKE_HOST_TENSORS = (_aten.copy_.default, _aten.index.Tensor, _aten.index_put_.default)


def _refuse_in_a_fork():
    if os.getpid() != _OWNER:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")


def _note_sync():
    frame = sys._getframe()
    while frame and not frame.f_globals["__name__"].startswith(("lightning_dataprof", "lightning.", "kit", "test_")):
        frame = frame.f_back
    if frame and frame.f_globals["__name__"].startswith("lightning_dataprof"):
        syncs.append(frame.f_code.co_name)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=device(), **layout)
        tensor.numbers = numbers
        return tensor

    def __repr__(self):
        return f"OnDevice({self.numbers})"

    def __deepcopy__(self, memo):
        return self.detach().clone()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        return self.detach().cpu().numpy()

    def as_subclass(self, cls):
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        _refuse_in_a_fork()
        if func in failing:
            raise RuntimeError(failing[func])
        kwargs = dict(kwargs or {})
        on_host = [one for one in tree_leaves((args, kwargs)) if type(one) in (torch.Tensor, torch.nn.Parameter)]
        if func not in _TAKE_HOST_TENSORS and any(one.ndim for one in on_host):
            raise RuntimeError("Expected all tensors to be on the same device, but found cuda:0 and cpu")
        leaves_it = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
        if leaves_it or func is _aten._local_scalar_dense.default:
            _note_sync()
        plain_args, plain_kwargs = tree_map_only(cls, lambda one: one.numbers, (args, kwargs))
        result = func(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        if leaves_it:
            return result
        if func is _aten.copy_.default:
            return args[0]
        return return_and_correct_aliasing(func, args, kwargs, tree_map_only(torch.Tensor, cls, result))


class Event:
    """The device gets to it a little after the host."""

    error = ""  # of a kernel that has failed

    def record(self):
        if Event.error:
            raise RuntimeError(Event.error)
        self.time = time.perf_counter() + 0.002
        living_events.add(self)

    def query(self):
        return time.perf_counter() >= self.time

    def elapsed_time(self, later):
        return (later.time - self.time) * 1000

    def __del__(self, getpid=os.getpid, owner=_OWNER):
        if getpid() != owner:
            os.abort()


def _allocating(make):
    def allocate(*sizes, dtype=None, **_):
        _refuse_in_a_fork()
        return OnDevice(make(*sizes, dtype=dtype))

    return allocate


def _copy(source, target, non_blocking=False):
    getattr(target, "numbers", target).copy_(getattr(source, "numbers", source))
    return target


def _gru(*arguments):
    """On a device torch would ask for a fused kernel."""
    results = torch.gru(*tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments))
    return tuple(result.to(device()) for result in results)


@functools.cache
def _backend():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend("standin")
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("empty.memory_format", _allocating(torch.empty), "PrivateUse1")
    kernels.impl("empty_strided", _allocating(torch.empty_strided), "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("gru.input", _gru, "AutogradPrivateUse1")
    return kernels, torch.device("standin", 0)


def device():
    return _backend()[1]


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def strategy():
    return SingleDeviceStrategy(device(), Accelerator())


def make_default(monkeypatch):
    from lightning_dataprof.monitor.device import DeviceClock

    module = sys.modules[__name__]
    for name, value in {"is_default": True, "syncs": [], "failing": {}}.items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(Event, "error", "")
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to(device()))
    monkeypatch.setattr("lightning_dataprof.trainer.profile.clock_for", lambda _: DeviceClock(Event))
