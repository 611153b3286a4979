"""Statistics belong to the weights. A model keeps a `Memento` among its attributes, and so does the innermost module
with weights around each AutoNormalize that it holds, since that part may go on to live in another model."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .normalize import AutoNormalize, bound_to, find_normalizers
from .result import Memento, Saved, Stats, are_alike

_UNTRAINED = "untrained"  # in an entry: the digest of the weights before they were first fitted with it
_PARAMETERS_DIGESTED, _VALUES_DIGESTED = 16, 8


@dataclass
class Belongings:
    """The statistics that a model's weights come with."""

    saved: Saved = field(default_factory=dict)  # for steps in the data
    of_steps: dict[AutoNormalize, dict[str, Any]] = field(default_factory=dict)  # in the model, each for itself
    disputed: set[str] = field(default_factory=set)  # names in `saved` for which the model's parts have other values

    @classmethod
    def of(cls, model: torch.nn.Module | None) -> Belongings:
        """Also those of its parts, such as a backbone from `load_from_checkpoint` inside a new module."""
        if model is None:
            return cls()
        found = cls(memento_of(model).stats)
        own_names = set(found.saved)
        for part in model.modules():  # outer ones first
            entries = memento_of(part).stats
            steps = [step for step in find_normalizers(part) if step.name in entries] if entries else []
            found.of_steps |= {step: entries[step.name] for step in steps if not step.pinned}
            for name in entries.keys() - own_names - {step.name for step in steps}:
                if not _agree(found.saved.setdefault(name, entries[name]), entries[name]):
                    found.disputed.add(name)
        for step in find_normalizers(model):
            # What a step has brought is newer. A memento that agrees says more of where the values came from.
            if (brought := step.brought()) and not _agree(found.of_steps.setdefault(step, brought), brought):
                found.of_steps[step] = brought
                found.saved.pop(step.name, None)
        return found

    def are_of_no_weights(self, model: torch.nn.Module) -> bool:
        """Whether the model is again as it was before it was fitted with them, as for the next fold of a k-fold."""
        digests = {entry.get(_UNTRAINED) for entry in (*self.saved.values(), *self.of_steps.values())}
        return len(digests) == 1 and None not in digests and digests == {digest_of(model)}


def _agree(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return are_alike(Stats.from_dict(one), Stats.from_dict(other))


def memento_of(model: object) -> Memento:
    attributes = getattr(model, "__dict__", {})
    if "_dataprof_stats" in attributes:  # a whole model that was pickled before version 0.3
        Memento(attributes.pop("_dataprof_stats")).write(attributes)
    return Memento.read(attributes)


def bind(model: torch.nn.Module, memento: Memento, keeping: Collection[AutoNormalize] = ()) -> None:
    """The model's weights are now those of this memento. The steps in `keeping` have values of their own."""
    memento.write(vars(model))
    for step in find_normalizers(model) if memento.stats or keeping else ():
        entry = memento.stats.get(step.name)
        if step in keeping and step.stats and not (entry and are_alike(step.stats, Stats.from_dict(entry))):
            entry = step.entry or step.stats.to_dict()
        if entry and (step.filled_by_hand or not step.pinned):
            step.bind(entry, part := _weights_around(step, model))
            replace(known := memento_of(part), stats=known.stats | {step.name: entry}).write(vars(part))


def _weights_around(step: AutoNormalize, module: torch.nn.Module) -> torch.nn.Module:
    """The innermost module that has both the step and weights."""
    for child in module.children():
        if next(child.parameters(), None) is not None and step in find_normalizers(child):
            return _weights_around(step, child)
    return module


def stop_sharing_steps(model: torch.nn.Module) -> None:
    """Before this model's steps get its values: a trained model that holds one of them too gets a copy of its own."""
    parts = set(model.modules()) if bound_to else set()
    of_others = {step: other for step, holder in bound_to.items() if (other := holder()) not in parts}
    for step in find_normalizers(model) if of_others else ():
        if step not in of_others:
            continue
        if (other := of_others[step]) is not None:
            for name, child in list(other.named_children()):
                if step in find_normalizers(child):
                    setattr(other, name, copy.deepcopy(child, {id(other): other}))
        step.stats = None


def forget_stats(model: torch.nn.Module) -> None:
    """Part a model from the statistics that it was trained with, so that the next ``fit`` computes fresh ones."""
    stop_sharing_steps(model)
    for module in model.modules():
        if memento_of(module):
            Memento().write(vars(module))
    for step in find_normalizers(model):
        if step.filled_by_hand or not step.pinned:
            step.stats, step.pinned, step.filled_by_hand = None, False, False


def digest_of(model: torch.nn.Module) -> int:
    """Of a few weights from all over the model. Lazy, sharded and meta parameters have none to show."""
    plain = [one for one in model.parameters() if type(one) is torch.nn.Parameter and not one.is_meta]
    chosen = [one for one in plain[:: -(len(plain) // _PARAMETERS_DIGESTED + 1)] if one.layout is torch.strided]
    return zlib.crc32(repr([one.detach().flatten()[:_VALUES_DIGESTED].tolist() for one in chosen]).encode())


def with_digest(saved: Saved, untrained: int) -> Saved:
    return {name: entry | {_UNTRAINED: untrained} for name, entry in saved.items()}
