"""Segmentation masks that were treated as pictures, or apart from their picture."""

from __future__ import annotations

from collections.abc import Iterator

from ..observe.fields import FieldPath, field_name
from ..observe.libraries import blends, moves_pixels
from ..observe.roles import Role
from ..observe.sample import Sample
from ..observe.scan import Scan
from ..observe.trace import Step
from ..observe.values import MOST_CLASSES, Value
from .registry import Hit, rule
from .scale import is_divided


def _masks(scan: Scan) -> Iterator[tuple[Sample, FieldPath, Value]]:
    """Each mask of each traced sample whose input is a picture."""
    for sample in scan.detailed if scan.main in scan.fields_with(Role.IMAGE) else ():
        if any(not image.mask_like for image in scan.column(scan.main, [sample])):
            yield from (
                (sample, path, sample.fields[path]) for path in scan.fields_with(Role.MASK) if path in sample.fields
            )


def _steps_on(sample: Sample, mask: Value) -> Iterator[tuple[Step, Value, Value]]:
    """The steps that were given class ids and gave something of the mask's size, with both of those."""
    for step in sample.steps:
        for key, got in step.inputs.items():
            gave = step.outputs.get(key)
            if gave is not None and got.mask_like and got.levels > 1 and gave.size == mask.size:
                yield step, got, gave


@rule("mask-values", "warning", fix="convert masks with PILToTensor()")
def ids_are_divided(scan: Scan) -> Iterator[Hit]:
    """A mask of 0 and 255 that becomes 0 and 1 is fine. Small ids that end as fractions, or as nothing, are not."""
    for sample, path, mask in _masks(scan):
        for step, got, gave in _steps_on(sample, mask):
            if gave.whole or not is_divided(got, gave):
                continue
            message = f"{step.name} divides the class ids of the mask, {field_name(path)}, by 255; they end up"
            if all(value.lo == value.hi for value in scan.column(path)):
                yield Hit(f"{message} all {mask.hi:g}", scan.place().at(sample, step))
            elif mask.hi == gave.hi and got.hi <= MOST_CLASSES:
                yield Hit(f"{message} in {mask.span}", scan.place().at(sample, step))


@rule(
    "mask-values",
    "warning",
    needs=0,
    fix="use nearest interpolation for masks, as InterpolationMode.NEAREST and tv_tensors.Mask do",
)
def ids_are_interpolated(scan: Scan) -> Iterator[Hit]:
    for sample, path, mask in _masks(scan):
        for step, got, gave in _steps_on(sample, mask):
            has_ids_in_between = max(got.levels, mask.levels) > 2 and mask.levels > 1
            if mask.whole and has_ids_in_between and _blends(step, got, gave):
                how = step.interpolation or "not nearest"
                message = f"{step.name} interpolates the mask, {field_name(path)} ({how})"
                yield Hit(f"{message}, which invents classes along the borders", scan.place().at(sample, step))


def _blends(step: Step, got: Value, gave: Value) -> bool:
    if got.size == gave.size and not moves_pixels(step.known_name):
        return False
    has_new_values = not gave.whole or gave.levels > got.levels + 1  # padding may add one
    # Where every id between two neighbours is a class too, the values alone show nothing.
    obeys = not got.subclass and got.mode not in ("P", "1") and step.library in ("torchvision", "PIL", "torch")
    return has_new_values or (obeys and got.digest != gave.digest and blends(step.interpolation))


@rule("mask-misaligned", "warning", fix="transform them together: v2.Compose([...])(image, tv_tensors.Mask(mask))")
def moved_apart(scan: Scan) -> Iterator[Hit]:
    for sample, path, mask in _masks(scan):
        if not (mask.mask_like and mask.levels > 1 and mask.size == scan.column(scan.main, [sample])[0].size):
            continue
        moves = [step for step in sample.steps if step.augmentation and moves_pixels(step.known_name)]
        on_mask = [step for step in moves if any(value.mask_like for value in step.inputs.values())]
        for step in (step for step in moves if len(step.inputs) == 1 and not step.got.mask_like):
            twins = [other for other in on_mask if other.name == step.name]
            if twins and all(other.random_state != step.random_state for other in twins):
                how = "is drawn separately for the image and for its mask"
            elif not on_mask and _stands_still(scan, path):
                how = "moves the image but not its mask"
            else:
                continue
            yield Hit(
                f"{step.name} {how}, {field_name(path)}, so they no longer line up", scan.place().at(sample, step)
            )


def _stands_still(scan: Scan, path: FieldPath) -> bool:
    """A mask of its own for each sample, the same on every read: not one made at random or from the moved image."""
    is_own = len({value.digest for value in scan.column(path, scan.detailed)}) > len(scan.detailed) / 2 > 2
    return is_own and all(sample.varies is not None and path not in sample.varies for sample in scan.detailed)
