"""What a `Compose` of albumentations asks of its steps. That library is never imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

_LEADING_AXES = {"image": 0, "images": 1, "volume": 1, "volumes": 2}  # before those of one picture


class AlbumentationsStep:
    """Works on the pictures among the named arguments, and leaves masks, boxes and keypoints alone."""

    p = 1.0

    @property
    def available_keys(self) -> set[str]:
        return set(_LEADING_AXES)

    def add_targets(self, additional_targets: dict[str, str]) -> None:
        self._targets: dict[str, str] = getattr(self, "_targets", {}) | additional_targets

    def set_deterministic(self, flag: bool, save_key: str = "replay") -> None:
        pass

    def to_dict_private(self) -> dict[str, Any]:
        return {"__class_fullname__": f"lightning_dataprof.{type(self).__name__}"}

    def get_dict_with_id(self) -> dict[str, Any]:
        return self.to_dict_private() | {"id": id(self), "params": None}

    def _on_pictures(self, call: Callable[[Any], Any], data: dict[str, Any]) -> dict[str, Any]:
        data.pop("force_apply", None)
        kinds = {key: getattr(self, "_targets", {}).get(key, key) for key, item in data.items() if item is not None}
        pictures = {key: _LEADING_AXES[kind] for key, kind in kinds.items() if kind in _LEADING_AXES}
        if not pictures:
            raise TypeError(f"{self} got {sorted(data)} by name, and needs image= among them")
        return data | {key: _on_each(call, data[key], leading) for key, leading in pictures.items()}


def _on_each(call: Callable[[Any], Any], pictures: Any, leading_axes: int) -> Any:
    if isinstance(pictures, torch.Tensor):  # after ToTensorV2
        return call(pictures) if leading_axes else call(tv_tensors.Image(pictures)).as_subclass(torch.Tensor)
    if leading_axes:
        return np.stack([_on_each(call, part, leading_axes - 1) for part in pictures])
    # As an Image its channels are where torchvision has them, so one name can serve chains of both libraries.
    image = tv_tensors.Image(torch.from_numpy(np.atleast_3d(pictures).transpose(2, 0, 1).copy()))
    return np.ascontiguousarray(call(image).numpy().transpose(1, 2, 0)).reshape(pictures.shape)
