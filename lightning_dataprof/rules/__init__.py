"""The rules: records in, findings out. None of the user's code runs here.

A rule is one function under `@rule`, in the file of its family. See `registry.py`.
"""

import importlib
import pkgutil

from .registry import CODES, RULES, judge, lacks_samples

for family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{family.name}")

__all__ = ["CODES", "RULES", "judge", "lacks_samples"]
