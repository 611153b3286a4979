"""Rules on the values of the samples of one split."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ..findings import Finding, Severity, numbers
from ..pipeline.batches import Path
from ..pipeline.samples import Sample
from ..pipeline.scan import Scan
from ..pipeline.values import Value, pooled

_SCALE_GAP = 20  # between the peaks of two samples with none in between


def non_finite(scan: Scan, model_decides: bool) -> Iterator[Finding]:
    """NaN may be masked on purpose, so where a model is at hand, only its reaction makes this a warning."""
    holders: defaultdict[Path, list[Sample]] = defaultdict(list)
    for sample in scan.good:
        for path, value in sample.fields.items():
            if value.nonfinite:
                holders[path].append(sample)
    for path, samples in list(holders.items())[:3]:
        yield non_finite_finding(scan, path, samples, "warning" if path == scan.main and not model_decides else "note")


def non_finite_finding(scan: Scan, path: Path, samples: list[Sample], severity: Severity) -> Finding:
    sample = min(samples, key=lambda sample: (not sample.steps, sample.index))
    maker = next((step for step in sample.steps if step.gave.nonfinite and not step.got.nonfinite), None)
    message = f"{scan.name(path)} holds {sample.fields[path].nonfinite}"
    message += f" in {len(samples):,} of {len(scan.good):,} samples read" + (f"; {maker} makes it" if maker else "")
    fix = "fill or drop missing values; if it is in every sample, look for a division by zero std or a log of zero"
    names = tuple(map(str, samples))
    return Finding("non-finite", severity, scan.place(sample, maker), message, fix, samples=names, subject=str(path))


def constant_input(scan: Scan) -> Iterator[Finding]:
    values = scan.column(scan.main)
    if len(values) < 16 or not values[0].chw or any(sample.clipped for sample in scan.good):
        return
    others_vary = any(
        value.chw and value.digest != scan.good[0].fields.get(path, value).digest
        for path, value in scan.good[-1].fields.items()
        if path != scan.main
    )
    if others_vary or len({value.digest for value in values}) > max(1, len(values) // 20):
        return
    flat = values[0].lo == values[0].hi or len({round(value.mean, 6) for value in values}) == 1 == values[0].levels
    sample = scan.traced[0] if scan.traced else scan.good[0]
    step = next((s for s in sample.steps if s.got.lo < s.got.hi and s.gave.lo == s.gave.hi), None)
    if step is None and scan.main and not sample.steps and flat:
        severity: Severity = "note"  # placeholder data, as in a smoke test
    else:
        severity = "warning"
    what = f"constant, {values[0].lo:.3g}" if flat else "identical"
    message = f"{scan.name(scan.main or ())} is {what} in nearly all of the {len(values):,} samples read"
    message += f"; {step.name} turns {step.got.dtype} {step.got.span} into that" if step else ""
    if step is None and flat and sample.steps and sample.steps[0].got.lo == sample.steps[0].got.hi:
        message += f"; the stored {sample.steps[0].got.dtype} data is all {sample.steps[0].got.lo:g} already"
    fix = (
        "look for a cast to integers, or clipping, that wipes values out" if flat else "have __getitem__ use its index"
    )
    yield Finding("constant-input", severity, scan.place(sample, step), message, fix)


def file_modes(scan: Scan) -> Iterator[Finding]:
    if clipped := [sample for sample in scan.good if sample.clipped]:
        message = f"a 16-bit or float image (mode {clipped[0].file_mode}) is converted to 8 bits by clipping at 255"
        fix = "load it with a loader of your own that rescales, such as np.asarray(image) / 65535"
        message += ", so it comes out mostly white"
        yield Finding("file-mode", "warning", scan.place(clipped[0]), message, fix, samples=tuple(map(str, clipped)))
    modes = Counter(sample.entry for sample in scan.good if sample.entry)
    if len(modes) < 2 or scan.bad_batch:
        return
    usual = next(mode for mode, _ in modes.most_common() if mode != "P")
    for mode in modes.keys() - {usual, "1"}:
        odd = [sample for sample in scan.good if sample.entry == mode]
        steps = next((sample.steps for sample in odd if sample.steps), [])
        # What counts is the mode in which an image becomes numbers; a step before that may mend it.
        last = next((step.got.mode for step in steps if step.got.kind == "PIL" != step.gave.kind), usual)
        if last == mode and (
            mode in ("P", "CMYK", "YCbCr") or mode.startswith(("I", "F")) != usual.startswith(("I", "F"))
        ):
            meaning = "palette indices are read as brightness" if mode == "P" else "values mean something else"
            message = f"this file has mode {mode} where most have {usual}, so its {meaning}"
            fix = f"convert every image when opening it: Image.open(path).convert({usual!r}); rescale 16-bit ones"
            names = tuple(map(str, odd))
            yield Finding("file-mode", "warning", scan.place(odd[0]), message, fix, samples=names, subject=mode)


def scale_of(value: Value) -> str:
    """Which of the usual scales some images are on; empty if it is none of them."""
    if not value.numeric or value.lo == value.hi:
        return ""
    if value.lo >= 0:
        return "0..1" if value.hi <= 1.001 else "0..255" if 16 < value.hi <= 255.5 else ""
    return "normalized" if value.lo < -0.4 and value.peak < 16 else ""


def normalizers(samples: list[Sample]) -> set[tuple[tuple[float, ...], tuple[float, ...]]]:
    steps = (step for sample in samples for step in sample.steps if step.mean)
    return {(tuple(np.round(step.mean, 2).tolist()), tuple(np.round(step.std, 2).tolist())) for step in steps}


def other_preprocessing(path: Path | None, mine: list[Sample], theirs: list[Sample]) -> tuple[str, str] | None:
    """How two groups of samples that should be prepared alike are not, as a phrase for each."""
    a, b = (pooled(sample.fields[path] for sample in group if path in sample.fields) for group in (mine, theirs))
    if not (a.numeric and b.numeric) or (a.dtype == "uint8") != (b.dtype == "uint8"):
        return None  # raw bytes are left for a later stage, which the first layer's input will show
    steps = [normalizers(group) for group in (mine, theirs)]
    if all(steps) and not steps[0] & steps[1] and not _alike(min(steps[0]), min(steps[1])):
        return tuple(f"Normalize(mean={numbers(min(s)[0])}, std={numbers(min(s)[1])})" for s in steps)  # type: ignore[return-value]
    if scale_differs(a, b, evidence=bool(steps[0]) != bool(steps[1])):
        first, second = (f"values in {v.span} ({'' if s else 'no '}Normalize step)" for v, s in zip((a, b), steps))
        return first, second
    return None


def _alike(a: tuple[tuple[float, ...], ...], b: tuple[tuple[float, ...], ...]) -> bool:
    """Whether two normalizations differ by no more than rounding their constants would explain."""
    if len({len(a[0]), len(b[0])} - {1}) > 1:
        return False
    return all(bool(np.all(np.abs(np.subtract(x, y)) <= 0.1 * np.abs(b[1]))) for x, y in zip(a, b))


def alike(scan: Scan, other: Scan) -> bool:
    if not (scan.typical and other.typical) or scan.feed.collate is not other.feed.collate:
        return False
    mine, theirs = ([(path, v.shape, v.dtype) for path, v in one.typical[0].fields.items()] for one in (scan, other))
    return mine == theirs and not other_preprocessing(scan.main, scan.typical[:64], other.typical[:64])


def scale_differs(a: Value, b: Value, evidence: bool = False) -> bool:
    if not (a.std > 0 and b.std > 0):
        return False
    apart = max(a.std, b.std) / min(a.std, b.std)
    on_other_scales = bool(a.chw and b.chw and scale_of(a) and scale_of(b)) and scale_of(a) != scale_of(b)
    shifted = abs(a.mean - b.mean) > min(a.std, b.std)
    gap = max(a.peak, b.peak) > _SCALE_GAP * min(a.peak, b.peak) and apart > _SCALE_GAP
    standard, other = sorted((a, b), key=lambda value: abs(value.mean) + abs(value.std - 1))
    gap |= abs(standard.mean) < 0.3 and 0.6 < standard.std < 1.5 and abs(other.mean) > 10 and apart > 3
    return gap or ((on_other_scales or evidence) and (apart > 1.8 or (evidence and shifted)))


def scale_outliers(scan: Scan) -> Iterator[Finding]:
    path, parts = scan.main, scan.feed.parts
    if path is None:
        return
    name, fix = scan.name(path), "give them the same conversion and normalization as the rest"
    if 1 < len(parts) <= 16:
        members = [set(map(int, part.outer)) if len(part.outer) < 10**6 else set() for part in parts]
        groups = [[sample for sample in scan.good if sample.index in member] for member in members]
        for part, group in list(zip(parts, groups))[1:]:
            # Members with statistics of their own are fine: they end on one scale.
            if (both := other_preprocessing(path, group, groups[0])) and both[0].startswith("values"):
                message = f"ConcatDataset member {part.member} is on another scale: {name} has {both[0]}"
                message += f", but {both[1]} in {parts[0].member}"
                yield Finding("scale-outlier", "warning", scan.place(group[0]), message, fix)
                return
    dense = [s for s in scan.good if (v := s.fields.get(path)) and v.hi > v.lo and math.prod(v.shape) >= 64]
    dense.sort(key=lambda sample: sample.fields[path].peak)
    peaks = np.array([sample.fields[path].peak for sample in dense])
    if len(dense) < 8:
        return
    cut = int((peaks[1:] / peaks[:-1]).argmax()) + 1
    low, high = dense[:cut], dense[cut:]
    below, above = (pooled(scan.column(path, group)) for group in (low, high))
    odd, usual = (high, below) if len(high) <= len(low) else (low, above)
    # A spike is not a scale, and neither is a nearly black picture among bright ones.
    rescaled = above.std > _SCALE_GAP * below.std and (odd is high or (below.hi <= 1 and not below.whole))
    if peaks[cut] > _SCALE_GAP * peaks[cut - 1] and above.peak > 16 and rescaled and _is_dense(above):
        message = f"{name} is on another scale here: {odd[0].fields[path].span}, where the rest lie in {usual.span}"
        if above.lo < -1000 and above.hi < 100 * below.peak:
            fix = f"if {above.lo:.4g} marks missing data, mask or fill it; AutoNormalize takes it as nodata="
        yield Finding("scale-outlier", "warning", scan.place(odd[0]), message, fix, samples=tuple(map(str, odd)))


def _is_dense(value: Value) -> bool:
    return value.peak < 8 * math.hypot(value.mean, value.std)
