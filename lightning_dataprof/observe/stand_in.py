"""A model that can be run and thrown away: on the host or on meta tensors, and with no copy of data that it holds."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from .copies import shared_by_a_copy
from .fields import leaf_bytes
from .meta import OnTheHost, mixing_with_meta, without_values
from .objects import walk

LARGEST_COPY = 256 * 2**20  # bytes of weights; a model on the CPU is copied by a fork, at any size
_SMALL_BUFFER = 2**14  # elements; such a one keeps its values, as positions and class weights must
_SET_BY_COMPILING = ("_compiler_ctx", "forward", "training_step", "validation_step", "test_step", "predict_step")
_never_freed: list[object] = []  # in a child, freeing the memory of a device may call on that device


def _slots(model: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Where each tensor of the model is kept, and each note of its device."""
    for module in model.modules():
        for holder in (module._parameters, module._buffers, vars(module)):
            for name, item in holder.items():
                is_data = holder is vars(module) and isinstance(item, torch.Tensor) and item.is_cpu
                is_lazy = isinstance(item, (nn.UninitializedParameter, nn.UninitializedBuffer))
                if isinstance(item, (torch.Tensor, torch.device)) and not (is_data or is_lazy):
                    yield holder, name, item


def weight_bytes(model: nn.Module) -> int:
    return sum({id(item): leaf_bytes(item) for *_, item in _slots(model) if isinstance(item, torch.Tensor)}.values())


def is_on_the_host(model: nn.Module) -> bool:
    return all(item.is_cpu for *_, item in _slots(model) if isinstance(item, torch.Tensor))


def can_have_values(model: nn.Module, forked: bool) -> bool:
    return (forked and is_on_the_host(model)) or weight_bytes(model) <= LARGEST_COPY


def stand_in_for(model: nn.Module, with_values: bool, forked: bool) -> Callable[[], nn.Module]:
    """Returns what gives the stand-in. If `forked`, that is for a child to call, whose own model then becomes it."""

    def replacement(item: Any) -> Any:
        if isinstance(item, torch.device):
            return torch.device("cpu")
        is_weight = isinstance(item, nn.Parameter)
        keeps_values = item.layout is not torch.strided or (not is_weight and item.numel() <= _SMALL_BUFFER)
        if not (with_values or keeps_values):
            tensor = without_values(item)
        elif forked and item.is_cpu:
            return item
        else:  # straight to the host, so that the device holds nothing more and never meets a bad label
            tensor = item.detach().to("cpu", copy=True)
        return nn.Parameter(tensor, item.requires_grad) if is_weight else tensor

    slots = list(_slots(model))
    replacements = {key: replacement(item) for key, item in {id(item): item for *_, item in slots}.items()}

    def in_place() -> nn.Module:
        _never_freed.append(slots)
        for holder, name, item in slots:
            holder[name] = replacements[id(item)]
        return model

    if forked:
        return functools.cache(in_place)
    data = {id(node): node for node in walk(model) if isinstance(node, (Dataset, DataLoader))}
    twin = copy.deepcopy(model, shared_by_a_copy(model, data_too=False) | data | replacements)
    for module in twin.modules():
        _uncompile(module)
    return lambda: twin


@contextlib.contextmanager
def as_a_stand_in(with_values: bool) -> Iterator[None]:
    """What a stand-in is run within."""
    mixing = contextlib.nullcontext() if with_values else mixing_with_meta()
    with torch.compiler.set_stance("force_eager"), mixing, OnTheHost():
        yield


def _uncompile(module: nn.Module) -> None:
    """What compiling puts on a module are functions, which a copy shares, and which run the original."""
    attributes = vars(module)
    attributes.pop("_compiled_call_impl", None)
    if attributes.get("_compiler_ctx"):
        for name in _SET_BY_COMPILING:
            attributes.pop(name, None)
        attributes["_compiler_ctx"] = None
