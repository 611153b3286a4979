"""Image folders and files as people really save them."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from torchvision.datasets import DatasetFolder

from .libraries import DEEP_MODES

EXTENSIONS = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".ppm",
    ".pgm",
    ".tif",
    ".tiff",
    ".webp",
    ".avif",
)


def open_image(path: str) -> Image.Image:
    """Any image as upright 8-bit RGB. Alpha is dropped, as torchvision does; 16 bits are rescaled, never clipped."""
    with Image.open(path) as image:
        image.load()
        upright = ImageOps.exif_transpose(image) if is_rotated(image) else image
    if upright.mode in DEEP_MODES:
        values = np.asarray(upright)
        full = 1 if upright.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= full:
            raise OSError(f"its mode {upright.mode} values lie outside 0..{full}, so their scale is unknown")
        upright = Image.fromarray(np.rint(values * (255 / full)).astype(np.uint8))
    return (upright.convert("RGBA") if "transparency" in upright.info else upright).convert("RGB")


def is_rotated(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation, 1) != 1


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _images_under(folder: Path) -> list[str]:
    found, entered = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        again = os.path.realpath(parent) in entered  # a link that leads back
        entered.add(os.path.realpath(parent))
        folders[:] = [] if again else sorted(filter(_visible, folders))
        wanted = (name for name in sorted(names) if _visible(name) and name.lower().endswith(EXTENSIONS))
        found += [] if again else [os.path.join(parent, name) for name in wanted]
    return found


class Photos(DatasetFolder):
    """The images in a folder, flat or with one subfolder per class. Hidden files and folders are left out."""

    def __init__(self, root: str | os.PathLike[str], transform: Callable[..., Any] | None = None) -> None:
        folder = Path(root).expanduser()
        if not folder.is_dir():
            raise FileNotFoundError(f"{folder} is not a folder")
        paths = _images_under(folder)
        if not paths:
            raise FileNotFoundError(f"{folder} holds no images ({', '.join(EXTENSIONS)})")
        start = len(os.path.join(folder, ""))
        self._class_of = {
            path: top if rest else "" for path in paths for top, _, rest in [path[start:].partition(os.sep)]
        }
        super().__init__(folder, open_image, EXTENSIONS, transform)

    def find_classes(self, directory: Any) -> tuple[list[str], dict[str, int]]:
        classes = sorted(set(self._class_of.values()))
        return classes, {name: label for label, name in enumerate(classes)}

    def make_dataset(self, directory: Any, class_to_idx: dict[str, int], *_: Any, **__: Any) -> list[tuple[str, int]]:
        return [(path, class_to_idx[name]) for path, name in self.__dict__.pop("_class_of").items()]
