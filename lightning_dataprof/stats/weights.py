"""Statistics belong to the weights. A model keeps them among its attributes, and in the AutoNormalize that it holds."""

from __future__ import annotations

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field

import torch

from .normalize import AutoNormalize, find_normalizers
from .result import Memento, Saved, Stats, are_alike

_UNTRAINED = "untrained"  # in an entry: the digest of the weights before they were first fitted with it
_PARAMETERS_DIGESTED, _VALUES_DIGESTED = 16, 8


@dataclass
class Belongings:
    """The statistics that a model's weights come with."""

    saved: Saved = field(default_factory=dict)
    steps: set[AutoNormalize] = field(default_factory=set)  # in the model; they keep the values that they have
    disputed: set[str] = field(default_factory=set)  # names for which its parts have different values

    @classmethod
    def of(cls, model: torch.nn.Module | None) -> Belongings:
        """Also those of its parts, such as a backbone from `load_from_checkpoint` inside a new module."""
        if model is None:
            return cls()
        own = memento_of(model).stats
        entries = {step: entry for step in find_normalizers(model) if (entry := step.entry_for(model))}
        of_parts = [pair for part in model.modules() for pair in memento_of(part).stats.items() if pair[0] not in own]
        found, disputed = Saved(), set()
        for name, entry in [*((step.name, entry) for step, entry in entries.items()), *of_parts]:
            if not _agree(found.setdefault(name, entry), entry):
                disputed.add(name)
        # A step's values are the newer ones, if they differ. The model's own say more of where they came from.
        fuller = {name: entry for name, entry in own.items() if _agree(found.get(name, entry), entry)}
        return cls(found | fuller, set(entries), disputed)

    def are_of_no_weights(self, model: torch.nn.Module) -> bool:
        """Whether the model is again as it was before it was fitted with them, as for the next fold of a k-fold."""
        digests = {entry.get(_UNTRAINED) for entry in self.saved.values()}
        return len(digests) == 1 and None not in digests and digests == {digest_of(model)}


def _agree(one: dict[str, object], other: dict[str, object]) -> bool:
    return are_alike(Stats.from_dict(one), Stats.from_dict(other))


def memento_of(model: object) -> Memento:
    attributes = getattr(model, "__dict__", {})
    if "_dataprof_stats" in attributes:  # a whole model that was pickled before version 0.3
        Memento(attributes.pop("_dataprof_stats")).write(attributes)
    return Memento.read(attributes)


def adopt(model: torch.nn.Module, memento: Memento, state_keys: Collection[str] = ()) -> None:
    """Give a model the memento of the weights that it has loaded, from a state with these keys."""
    memento.write(vars(model))
    named = model.named_modules(remove_duplicate=False) if state_keys else ()
    with_state = {module for name, module in named if f"{name}._extra_state" in state_keys}
    for step in find_normalizers(model) if memento.stats else ():
        entry = memento.stats.get(step.name)
        if entry is None or (step.pinned and not step.filled_by_hand):
            continue
        if step not in with_state or step.stats is None or are_alike(step.stats, Stats.from_dict(entry)):
            step.bind(entry, _weights_around(step, model))


def bind(model: torch.nn.Module, memento: Memento) -> None:
    """The model has been fitted. Steps with other values than the memento's are those of a part, and keep them."""
    memento.write(vars(model))
    for step in find_normalizers(model) if memento.stats else ():
        entry = memento.stats.get(step.name)
        if entry and not step.pinned and (step.entry_for(model) is None or _agree(step.entry_for(model) or {}, entry)):
            step.bind(entry, _weights_around(step, model))


def _weights_around(step: AutoNormalize, module: torch.nn.Module) -> torch.nn.Module:
    """The innermost module that has both the step and weights."""
    for child in module.children():
        if next(child.parameters(), None) is not None and step in find_normalizers(child):
            return _weights_around(step, child)
    return module


def forget_stats(model: torch.nn.Module) -> None:
    """Part a model from the statistics that it was trained with, so that the next ``fit`` computes fresh ones."""
    for module in model.modules():
        if memento_of(module):
            Memento().write(vars(module))
    for step in find_normalizers(model):
        if step.filled_by_hand or not step.pinned:
            step.stats, step.pinned, step.filled_by_hand = None, False, False


def digest_of(model: torch.nn.Module) -> int:
    """Of a few weights from all over the model. Lazy, sharded and meta parameters have none to show."""
    plain = [
        one for one in model.parameters() if type(one) is torch.nn.Parameter and not (one.is_meta or one.is_sparse)
    ]
    chosen = plain[:: -(len(plain) // _PARAMETERS_DIGESTED + 1)]
    return zlib.crc32(repr([one.detach().flatten()[:_VALUES_DIGESTED].tolist() for one in chosen]).encode())


def with_digest(saved: Saved, untrained: int) -> Saved:
    return {name: entry | {_UNTRAINED: untrained} for name, entry in saved.items()}
