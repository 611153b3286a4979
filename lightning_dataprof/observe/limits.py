"""The values that an operation of the model can take: its classes, or the rows of its table."""

from __future__ import annotations

import enum
from dataclasses import dataclass

import torch

from ..words import counted
from .operations import BINARY_LOSSES, CLASS_LOSSES, LOOKUPS, Operation
from .values import Value

_FEW_LABELS = 128  # up to here a list is quicker than a kernel, and this runs on every batch


class Limited(enum.Enum):
    LABEL = "label"
    ID = "id"
    POSITION = "position"
    TARGET = "target"


@dataclass(frozen=True)
class Limit:
    """One argument of an operation takes values from 0 to `highest`, and `ignored`."""

    argument: int
    highest: float
    ignored: int | None
    what: Limited
    set_by: str  # such as "layer table (Embedding) has 50 rows,"
    fatal: bool = True  # a value outside it crashes

    def breach(self, values: torch.Tensor) -> tuple[float, float] | None:
        """The lowest and highest value, if either is outside the limit."""
        if not values.numel():
            return None
        few = values.ndim == 1 and len(values) <= _FEW_LABELS
        ends = values.tolist() if few else [end.item() for end in values.aminmax()]
        lo, hi = min(ends), max(ends)
        if not (lo < 0 or hi > self.highest):
            return None
        if self.ignored is not None and (ignored := values == self.ignored).any():
            return self.breach(values[~ignored])
        return lo, hi

    def excludes(self, value: Value) -> bool:
        return value.numeric and any(
            end != self.ignored and not 0 <= end <= self.highest for end in (value.lo, value.hi)
        )


def limit_of(operation: Operation) -> Limit | None:
    name = operation.name
    if name == "one_hot":
        classes = operation.keywords.get("num_classes", [*operation.arguments, -1][1])
        return Limit(0, classes - 1, None, Limited.LABEL, f"one_hot makes {classes} classes,") if classes > 0 else None
    first, second = [*operation.arguments, None, None][:2]
    if not (isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor)):
        return None
    if name in LOOKUPS and not first.is_floating_point():
        too_long = first.ndim and not operation.lineages[0].fields and first.shape[-1] > len(second)
        what = Limited.POSITION if too_long and not first.is_meta and first.max() == first.shape[-1] - 1 else Limited.ID
        return Limit(0, len(second) - 1, None, what, f"{operation} has {len(second)} rows,")
    if name in CLASS_LOSSES and second.dtype == torch.int64 and first.ndim and second.ndim == first.ndim - 1:
        classes = first.shape[1] if first.ndim > 1 else len(first)
        set_by = f"the model gives {name} {counted(classes, 'output')},"
        return Limit(1, classes - 1, operation.keywords.get("ignore_index", -100), Limited.LABEL, set_by)
    if name in BINARY_LOSSES and second.is_floating_point():
        return Limit(1, 1, None, Limited.TARGET, f"{name} needs values in", fatal=name == "binary_cross_entropy")
    return None
