"""The values of the samples of one split."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..findings import Severity
from ..observe.fields import FieldPath, field_name
from ..observe.holdings import MOST_PARTS
from ..observe.roles import Role
from ..observe.sample import Sample
from ..observe.scan import Scan, ScanRecord
from ..observe.values import Value, pooled
from .preprocessing import SCALE_GAP, other_scale
from .registry import FEWEST_SAMPLES, Hit, rule
from .scale import ABOVE_UNIT

_MOST_FIELDS_NAMED = 3
_FEWEST_PICTURES = 16  # that can be called all alike
_ODD_ONE_IN = 20  # samples may differ from the rest, and they still count as nearly all alike
_FEWEST_FOR_A_GAP = 32  # fewer samples leave wide gaps between their peaks by chance
_FEWEST_VALUES = 64  # in a sample, for its peak to say anything of its scale
_JUMP = 50  # times the highest peak so far; wider than SCALE_GAP, since only one batch is seen
_SPIKE = 8  # a peak this many times a sample's usual magnitude is a spike, not a scale
_NO_DATA_MARK = -1000  # marks for missing data, such as -9999, lie below this
_LARGEST_MEMBER = 10**6  # indices, to hold as a set
NON_FINITE_FIX = (
    "fill or drop missing values; if it is in every sample, look for a division by zero std or a log of zero"
)
SAME_SCALE_FIX = "give them the same conversion and normalization as the rest"


@rule("non-finite", "warning", needs=0, fix=NON_FINITE_FIX)
def holds_nan(scan: Scan) -> Iterator[Hit]:
    """NaN may be masked on purpose, so where a model is at hand, only its reaction makes this a warning."""
    affected: defaultdict[FieldPath, list[Sample]] = defaultdict(list)
    for sample in scan.good:
        for path, value in sample.fields.items():
            if value.nonfinite:
                affected[path].append(sample)
    for path, samples in list(affected.items())[:_MOST_FIELDS_NAMED]:
        is_sure = path == scan.main and not scan.setting.with_model
        yield replace(non_finite_hit(scan, path, samples), severity="warning" if is_sure else "note")


def non_finite_hit(scan: Scan, path: FieldPath, samples: list[Sample]) -> Hit:
    sample = min(samples, key=lambda sample: (not sample.steps, sample.index))
    maker = next((step for step in sample.steps if step.gave.nonfinite and not step.got.nonfinite), None)
    message = f"{scan.name(path)} holds {sample.fields[path].nonfinite}"
    message += f" in {len(samples):,} of {len(scan.good):,} samples read" + (f"; {maker} makes it" if maker else "")
    return Hit(message, scan.place().at(sample, maker), samples=samples, subject=path)


@rule(
    "constant-input",
    "warning",
    needs=_FEWEST_PICTURES,
    fix="have __getitem__ use its index",
    follows_from=["step-clips", "normalize-scale", "file-mode"],
)
def all_pictures_alike(scan: Scan) -> Iterator[Hit]:
    pictures, values = scan.fields_with(Role.IMAGE) + scan.fields_with(Role.MASK), scan.column(scan.main)
    if scan.main is None or scan.main not in pictures or len(values) < _FEWEST_PICTURES or not scan.is_spread:
        return
    most_distinct = max(1, len(values) // _ODD_ONE_IN)
    if any(len({value.digest for value in scan.column(path)}) > most_distinct for path in pictures):
        return
    sample = (scan.detailed or scan.good)[0]
    what = f"{scan.name(scan.main)} is {{}} in nearly all of the {len(values):,} samples read"
    if values[0].lo != values[0].hi:
        yield Hit(what.replace("{}", "identical"), scan.place().at(sample))
        return
    message = what.replace("{}", f"constant, {values[0].lo:.3g}")
    wiper = next((step for step in sample.steps if step.got.lo < step.got.hi and step.gave.lo == step.gave.hi), None)
    if wiper:
        message += f"; {wiper.name} turns {wiper.got.dtype} {wiper.got.span} into that"
    elif sample.steps and (stored := sample.steps[0].got).lo == stored.hi:
        message += f"; the stored {stored.dtype} data is all {stored.lo:g} already"
    severity: Severity = "note" if scan.main and not sample.steps else "warning"  # placeholders, as in a smoke test
    fix = "look for a cast to integers, or clipping, that wipes values out"
    yield Hit(message, scan.place().at(sample, wiper), fix, severity)


@rule(
    "file-mode",
    "warning",
    needs=0,
    fix="load it with a loader of your own that rescales, such as np.asarray(image) / 65535",
)
def deep_image_is_clipped(scan: Scan) -> Iterator[Hit]:
    if clipped := [sample for sample in scan.good if sample.clipped]:
        message = f"a 16-bit or float image (mode {clipped[0].file_mode}) is converted to 8 bits by clipping at 255"
        yield Hit(f"{message}, so it comes out mostly white", scan.place().at(clipped[0]), samples=clipped)


@rule("file-mode", "warning", fix="convert every image when opening it; rescale 16-bit ones")
def mode_means_something_else(scan: Scan) -> Iterator[Hit]:
    def is_deep(mode: str) -> bool:
        return mode.startswith(("I", "F"))

    modes = Counter(sample.entry_mode for sample in scan.good if sample.entry_mode)
    if len(modes) < 2 or scan.bad_batch:
        return
    usual = next(mode for mode, _ in modes.most_common() if mode != "P")
    for mode in modes.keys() - {usual, "1"}:
        odd = [sample for sample in scan.good if sample.entry_mode == mode]
        steps = next((sample.steps for sample in odd if sample.steps), [])
        # What counts is the mode in which an image becomes numbers; a step before that may mend it.
        last = next((step.got.mode for step in steps if step.got.kind == "PIL" != step.gave.kind), usual)
        if last == mode and (mode in ("P", "CMYK", "YCbCr") or is_deep(mode) != is_deep(usual)):
            meaning = "palette indices are read as brightness" if mode == "P" else "values mean something else"
            message = f"this file has mode {mode} where most have {usual}, so its {meaning}"
            fix = f"convert every image when opening it: Image.open(path).convert({usual!r}); rescale 16-bit ones"
            yield Hit(message, scan.place().at(odd[0]), fix, samples=odd, subject=mode)


_EXPLAIN_OUTLIERS = ["file-mode", "stored-data-changed"]


@rule("scale-outlier", "warning", fix=SAME_SCALE_FIX, follows_from=_EXPLAIN_OUTLIERS)
def member_on_another_scale(scan: Scan) -> Iterator[Hit]:
    """Members of a ConcatDataset with statistics of their own are fine: they end on one scale."""
    parts = scan.loader.parts
    if scan.main is None or not 1 < len(parts) <= MOST_PARTS:
        return
    members = [set(map(int, part.outer)) if len(part.outer) < _LARGEST_MEMBER else set() for part in parts]
    groups = [[sample for sample in scan.good if sample.index in member] for member in members]
    for part, group in list(zip(parts, groups))[1:]:
        if both := other_scale(scan.main, group, groups[0]):
            message = f"ConcatDataset member {part.member} is on another scale: {scan.name(scan.main)} has {both[0]}"
            yield Hit(f"{message}, but {both[1]} in {parts[0].member}", scan.place().at(group[0]))


@rule("scale-outlier", "warning", needs=_FEWEST_FOR_A_GAP, fix=SAME_SCALE_FIX, follows_from=_EXPLAIN_OUTLIERS)
def samples_on_another_scale(scan: Scan) -> Iterator[Hit]:
    """The samples fall into two groups by their peaks, with a wide gap and nothing in between."""
    path = scan.main
    dense = [
        s for s in scan.good if (v := s.fields.get(path or ())) and v.hi > v.lo and math.prod(v.shape) >= _FEWEST_VALUES
    ]
    if path is None or len(dense) < FEWEST_SAMPLES:
        return
    dense.sort(key=lambda sample: sample.fields[path].peak)
    peaks = np.array([sample.fields[path].peak for sample in dense])
    cut = int((peaks[1:] / peaks[:-1]).argmax()) + 1
    low, high = dense[:cut], dense[cut:]
    below, above = pooled(scan.column(path, low)), pooled(scan.column(path, high))
    odd, usual = (high, below) if len(high) <= len(low) else (low, above)
    only_dark = odd is low and (below.hi > 1 or below.whole)  # nearly black pictures among bright ones
    apart = peaks[cut] > SCALE_GAP * peaks[cut - 1] and above.std > SCALE_GAP * below.std
    if apart and above.peak > ABOVE_UNIT and not only_dark and not _is_spike(above):
        message = f"{scan.name(path)} is on another scale here: {odd[0].fields[path].span}"
        marks_gaps = above.lo < _NO_DATA_MARK and above.hi < SCALE_GAP * below.peak
        fix = f"if {above.lo:.4g} marks missing data, mask or fill it; AutoNormalize takes it as nodata="
        yield Hit(
            f"{message}, where the rest lie in {usual.span}",
            scan.place().at(odd[0]),
            fix if marks_gaps else "",
            samples=odd,
        )


def _is_spike(value: Value) -> bool:
    return value.peak >= _SPIKE * math.hypot(value.mean, value.std)


@dataclass
class BatchPeak(ScanRecord):
    """The range of the pictures in one batch of the run, beside the highest peak met before."""

    path: FieldPath
    lo: float
    hi: float
    known_peak: float
    sample: Sample | None  # that holds the peak


@rule("scale-outlier", "warning", needs=0, fix=SAME_SCALE_FIX, follows_from=_EXPLAIN_OUTLIERS)
def batch_jumps_in_scale(batch: BatchPeak) -> Iterator[Hit]:
    if max(-batch.lo, batch.hi) > max(_JUMP * batch.known_peak, ABOVE_UNIT):
        message = f"{field_name(batch.path)} jumps in scale, from at most {batch.known_peak:.3g}"
        yield Hit(f"{message} to {batch.lo:.3g}..{batch.hi:.3g}", batch.place().at(batch.sample))
