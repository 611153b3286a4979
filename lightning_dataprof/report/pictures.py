"""Draws samples as they pass each step, and batches as the model receives them."""

from __future__ import annotations

import numpy as np
import torch
from PIL import Image, ImageDraw

from ..observe.sample import PICTURED
from ..observe.scan import Scan
from ..observe.trace import Step
from ..observe.values import Value, describe
from ..words import printable, shorten

_CELL, _GAP, _CAPTION, _MOST_COLUMNS, _BATCH_COLUMNS = 128, 6, 30, 10, 6
_OVERSHOOT = 0.1  # past 0..1, as resizing leaves it


def _undone(pixels: np.ndarray, normalizer: Step | None) -> np.ndarray:
    if normalizer is None or not {len(normalizer.mean), len(normalizer.std)} <= {1, len(pixels)}:
        return pixels
    return pixels * np.reshape(normalizer.std, (-1, 1, 1)) + np.reshape(normalizer.mean, (-1, 1, 1))


def _tile(pixels: np.ndarray, stretch: bool = False) -> Image.Image:
    """(C, H, W) values as a picture. They keep their scale if it is a usual one, so that a wrong one shows."""
    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    lo, hi = float(pixels.min()), float(pixels.max())
    if not stretch and lo > -_OVERSHOOT and hi < 256:
        lo, hi = 0, 1 if hi < 1 + _OVERSHOOT else 255
    scaled = ((pixels - lo) / (hi - lo or 1)).clip(0, 1)
    image = Image.fromarray((np.broadcast_to(scaled, (3, *scaled.shape[1:])).transpose(1, 2, 0) * 255).astype(np.uint8))
    zoom = _CELL / max(image.size)
    return image.resize(
        (max(1, round(image.width * zoom)), max(1, round(image.height * zoom))), Image.Resampling.NEAREST
    )


def _grid(rows: list[list[Image.Image]], captions: list[str]) -> Image.Image:
    top, pitch = _CAPTION if captions else 0, _CELL + _GAP
    sheet = Image.new("RGB", (max(map(len, rows)) * pitch + _GAP, top + len(rows) * pitch + _GAP), "white")
    for column, caption in enumerate(captions):
        ImageDraw.Draw(sheet).multiline_text((_GAP + column * pitch, 4), caption, fill="black", spacing=2)
    for row, tiles in enumerate(rows):
        for column, tile in enumerate(tiles):
            sheet.paste(tile, (_GAP + column * pitch, top + _GAP + row * pitch))
    return sheet


def steps_picture(scan: Scan) -> Image.Image | None:
    """A row for each of a few samples, and a column for each step. A sample that failed ends where it did."""
    chains = [sample.steps for sample in scan.detailed]
    chains += [
        [s.failure.step, *s.failure.step.lineage()][::-1]
        for s in scan.samples[:PICTURED]
        if s.failure and s.failure.step
    ]
    chains = [chain for chain in chains if chain and [step.name for step in chain] == [step.name for step in chains[0]]]
    staged: list[list[tuple[str, Value]]] = [
        [("input", chain[0].got), *((step.name, step.gave) for step in chain)] for chain in chains[:PICTURED]
    ] or [[("sample", value)] for value in scan.column(scan.main, scan.detailed[:PICTURED])]
    drawn = [[(name, value) for name, value in row if value.picture is not None][:_MOST_COLUMNS] for row in staged]
    if not (drawn and drawn[0]):
        return None
    captions = [f"{shorten(printable(name), 22)}\n{'x'.join(map(str, v.chw or ()))}  {v.span}" for name, v in drawn[0]]
    return _grid([[_tile(v.picture, v.mask_like) for _, v in row if v.picture is not None] for row in drawn], captions)


def batch_picture(batch: torch.Tensor, scan: Scan) -> Image.Image | None:
    steps = scan.detailed[0].steps if scan.detailed else []
    normalizer = next((step for step in reversed(steps) if step.mean), None)
    pictures = (
        [describe(sample, detail=True).picture for sample in batch[: 2 * _BATCH_COLUMNS]] if batch.ndim == 4 else []
    )
    tiles = [_tile(_undone(picture, normalizer)) for picture in pictures if picture is not None]
    return (
        _grid([tiles[at : at + _BATCH_COLUMNS] for at in range(0, len(tiles), _BATCH_COLUMNS)], []) if tiles else None
    )
