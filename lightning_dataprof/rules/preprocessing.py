"""Splits that are not prepared as the training split is."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..findings import Place, Severity
from ..observe.fields import FieldPath
from ..observe.sample import Sample
from ..observe.scan import Comparison, Scan, ScanRecord
from ..observe.values import Value, pooled
from ..words import numbers
from .registry import FEWEST_SAMPLES, Hit, rule
from .scale import ABOVE_UNIT, UNIT_TOP

SCALE_GAP = 20  # times; wider than any difference in content, and narrower than a forgotten 255
_STDS_APART = 1.8  # times; normalizing pictures widens them at least this much
_ROUNDING = 0.1  # of the std; published constants for one dataset differ by less
_NORMALIZED_LOW = -0.4
_STANDARD_MEAN, _STANDARD_STDS = 0.3, (0.6, 1.5)  # of values that have been standardized
_RAW_MEAN, _RAW_STDS_APART = 10, 3  # and of ones that clearly have not
_FEWEST_FOR_COLOUR = 16
_STANDARD_ERRORS = 5  # by which two splits' colours must differ
_BETTER_FIT = 3  # times, by which another channel order must fit better
_FIX = "prepare every split as the training split is prepared; AutoNormalize() does that"
_EXPLAIN_IT = ["normalize-scale", "normalized-twice", "step-clips", "stored-data-changed", "scale-outlier"]
Constants = tuple[tuple[float, ...], tuple[float, ...]]


def _comparable(comparison: Comparison) -> FieldPath | None:
    """The main field, if both splits have it. Raw bytes are left for a later stage, which the model will show."""
    scan, train = comparison.scan, comparison.train
    if scan.main is None or scan.main != train.main:
        return None
    is_bytes = [one.typical[0].fields[scan.main].dtype == "uint8" for one in (scan, train)]
    return scan.main if is_bytes[0] == is_bytes[1] else None


def _constants(samples: Sequence[Sample]) -> set[Constants]:
    steps = (step for sample in samples for step in sample.steps if step.mean)
    return {(tuple(np.round(step.mean, 2).tolist()), tuple(np.round(step.std, 2).tolist())) for step in steps}


def other_constants(mine: Sequence[Sample], theirs: Sequence[Sample]) -> tuple[Constants, Constants] | None:
    """Those of each group, if both normalize and differ by more than rounding would explain."""
    a, b = _constants(mine), _constants(theirs)
    if not (a and b) or a & b:
        return None
    one, other = min(a), min(b)
    same_channels = len({len(one[0]), len(other[0])} - {1}) <= 1
    if same_channels and all(
        np.all(np.abs(np.subtract(x, y)) <= _ROUNDING * np.abs(other[1])) for x, y in zip(one, other)
    ):
        return None
    return one, other


@rule("split-preprocessing", "warning", needs=0, fix=_FIX, follows_from=_EXPLAIN_IT)
def normalized_with_other_constants(comparison: Comparison) -> Iterator[Hit]:
    if _comparable(comparison) is not None and (both := other_constants(comparison.scan.good, comparison.train.good)):
        mine, theirs = (f"Normalize(mean={numbers(mean)}, std={numbers(std)})" for mean, std in both)
        yield Hit(f"{comparison.scan.loader.name} is preprocessed differently: it has {mine}, but train has {theirs}")


@rule("split-preprocessing", "warning", fix=_FIX, follows_from=_EXPLAIN_IT)
def on_another_scale(comparison: Comparison) -> Iterator[Hit]:
    scan, path = comparison.scan, _comparable(comparison)
    if path is not None and (both := other_scale(path, scan.good, comparison.train.good)):
        # A transfer hook may make up for a missing step; the first layer's input will tell.
        severity: Severity = "note" if scan.setting.has_transfer_hooks else "warning"
        message = f"{scan.loader.name} is preprocessed differently: it has {both[0]}, but train has {both[1]}"
        yield Hit(message, severity=severity)


def other_scale(path: FieldPath, mine: Sequence[Sample], theirs: Sequence[Sample]) -> tuple[str, str] | None:
    """A phrase for each of two groups of samples that should be on one scale, if they are not."""
    columns = [[sample.fields[path] for sample in group if path in sample.fields] for group in (mine, theirs)]
    normalizes = [bool(_constants(group)) for group in (mine, theirs)]
    both_traced = all(any(sample.detailed for sample in group) for group in (mine, theirs))
    if not scales_differ(columns[0], columns[1], only_one_normalizes=both_traced and normalizes[0] != normalizes[1]):
        return None
    first, second = (
        f"values in {pooled(column).span} ({'' if has_step else 'no '}Normalize step)"
        for column, has_step in zip(columns, normalizes)
    )
    return first, second


def scales_differ(mine: Sequence[Value], theirs: Sequence[Value], only_one_normalizes: bool = False) -> bool:
    a, b = pooled(mine), pooled(theirs)
    if not (a.std > 0 and b.std > 0) or (a.dtype == "uint8") != (b.dtype == "uint8"):
        return False
    stds_apart = max(a.std, b.std) / min(a.std, b.std)
    if only_one_normalizes and (stds_apart > _STDS_APART or abs(a.mean - b.mean) > min(a.std, b.std)):
        return True
    if _overlap_in_magnitude(mine, theirs):  # then it may be chance which samples were read
        return False
    scales = {_usual_scale(a), _usual_scale(b)}
    if a.chw and b.chw and len(scales - {None}) == 2 and stds_apart > _STDS_APART:
        return True
    standard, other = sorted((a, b), key=lambda value: abs(value.mean) + abs(value.std - 1))
    is_standardized = abs(standard.mean) < _STANDARD_MEAN and _STANDARD_STDS[0] < standard.std < _STANDARD_STDS[1]
    if is_standardized and abs(other.mean) > _RAW_MEAN and stds_apart > _RAW_STDS_APART:
        return True
    return stds_apart > SCALE_GAP and max(a.peak, b.peak) > SCALE_GAP * min(a.peak, b.peak)


def _overlap_in_magnitude(mine: Sequence[Value], theirs: Sequence[Value]) -> bool:
    """Whether the middle halves of the two groups meet, in their spread and in their mean alike."""

    def meet(measure: str) -> bool:
        a, b = (np.nanquantile([getattr(value, measure) for value in group], [0.25, 0.75]) for group in (mine, theirs))
        return bool(a[0] <= b[1] and b[0] <= a[1])

    return meet("std") and meet("mean")


def _usual_scale(value: Value) -> float | None:
    """The top of the usual scale that some pictures are on: 1, 255, or infinity once they are normalized."""
    if value.lo < 0:
        return math.inf if value.lo < _NORMALIZED_LOW and value.peak < ABOVE_UNIT else None
    if value.hi <= UNIT_TOP:
        return 1
    return 255 if ABOVE_UNIT < value.hi < 256 else None


def is_like_train(scan: Scan, train: Scan) -> bool:
    """Whether the model gets the same kind of batch from both."""
    if scan.main is None or not train.typical or scan.loader.collate is not train.loader.collate:
        return False
    mine, theirs = ([(path, v.shape, v.dtype) for path, v in one.typical[0].fields.items()] for one in (scan, train))
    if mine != theirs or other_constants(scan.detailed, train.detailed):
        return False
    return not other_scale(scan.main, scan.detailed, train.detailed)


@rule(
    "split-preprocessing",
    "warning",
    needs=_FEWEST_FOR_COLOUR,
    fix="read every split the same way; after cv2.imread, convert with cv2.COLOR_BGR2RGB",
    follows_from=_EXPLAIN_IT,
)
def channels_in_another_order(comparison: Comparison) -> Iterator[Hit]:
    """The splits' colours differ beyond doubt, and agree once the channels of one are put in another order."""
    mine, theirs = _colours(comparison.scan), _colours(comparison.train)
    are_spread = comparison.scan.is_spread and comparison.train.is_spread  # one class has colours of its own
    if _comparable(comparison) is None or not are_spread or min(len(mine), len(theirs)) < _FEWEST_FOR_COLOUR:
        return
    tints = [colours - colours.mean(1, keepdims=True) for colours in (mine, theirs)]
    error = math.hypot(*(float(tint.std(0).max()) / math.sqrt(len(tint)) for tint in tints))

    def distance(order: tuple[int, ...]) -> float:
        return float(np.abs(mine.mean(0)[list(order)] - theirs.mean(0)).max())

    best, as_it_is = min(itertools.permutations(range(3)), key=distance), distance((0, 1, 2))
    if as_it_is > 2 * _STANDARD_ERRORS * error and as_it_is > _BETTER_FIT * distance(best):
        order = "".join("RGB"[best.index(channel)] for channel in range(3))
        message = f"the channels look swapped ({order} against RGB): their means are {numbers(mine.mean(0))}"
        yield Hit(f"{message} in {comparison.scan.loader.name}, {numbers(theirs.mean(0))} in train")


def _colours(scan: Scan) -> np.ndarray:
    """Each sample's three channel means, from before normalization."""
    means = np.array([value.rgb_means for value in scan.column(scan.main) if value.rgb_means]).reshape(-1, 3)
    for step in reversed(scan.detailed[0].steps if scan.detailed else []):
        if {len(step.mean), len(step.std)} <= {1, 3}:
            means = means * step.std + step.mean
    return means


@dataclass
class FirstInputs(ScanRecord):
    """The pictures that the first layer was given in the first batch of another split, and of train."""

    layer: str
    mine: list[Value]
    trains: list[Value]

    def place(self) -> Place:
        return replace(self.scan.place(), splits=frozenset([self.split, "train"]))

    def rests_on(self, samples: int) -> bool:
        return min(len(self.mine), len(self.trains)) >= samples


@rule(
    "split-preprocessing",
    "warning",
    needs=FEWEST_SAMPLES,
    fix="scale and normalize every split alike, in the transfer hooks and steps too",
    follows_from=_EXPLAIN_IT,
)
def first_layer_gets_another_scale(inputs: FirstInputs) -> Iterator[Hit]:
    if scales_differ(inputs.mine, inputs.trains):
        mine, trains = pooled(inputs.mine).span, pooled(inputs.trains).span
        yield Hit(f"{inputs.layer} gets values in {mine} from {inputs.scan.loader.name}, but {trains} from train")
