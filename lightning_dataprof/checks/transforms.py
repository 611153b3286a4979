"""Rules for steps that run without complaint and still spoil the sample."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..findings import Finding, numbers
from ..pipeline.augmentations import moves_pixels
from ..pipeline.batches import field_name
from ..pipeline.scan import Scan
from ..pipeline.trace import Step
from ..pipeline.values import Value, pooled
from .failures import misread_layout, wrong_channels

Verdict = tuple[str, str, str]  # code, message, fix
_MEANT_TO_PASS = ("Identity", "ToPureTensor", "Lambda")


def step_rules(scan: Scan) -> Iterator[Finding]:
    for calls in scan.steps:
        sample, first = calls[0]
        steps = [step for _, step in calls]
        verdict = (
            misnormalized(steps) or _does_nothing(first) or _skips_field(steps) or _clips(steps) or _scrambles(steps)
        )
        verdict = verdict or misread_layout(first)
        if not verdict and len(first.mean) > 1 and first.got.shape[-3:-2] == (1,) != first.gave.shape[-3:-2]:
            verdict = ("normalize-channels", *wrong_channels(first, sample))
        if verdict:
            note = f"{first.got} {first.got.span} in, {first.gave} {first.gave.span} out"
            yield Finding(verdict[0], "warning", scan.place(sample, first), *verdict[1:], note)


def misnormalized(calls: list[Step]) -> Verdict | None:
    """Whether the mean and std of a normalizing step fit what it is given."""
    step, got = calls[0], pooled(call.got for call in calls)
    if not (step.mean and got.numeric) or step.library == "lightning_dataprof" or min(map(abs, step.std)) == 0:
        return None
    mean, std, settings = float(np.mean(step.mean)), float(np.mean(step.std)), _settings(step)
    for_unit_range = 0.02 < mean < 0.98 and 0.01 < std < 0.7
    earlier = next((other for other in step.lineage() if other.mean and other.gave.lo < 0), None)
    looks_normalized = for_unit_range and got.lo < -0.5 and got.std > 1.5 * std and got.peak < 20
    if got.lo < 0 and (looks_normalized or (earlier and (for_unit_range or earlier.mean == step.mean))):
        culprit = f"{earlier} of {earlier.owner} has" if earlier else "they look as if something has"
        message = f"{step.name} is applied to values in {got.span}: {culprit} already normalized them"
        return "normalized-twice", message, "normalize once: remove one of the two"
    offer = ", or use AutoNormalize()"
    if for_unit_range and got.hi > 16 and got.mean > 2 and got.lo >= 0:
        source = next((other for other in step.lineage() if other.got.dtype != other.gave.dtype), step.previous)
        message = f"{settings} expects values in 0..1 but gets {got.span}"
        message += f": {source} did not rescale them from 0..{_full_scale(got)}" if source else ""
        fix = (
            "pass scale=True to ToDtype"
            if source and source.name == "ToDtype"
            else f"divide by {_full_scale(got)} first"
        )
        if source and "ToTensor" in source.name:
            fix = f"ToTensor rescales uint8 only: keep the data uint8, or divide by {_full_scale(got)}"
        return "normalize-scale", message, fix + offer
    if mean > 2 and 0 <= got.lo < got.hi <= 1.01:
        message = f"{settings} has statistics on the 0..255 scale, but gets values in {got.span}"
        fix = "pass max_pixel_value=1" if step.library == "albumentations" else "divide mean and std by 255"
        return "normalize-scale", message, fix + offer
    if for_unit_range and 0 <= got.lo < got.hi <= 1.01 / 255:
        chain = " and ".join(str(other) for other in step.lineage() if other.gave.hi < other.got.hi / 100)
        message = f"{settings} gets values in {got.span}: they were divided by 255 twice" + (chain and f", by {chain}")
        return "normalize-scale", message, "divide once: ToTensor already scales uint8 to 0..1"
    off_centre = abs(got.mean - mean)
    identity = mean == 0 and std >= 1
    if not identity and got.chw and off_centre > 10 * abs(std) and (off_centre > 1.5 * got.std or mean < got.mean / 10):
        message = f"{settings} does not fit its input, whose mean is {got.mean:.3g} and std {got.std:.3g}"
        return "normalize-scale", message + ": they are on different scales", "take them from this very input" + offer
    return None


def _settings(step: Step) -> str:
    return f"{step.name}(mean={numbers(step.mean)}, std={numbers(step.std)})"


def _full_scale(value: Value) -> int:
    return 255 if value.hi < 300 else 65535


def _does_nothing(step: Step) -> Verdict | None:
    arrays = [value for value in step.inputs.values() if value.kind in ("tensor", "PIL", "ndarray")]
    only_numpy = arrays and all(value.kind == "ndarray" for value in arrays)
    unchanged = step.gave.kind == "ndarray" and step.gave.digest == step.got.digest
    # A v1 step raises on an array whenever it acts, so a torchvision step that never did is judged by that rule.
    if step.library == "torchvision" and only_numpy and unchanged and not step.name.startswith(_MEANT_TO_PASS):
        message = f"{step.name} does nothing: torchvision passes a NumPy ndarray through untouched"
        return "step-does-nothing", message, "put v2.ToImage() first in the chain"
    return None


def _skips_field(calls: list[Step]) -> Verdict | None:
    for step in calls:
        if step.library != "torchvision" or step.inputs.keys() != step.outputs.keys() or not step.got.chw:
            continue
        same = [path for path, value in step.inputs.items() if step.outputs[path].digest == value.digest]
        for path in same if step.gave.digest != step.got.digest else ():
            skipped = step.inputs[path]
            if skipped.kind not in ("tensor", "ndarray") or skipped.size != step.got.size or skipped.lo == skipped.hi:
                continue
            twin = skipped.shape == step.got.shape and not skipped.whole and skipped.digest != step.got.digest
            always = all(
                call.outputs.get(path, skipped).digest == call.inputs.get(path, skipped).digest for call in calls
            )
            if always and not skipped.typed and (moves_pixels(step.name) or (step.mean and twin)):
                message = f"{step.name} changes only the first image and leaves {field_name(path, 'input')} unchanged"
                message += ": v2 transforms skip a second plain tensor, and any NumPy array"
                return "step-skips-field", message, "wrap each in tv_tensors.Image or tv_tensors.Mask"
    return None


def _correlation(a: np.ndarray | None, b: np.ndarray | None) -> float:
    """Mean correlation of matching rows; NaN if there is nothing to compare."""
    if a is None or b is None or a.shape != b.shape:
        return np.nan
    rows = [(x, y) for x, y in zip(np.atleast_2d(a), np.atleast_2d(b)) if x.std() > 0]
    return float(np.mean([np.corrcoef(x, y)[0, 1] if y.std() > 0 else 0.0 for x, y in rows])) if rows else np.nan


def _clips(calls: list[Step]) -> Verdict | None:
    for step in calls:
        got, gave = step.got, step.gave
        if not got.floating or got.probe is None or gave.probe is None or got.probe.shape != gave.probe.shape:
            continue
        if gave.dtype == "uint8":
            for scaled in (got.probe * 255, got.probe):
                outside = (scaled <= -1) | (scaled >= 256)
                wrapped = np.nan_to_num(scaled).astype(np.int64) % 256 == gave.probe
                if outside.mean() > 0.02 and wrapped[outside].mean() > 0.9 and gave.probe[outside].std() > 0:
                    message = f"{step.name} converts values in {got.span} to 8 bits, and they wrap around"
                    return "step-clips", message, f"give {step.name} values in 0..1: move it before Normalize"
        if got.hi > 16 and gave.floating and gave.hi <= 1 and (gave.probe == 1).mean() > 0.5 and step.augmentation:
            message = f"{step.name} clamps float values to 0..1, so these in {got.span} saturate"
            return "step-clips", message, f"divide by 255 before {step.name}, or keep the image uint8"
        normalizer = next((other for other in step.lineage() if other.mean), None)
        in_range = gave.lo >= 0 and gave.hi <= (255 if gave.dtype == "uint8" else 1)
        if normalizer and not step.mean and got.lo < -0.2 and in_range and _correlation(got.probe, gave.probe) < 0.98:
            if gave.whole and gave.dtype != "uint8":
                continue  # a threshold, on purpose
            message = f"{step.name} clamps to 0..1, so after {normalizer.name} it erases every negative value"
            return "step-clips", message, f"move {step.name} before {normalizer.name}"
    return None


def _is_scrambled(before: Value, after: Value) -> bool:
    moved = before.chw is not None and before.chw == after.chw and before.chw[0] > 1 and before.shape != after.shape
    return moved and _correlation(before.head, after.head) > 0.99 and _correlation(before.probe, after.probe) < 0.9


def _scrambles(calls: list[Step]) -> Verdict | None:
    if sum(_is_scrambled(step.got, step.gave) for step in calls) <= len(calls) / 2:
        return None
    step = calls[0]
    message = f"{step.name} moves the channel axis with reshape or view, which scrambles the pixels"
    return "pixels-scrambled", message, "use permute or transpose to go between (H, W, C) and (C, H, W)"


def stored_data_rules(scan: Scan) -> Iterator[Finding]:
    """Rules that compare what a dataset holds with what its `__getitem__` makes of it."""
    feed = scan.feed
    copied_each_epoch = feed.workers and not feed.loader.persistent_workers
    for sample in scan.traced:
        if sample.overwritten_by and not copied_each_epoch:
            message = f"{sample.overwritten_by} works in place on the stored data, so every read changes it again"
            fix = "clone() the sample first, or avoid inplace=True and operators such as += and /="
            yield Finding("stored-data-changed", "warning", scan.place(sample), message, fix)
        made = [*sample.steps[0].inputs.values(), sample.steps[0].gave] if sample.steps else sample.fields.values()
        for name, row in sample.stored.items():
            for value in made:
                if _is_scrambled(row, value):
                    message = f"__getitem__ turns {row} into {value} with reshape or view, which scrambles the pixels"
                    yield Finding(
                        "pixels-scrambled", "warning", scan.place(sample), message, "use permute or transpose"
                    )
                elif (
                    value.kind == "PIL"
                    and 1 in value.size
                    and len(row.shape) > 2
                    and row.shape[0] == 1 < min(row.shape[1:])
                ):
                    message = f"{name} has an extra axis: each entry is {row}, and __getitem__ makes a {value} of it"
                    fix = f"squeeze() that axis out of {name}; ToTensor adds it, and AutoNormalize() needs no .data"
                    yield Finding("extra-axis", "warning", scan.place(sample), message, fix)
