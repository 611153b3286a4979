"""Runs a model whose weights are meta tensors, which have a shape and no values, and so cost nothing at any size.

The batch stays real, and so does all that is computed from it alone, such as shifted labels, masks and positions.
Whatever meets a weight becomes a meta tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .operations import RECURRENT

_aten = torch.ops.aten
_HOST, _META = torch.device("cpu"), torch.device("meta")
_GIVE_VALUES = {"numpy", "tolist", "__array__", "item"}
_BY_VALUE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NEED_ONE_DTYPE = {_aten.convolution, _aten.addmm, _aten.mm, _aten.bmm}  # which their meta kernels do not check
_OF_A_REAL_KERNEL = "_dataprof_of_a_real_kernel"
_HALVES = (torch.float16, torch.bfloat16)


class NeedsValues(BaseException):
    """The step has asked for the values of something that depends on the weights."""


def _mapped(change: Any, item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return change(item)
    if type(item) in (list, tuple):
        return type(item)(_mapped(change, part) for part in item)
    return {key: _mapped(change, part) for key, part in item.items()} if type(item) is dict else item


def _tensors_in(item: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(found.append, item)
    return found


def without_values(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class OnTheHost(TorchFunctionMode):
    """A child cannot use a device, so what a step would move there or make there stays on the host."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name in ("cuda", "pin_memory") or (name == "cpu" and args[0].is_meta):
            return args[0]
        if name == "type_as":
            return args[0].to(args[1].dtype)
        if name == "to" and len(args) > 1 and isinstance(args[1], (torch.Tensor, torch.device, str, int)):
            args = (args[0], args[1].dtype if isinstance(args[1], torch.Tensor) else _HOST, *args[2:])
        if kwargs.get("device") is not None:
            kwargs["device"] = _HOST
        return func(*args, **kwargs)


class _AboveTheKernels(TorchFunctionMode):
    """Sees to what happens before an operation comes to `_Mixing`."""

    def __init__(self, mixing: _Mixing) -> None:
        super().__init__()
        self.mixing = mixing

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _GIVE_VALUES and self.mixing.is_unknown(args[0]):
            raise NeedsValues
        if name == "__set__" and getattr(args[1], "is_meta", False) and not args[0].is_meta:  # buffer.data = ...
            return self.mixing.overwrite(args[0])
        if name in RECURRENT:  # which compare the devices of their arguments themselves
            args = _mapped(lambda one: _as_meta(one) if one.is_floating_point() else one, args)
        # Autocast would cast what is real, and not what is meta.
        if not (torch.is_autocast_enabled("cpu") and any(one.is_meta for one in _tensors_in((args, kwargs)))):
            return func(*args, **kwargs)
        args, kwargs = _mapped(lambda one: one.float() if one.dtype in _HALVES else one, (args, kwargs))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)


_results: dict[Hashable, Any] = {}  # most layers repeat, and meta kernels are written in Python


class _Mixing(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._overwritten: dict[int, torch.Tensor] = {}  # real tensors, by their storage, that meta ones were put into

    def is_unknown(self, tensor: torch.Tensor) -> bool:
        return tensor.is_meta or (bool(self._overwritten) and _storage(tensor) in self._overwritten)

    def overwrite(self, tensor: torch.Tensor) -> None:
        self._overwritten[_storage(tensor)] = tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        tensors = _tensors_in((args, kwargs))
        if not any(map(self.is_unknown, tensors)) or (func.is_view and not tensors[0].is_meta):
            return func(*args, **kwargs)
        if "device" in kwargs:
            kwargs["device"] = _META
        writes = func._schema.is_mutable and not tensors[0].is_meta
        if writes:
            self.overwrite(tensors[0])
        result = self._on_meta(func, args, kwargs, tensors)
        return args[0] if writes and isinstance(result, torch.Tensor) else result

    def _on_meta(self, func: Any, args: tuple[Any, ...], kwargs: Any, tensors: list[torch.Tensor]) -> Any:
        key = None if func.is_view or func._schema.is_mutable else (func, repr(_mapped(_layout, (args, kwargs))))
        if key in _results:
            return _mapped(without_values, _results[key])
        takes_values = _BY_VALUE & set(func.tags) and not (func is _aten.index.Tensor and self._by_position(args[1]))
        if takes_values and func is not _aten.index.Tensor:
            raise NeedsValues
        if func is _aten.index.Tensor and takes_values:
            return self._masked(args)
        try:
            if func.overloadpacket in _NEED_ONE_DTYPE and len({one.dtype for one in tensors}) > 1:
                raise TypeError
            result = func(*_mapped(_as_meta, args), **_mapped(_as_meta, kwargs))
        except Exception:
            return self._on_zeros(func, args, kwargs)
        if key is not None:
            _results[key] = _mapped(without_values, result)
        return result

    def _by_position(self, indices: list[torch.Tensor | None]) -> bool:
        return all(index is None or index.dtype not in (torch.bool, torch.uint8) for index in indices)

    def _masked(self, args: tuple[Any, ...]) -> torch.Tensor:
        """The shape of what a mask picks is known if the mask is."""
        if any(map(self.is_unknown, _tensors_in(args[1]))):
            raise NeedsValues
        blank = torch.zeros((), dtype=torch.bool).expand(args[0].shape)
        return torch.empty(_aten.index.Tensor(blank, args[1]).shape, dtype=args[0].dtype, device=_META)

    def _on_zeros(self, func: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """A meta kernel may be missing or stricter. The real one has the last word, and the words of the error."""

        def zeros(tensor: torch.Tensor) -> torch.Tensor:
            return torch.zeros(tensor.shape, dtype=tensor.dtype) if self.is_unknown(tensor) else tensor

        real = _mapped(zeros, kwargs) | ({"device": _HOST} if "device" in kwargs else {})
        try:
            result = func(*_mapped(zeros, args), **real)
        except (NotImplementedError, torch.linalg.LinAlgError) as error:  # which the zeros or the host are to blame for
            raise NeedsValues from error
        except Exception as error:
            vars(error)[_OF_A_REAL_KERNEL] = True
            raise
        if func is _aten._pack_padded_sequence.default:  # its second result comes from the lengths alone
            return without_values(result[0]), result[1]
        return args[0] if func._schema.is_mutable else _mapped(without_values, result)


def is_of_a_real_kernel(error: BaseException) -> bool:
    """Any other error in a step on meta tensors may be their doing."""
    return _OF_A_REAL_KERNEL in vars(error)


def _as_meta(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else without_values(tensor)


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _layout(tensor: torch.Tensor) -> object:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


@contextlib.contextmanager
def mixing_with_meta() -> Iterator[None]:
    with _Mixing() as mixing, _AboveTheKernels(mixing):
        yield
