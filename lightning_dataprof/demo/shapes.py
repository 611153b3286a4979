"""Draws a small class folder of JPEG files, so that the demo needs no download."""

from __future__ import annotations

import random
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES = ("circle", "square", "triangle")


def draw_shapes(root: Path, per_class: int) -> None:
    for shape in SHAPES:
        (root / shape).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            if not (file := root / shape / f"{number:04}.jpg").exists():
                draft = file.with_name(f".{file.name}")  # an interrupted run leaves no half of a file
                _draw(shape, random.Random(f"{shape} {number}")).save(draft, quality=90)
                draft.replace(file)


def _draw(shape: str, rng: random.Random) -> Image.Image:
    size = (rng.randint(120, 200), rng.randint(120, 160))
    top, bottom, ink = (tuple(rng.randint(*span) for _ in range(3)) for span in ((0, 90), (20, 130), (150, 255)))
    fade = Image.linear_gradient("L").resize(size)
    image = Image.composite(Image.new("RGB", size, bottom), Image.new("RGB", size, top), fade)
    x, y, radius = size[0] / 2 + rng.randint(-15, 15), size[1] / 2 + rng.randint(-10, 10), rng.randint(30, 48)
    if shape == "circle":
        ImageDraw.Draw(image).circle((x, y), radius, ink)
    else:
        ImageDraw.Draw(image).regular_polygon((x, y, radius), 4 if shape == "square" else 3, rng.randint(-15, 15), ink)
    return image
