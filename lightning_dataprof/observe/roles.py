"""Decides what each field of a sample is. Rules ask for roles, and never guess for themselves."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence

from .fields import FieldPath
from .values import MOST_CLASSES, Value

_SHORTEST_SIGNAL = 256  # values; a shorter row of floats is taken for a row of a table
_LEAST_SIGNAL_ASPECT = 4  # a grey picture is seldom this many times as long as it is wide
_LABEL_NAMES = ("label", "labels", "target", "targets", "y", "class")


class Role(enum.Enum):
    IMAGE = "image"
    MASK = "mask"
    LABEL = "label"
    BOXES = "boxes"
    KEYPOINTS = "keypoints"
    TOKENS = "tokens"
    ATTENTION_MASK = "attention mask"
    SIGNAL = "signal"
    TABLE_ROW = "table row"
    UNKNOWN = "unknown"


_DECLARED = {"Image": Role.IMAGE, "Mask": Role.MASK, "BoundingBoxes": Role.BOXES, "KeyPoints": Role.KEYPOINTS}


def main_field(values: Mapping[FieldPath, Value]) -> FieldPath | None:
    """The field most likely to be the model's input: the first that holds several numbers, and is no mask."""
    arrays = [path for path, value in values.items() if value.dtype and math.prod(value.shape) > 1]
    return next((path for path in arrays if not values[path].mask_like), arrays[0] if arrays else None)


def decide_roles(
    columns: Mapping[FieldPath, Sequence[Value]], main: FieldPath | None, used_as: Mapping[FieldPath, Role]
) -> dict[FieldPath, Role]:
    """`columns` has each field's values in some samples, and `used_as` what the model was seen to take it for."""
    roles = {path: _by_itself(path, values, path == main) for path, values in columns.items()}
    for path, role in used_as.items():
        if path in roles and roles[path] is not Role.MASK:  # which is labels too
            roles[path] = role
    lengths = {
        columns[path][0].shape for path, role in roles.items() if role is Role.TOKENS and columns[path][0].hi > 1
    }
    for path, values in columns.items():
        if values[0].shape in lengths and all(value.whole and 0 <= value.lo <= value.hi <= 1 for value in values):
            roles[path] = Role.ATTENTION_MASK
    return roles


def _by_itself(path: FieldPath, values: Sequence[Value], is_main: bool) -> Role:
    first, whole = values[0], all(value.whole for value in values if value.numeric)
    if first.subclass in _DECLARED:
        return _DECLARED[first.subclass]
    if not first.dtype and first.kind != "PIL":
        return Role.UNKNOWN
    if first.chw and not _is_long_and_narrow(first):
        has_few_levels = all(value.levels <= MOST_CLASSES for value in values) and any(value.levels for value in values)
        return Role.MASK if not is_main and first.chw[0] == 1 and (whole or has_few_levels) else Role.IMAGE
    if math.prod(first.shape) == 1:
        named_so = bool(path) and (path[-1] == 1 or str(path[-1]).lower() in _LABEL_NAMES)
        return Role.LABEL if whole and named_so else Role.UNKNOWN
    if len(first.shape) == 1:
        if whole and not first.floating:
            return Role.TOKENS
        return Role.SIGNAL if first.shape[0] >= _SHORTEST_SIGNAL else Role.TABLE_ROW
    if not is_main and len(first.shape) == 2 and first.shape[-1] == 4:
        return Role.BOXES
    if not is_main and first.shape[-1] in (2, 3):
        return Role.KEYPOINTS
    return Role.SIGNAL if len(first.shape) == 2 else Role.UNKNOWN


def _is_long_and_narrow(value: Value) -> bool:
    """A series of (time, features), or a list of (people, joints, 2), has the axes of a picture but not its shape."""
    if value.kind == "PIL" or value.chw is None:
        return False
    return value.chw[0] == 2 == value.shape[-1] or (
        len(value.shape) == 2 and max(value.shape) > _LEAST_SIGNAL_ASPECT * min(value.shape)
    )
