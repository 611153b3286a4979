"""Rules for segmentation masks that were treated as pictures, or apart from their picture."""

from __future__ import annotations

from collections.abc import Iterator

from ..findings import Finding
from ..pipeline.augmentations import moves_pixels
from ..pipeline.batches import Path, field_name
from ..pipeline.samples import Sample
from ..pipeline.scan import Scan
from ..pipeline.trace import Step
from ..pipeline.values import MOST_CLASSES

_BLENDING = ("linear", "cubic", "lanczos", "box", "hamming", "area")


def mask_rules(scan: Scan) -> Iterator[Finding]:
    for sample in scan.traced:
        image = sample.fields.get(scan.main or ())
        if image is None or not image.chw or image.mask_like:
            continue
        for path, mask in sample.fields.items():
            if path != scan.main and mask.chw and mask.chw[0] == 1 and (mask.whole or mask.hi < 0.13):
                yield from _changed_values(scan, sample, path)
                if mask.mask_like and mask.size == image.size and mask.levels > 1:
                    yield from _misaligned(scan, sample, path)


def _changed_values(scan: Scan, sample: Sample, path: Path) -> Iterator[Finding]:
    final, name = sample.fields[path], f"the mask, {field_name(path)}"
    for step in sample.steps:
        for key, got in step.inputs.items():
            gave = step.outputs.get(key)
            if gave is None or not got.mask_like or got.levels < 2 or gave.size != final.size:
                continue
            place = scan.place(sample, step)
            wiped = all(value.lo == value.hi for value in scan.column(path))
            if (
                not gave.whole
                and gave.hi < got.hi / 100
                and (wiped or (final.hi == gave.hi and got.hi <= MOST_CLASSES))
            ):
                message = f"{step.name} divides the class ids of {name}, by 255; they end up "
                message += f"all {final.hi:g}" if wiped else f"in {final.span}"
                yield Finding("mask-values", "warning", place, message, "convert masks with PILToTensor()")
            elif final.whole and _blends(step, key) and (got.levels > 2 or final.levels > 2) and final.levels > 1:
                message = f"{step.name} interpolates {name} ({step.interpolation or 'not nearest'})"
                message += ", which invents classes along the borders"
                fix = "use nearest interpolation for masks, as InterpolationMode.NEAREST and tv_tensors.Mask do"
                yield Finding("mask-values", "warning", place, message, fix)


def _blends(step: Step, key: Path) -> bool:
    got, gave = step.inputs[key], step.outputs[key]
    if got.size == gave.size and not moves_pixels(step.name):
        return False
    new_values = not gave.whole or gave.levels > got.levels + 1  # padding may add one
    # Where every id between two neighbours is a class too, the values alone show nothing.
    obeys = not got.typed and got.mode not in ("P", "1") and step.library in ("torchvision", "PIL", "torch")
    resampled = got.digest != gave.digest and any(word in step.interpolation for word in _BLENDING)
    return new_values or (obeys and resampled)


def _misaligned(scan: Scan, sample: Sample, path: Path) -> Iterator[Finding]:
    moves = [step for step in sample.steps if step.augmentation and moves_pixels(step.name)]
    on_mask = [step for step in moves if any(value.mask_like for value in step.inputs.values())]
    for step in moves:
        if len(step.inputs) > 1 or step.got.mask_like:
            continue
        twins = [other for other in on_mask if other.name == step.name]
        if twins and all(other.random_state != step.random_state for other in twins):
            how = "is drawn separately for the image and for its mask"
        elif not on_mask and _stands_still(scan, path):
            how = "moves the image but not its mask"
        else:
            continue
        message = f"{step.name} {how}, {field_name(path)}, so they no longer line up"
        fix = "transform them together: v2.Compose([...])(image, tv_tensors.Mask(mask))"
        yield Finding("mask-misaligned", "warning", scan.place(sample, step), message, fix)


def _stands_still(scan: Scan, path: Path) -> bool:
    """A mask of its own for each sample, the same on every read: not one made at random or from the moved image."""
    own = len({value.digest for value in scan.column(path, scan.traced)}) > len(scan.traced) / 2 > 2
    return own and not any(path in sample.varies for sample in scan.traced)
