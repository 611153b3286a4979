"""The random augmentations that we know by name, and how to switch them off for a while."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch

from .objects import library_of, replaced, walk

_OTHER_LIBRARIES = ("albumentations", "kornia", "monai")
_RANDOM_BY_NATURE = {
    "AugMix", "AutoAugment", "ColorJitter", "ElasticTransform", "GaussianBlur", "GaussianNoise", "JPEG",
    "ScaleJitter", "TrivialAugmentWide",
}  # fmt: skip
_RANDOM_ELSEWHERE = re.compile("^Rand|ColorJi|Affine|Rotate|Noise|Blur|HueSat|Dropout|Elastic|Perspective|Distortion")
# With p=1 these are plain preprocessing.
_RANDOM_ONLY_IN_WHETHER = re.compile("Invert|Grayscale|Equalize|Autocontrast|Solarize|Posterize|Sharpness|Flip|Apply")
_CHANGES_SCALE_OR_TYPE = re.compile("^To|To[A-Z]|Convert|Normalize|Lambda|Linear")
_MOVES_PIXELS = re.compile("Flip|Crop|Rotat|Affine|Perspective|Elastic|Resize|Pad|Zoom|ScaleJitter", re.IGNORECASE)


def members(step: Any) -> list[Any] | None:
    """The steps inside a container such as Compose or RandomApply."""
    if library_of(step) == "albumentations" and hasattr(step, "apply"):
        return None  # its ColorJitter keeps helper functions under the same name
    inner = step if isinstance(step, torch.nn.Sequential) else getattr(step, "transforms", None)
    return list(inner) if isinstance(inner, (list, tuple, torch.nn.ModuleList, torch.nn.Sequential)) else None


def moves_pixels(name: str) -> bool:
    return bool(_MOVES_PIXELS.search(name))


def is_augmentation(step: Any) -> bool:
    """Whether a library's own step is random, and leaves the scale and type of its input alone."""
    if isinstance(step, type) or not callable(step):
        return False
    name, library = type(step).__name__, library_of(step)
    chance = getattr(step, "p", getattr(step, "prob", None)) if library in ("torchvision", *_OTHER_LIBRARIES) else None
    chance = chance if isinstance(chance, (int, float)) else None
    if library in _OTHER_LIBRARIES:
        always = chance == 1 and _RANDOM_ELSEWHERE.search(name) and not _RANDOM_ONLY_IN_WHETHER.search(name)
        return chance is not None and (0 < chance < 1 or bool(always))
    if library != "torchvision" or not (name.startswith("Rand") or name in _RANDOM_BY_NATURE):
        return False
    if chance == 0 or (chance == 1 and _RANDOM_ONLY_IN_WHETHER.search(name)):
        return False
    if (inner := members(step)) is not None:
        return name != "RandomOrder" and all(map(_keeps_scale, inner))
    settings = {"GaussianBlur": ("sigma",), "ColorJitter": ("brightness", "contrast", "saturation", "hue")}.get(name)
    return settings is None or any((span := getattr(step, key)) and span[0] != span[1] for key in settings)


def _keeps_scale(step: Any) -> bool:
    known = library_of(step) == "torchvision" or isinstance(step, torch.nn.Identity)
    return (
        known and not _CHANGES_SCALE_OR_TYPE.search(type(step).__name__) and all(map(_keeps_scale, members(step) or ()))
    )


def find_augmentations(*roots: Any) -> list[Any]:
    return [node for node in walk(*roots) if is_augmentation(node)]


def _unchanged(*inputs: Any) -> Any:
    return inputs if len(inputs) > 1 else inputs[0]


@contextlib.contextmanager
def switched_off(steps: list[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for step in steps:
            changes: dict[str, Any]
            if library_of(step) in _OTHER_LIBRARIES:
                changes = {"p" if hasattr(step, "p") else "prob": 0.0}
            elif isinstance(step, torch.nn.Module):
                changes = {"forward": _unchanged}
            else:
                changes = {"transforms": [_unchanged], "p": None}
            for name, value in changes.items():
                undo.enter_context(replaced(step, name, value))
        yield
