"""Learns what a failing step needs by trying it on mended inputs, which works for steps that we have never seen."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from .fields import Array
from .generators import reseed
from .values import MOST_COLOURS, Value, describe

_SEEDS_TRIED = 300  # enough to meet a step that fires once in fifty
_LARGE_SIDE, _ANY_SIDE = 1024, 32


class Repair(enum.Enum):
    RGB = enum.auto()
    FLOAT = enum.auto()
    CHANNELS_FIRST = enum.auto()
    CHANNEL_AXIS = enum.auto()
    CONTIGUOUS = enum.auto()
    CHANNELS_LAST = enum.auto()
    SQUEEZED = enum.auto()
    UINT8 = enum.auto()
    LARGER = enum.auto()
    TENSOR = enum.auto()
    PIL = enum.auto()
    NDARRAY = enum.auto()


def accepted_repairs(step: Callable[[Any], Any], given: Any) -> dict[Repair, Value]:
    """The repairs of its input that the step takes, the smallest first, each with what the step then gives."""
    if not isinstance(given, (*Array, Image.Image)):
        return {}

    def attempt(make: Callable[[], Any], seed: int) -> Value | None:
        with contextlib.suppress(Exception):
            candidate = make()
            reseed(seed)
            return describe(step(candidate))
        return None

    failing_seed = next((seed for seed in range(_SEEDS_TRIED) if attempt(lambda: given, seed) is None), None)
    if failing_seed is None:
        return {}
    outcomes = {repair: attempt(make, failing_seed) for repair, make in _repairs(given).items()}
    return {repair: outcome for repair, outcome in outcomes.items() if outcome is not None}


def _repairs(given: Any) -> dict[Repair, Callable[[], Any]]:
    def tensor() -> Any:
        image = functional.to_image(given.copy() if isinstance(given, np.ndarray) else given)
        return functional.to_dtype(image.as_subclass(torch.Tensor), scale=True)

    def picture() -> Image.Image:
        height, width = describe(given).size or (_ANY_SIDE, _ANY_SIDE)
        return Image.new("RGB", (width, height))

    def larger() -> Any:
        return functional.resize(given, [_LARGE_SIDE, _LARGE_SIDE])

    if isinstance(given, Image.Image):
        return {
            Repair.RGB: lambda: given.convert("RGB"),
            Repair.LARGER: larger,
            Repair.TENSOR: tensor,
            Repair.NDARRAY: lambda: np.array(given),
        }
    if isinstance(given, np.ndarray):
        return {
            Repair.CONTIGUOUS: given.copy,
            Repair.CHANNELS_LAST: lambda: given.transpose(1, 2, 0),
            Repair.UINT8: lambda: given.astype(np.uint8),
            Repair.SQUEEZED: given.squeeze,
            Repair.TENSOR: tensor,
            Repair.PIL: picture,
        }
    repairs: dict[Repair, Callable[[], Any]] = {Repair.FLOAT: given.float}
    if given.ndim == 3 and given.shape[2] <= MOST_COLOURS < given.shape[0]:
        repairs[Repair.CHANNELS_FIRST] = lambda: given.permute(2, 0, 1)
    repairs[Repair.CHANNEL_AXIS] = lambda: given[None]
    if given.ndim == 3 and given.shape[0] <= MOST_COLOURS:
        repairs[Repair.RGB] = lambda: given[:1].expand(3, -1, -1).clone()
    return repairs | {
        Repair.UINT8: lambda: (given.clamp(0, 1) * 255).byte(),
        Repair.SQUEEZED: given.squeeze,
        Repair.LARGER: larger,
        Repair.PIL: picture,
        Repair.NDARRAY: lambda: np.array(given),
    }
