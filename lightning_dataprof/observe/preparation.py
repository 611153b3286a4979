"""How a split's input is prepared, in a few numbers that a checkpoint can keep. It holds no single sample's values."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from .sample import Sample
from .scan import Scan
from .values import Value, pooled

Constants = tuple[tuple[float, ...], tuple[float, ...]]  # the mean and std of a step that normalizes


@dataclass(frozen=True)
class Scale:
    """Of one field in a group of samples."""

    samples: int
    lo: float
    hi: float
    mean: float
    std: float
    is_bytes: bool = False
    is_picture: bool = False
    middle_means: tuple[float, ...] = (-math.inf, math.inf)  # between which the middle half of the samples lies
    middle_stds: tuple[float, ...] = (-math.inf, math.inf)

    @classmethod
    def of(cls, values: Sequence[Value]) -> Scale | None:
        group = [value for value in values if value.numeric]
        if not group:
            return None
        whole = pooled(group)
        means, stds = np.quantile([(value.mean, value.std) for value in group], [0.25, 0.75], 0).T.tolist()
        kind = (whole.dtype == "uint8", whole.chw is not None)
        return cls(len(group), whole.lo, whole.hi, whole.mean, whole.std, *kind, tuple(means), tuple(stds))

    @property
    def peak(self) -> float:
        return max(abs(self.lo), abs(self.hi))

    @property
    def span(self) -> str:
        return f"{self.lo:.3g}..{self.hi:.3g}"


@dataclass(frozen=True)
class Colours:
    """Of pictures with three channels, from before normalization."""

    samples: int
    means: tuple[float, ...]
    tint_error: float  # the standard error of how far a channel is from the mean of all three

    @classmethod
    def of(cls, scan: Scan) -> Colours | None:
        """None unless the samples stand for the whole split: one class has colours of its own."""
        means = np.array([value.rgb_means for value in scan.column(scan.main) if value.rgb_means])
        if not (len(means) and scan.is_spread):
            return None
        for step in reversed(scan.detailed[0].steps if scan.detailed else []):
            if {len(step.mean), len(step.std)} <= {1, 3}:
                means = means * step.std + step.mean
        tints = means - means.mean(1, keepdims=True)
        return cls(len(means), tuple(means.mean(0).tolist()), float(tints.std(0).max()) / math.sqrt(len(means)))


@dataclass
class FirstLayer:
    """What it was given in the first batches of one loader."""

    name: str
    rows: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Preparation:
    constants: Sequence[Constants] = ()
    normalizes: bool | None = None  # in a step that we know; None if no step was seen
    samples: Scale | None = None  # as the dataset gives them
    colours: Colours | None = None
    layer: str = ""  # the model's first
    layer_input: Scale | None = None

    @classmethod
    def of(cls, scan: Scan, layer: FirstLayer | None, auto_normalizes: bool) -> Preparation:
        constants = sorted(constants_in(scan.good))
        normalizes = True if constants or auto_normalizes else False if scan.detailed else None
        samples, fed = Scale.of(scan.column(scan.main)), Scale.of(layer.rows) if layer else None
        return cls(constants, normalizes, samples, Colours.of(scan), layer.name if layer else "", fed)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Preparation:
        parts = {"samples": Scale, "colours": Colours, "layer_input": Scale}
        made = {name: kind(**saved[name]) for name, kind in parts.items() if saved[name]}
        constants = [(tuple(mean), tuple(std)) for mean, std in saved["constants"]]
        return cls(**{**saved, **made, "constants": constants})


def constants_in(samples: Sequence[Sample]) -> set[Constants]:
    steps = (step for sample in samples for step in sample.steps if step.mean)
    return {(tuple(np.round(step.mean, 2).tolist()), tuple(np.round(step.std, 2).tolist())) for step in steps}
