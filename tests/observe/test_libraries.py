"""What is known of other libraries."""

import pytest
from torch import nn

from lightning_dataprof.observe.libraries import is_augmentation


@pytest.mark.parametrize(
    ("library", "name", "chance", "known"),
    [
        ("kornia", "ColorJiggle", 1.0, True),
        ("kornia", "Normalize", 1.0, False),
        ("albumentations", "HorizontalFlip", 0.5, True),
        ("albumentations", "ToGray", 1.0, False),
        ("mine", "RandomFlip", 0.5, False),
    ],
)
def test_other_libraries_augmentations_are_recognized(library, name, chance, known):
    assert is_augmentation(type(name, (nn.Module,), {"__module__": f"{library}.steps", "p": chance})()) == known
