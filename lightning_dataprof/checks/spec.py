"""`Spec`: a contract that the user declares for one field of the batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..findings import Finding
from ..pipeline.batches import Path, field_name, find_field, leaf_shape
from ..pipeline.samples import Sample
from ..pipeline.scan import Scan
from ..pipeline.values import Value, as_array, kind_of

_FREE = (None, "_", "*", -1)


@dataclass(frozen=True)
class Spec:
    """What one field of every batch must be, as the loader delivers it.

    Args:
        shape: The axes, batch axis first, as ``"B 3 H W"`` or ``(None, 3, 224, 224)``. A number is fixed, ``_`` or
            ``None`` is free, a name must have one size wherever it stands in a batch, and ``...`` is any run of axes.
        dtype: Such as ``torch.float32`` or ``"float32"``.
        range: The lowest and highest value allowed. NaN is outside every range.
        classes: The number of classes: values must be whole, from 0 to one less than this.
        ignore_index: One more value that ``classes`` allows.
    """

    shape: str | Sequence[int | str | None] | None = None
    dtype: str | torch.dtype | None = None
    range: tuple[float, float] | None = None
    classes: int | None = None
    ignore_index: int = -100

    def __post_init__(self) -> None:
        axes = self._axes()
        if axes.count("...") > 1 or not all(
            a in (*_FREE, "...") or str(a).isdigit() or str(a).isidentifier() for a in axes
        ):
            raise ValueError(f"Spec shape {self.shape!r} must be made of sizes, names, `_` and at most one `...`")
        if self.dtype is not None and not isinstance(getattr(torch, _bare(self.dtype), None), torch.dtype):
            raise ValueError(f"Spec dtype {self.dtype!r} is no torch dtype; try 'float32', 'int64' or 'uint8'")
        if self.range is not None and (len(self.range) != 2 or not self.range[0] <= self.range[1]):
            raise ValueError(f"Spec range {self.range!r} must be (lowest, highest)")
        if self.classes is not None and self.classes < 1:
            raise ValueError(f"Spec classes must be at least 1, got {self.classes}")

    def _axes(self) -> list[Any]:
        axes = self.shape.replace(",", " ").split() if isinstance(self.shape, str) else self.shape or ()
        return [int(a) if str(a).lstrip("-").isdigit() else "..." if a is ... else a for a in axes]  # type: ignore[arg-type]

    def _shape_breach(self, shape: tuple[int, ...], bound: dict[str, int]) -> str:
        axes = self._axes()
        if "..." in axes:
            at = axes.index("...")
            axes[at : at + 1] = [None] * (len(shape) - len(axes) + 1)
        fits = len(axes) == len(shape) and all(
            axis in _FREE or size == (bound.setdefault(axis, size) if isinstance(axis, str) else axis)
            for axis, size in zip(axes, shape)
        )
        names = ", ".join(f"{name}={size}" for name, size in bound.items() if name in axes)
        hint = f" with {names}" if names else " (a Spec starts with the batch axis)" * (len(axes) == len(shape) - 1)
        return "" if fits or self.shape is None else f"has shape {list(shape)}, not {self.shape!r}{hint}"

    def _dtype_breach(self, dtype: str) -> str:
        wanted = _bare(getattr(torch, _bare(self.dtype))) if self.dtype else dtype
        return "" if dtype == wanted else f"is {dtype}, not {wanted}"

    def _value_breach(self, lo: float, hi: float, whole: bool) -> str:
        if self.range and not self.range[0] <= lo <= hi <= self.range[1]:
            return f"has values in {lo:.4g}..{hi:.4g}, outside {self.range[0]:g}..{self.range[1]:g}"
        if self.classes and not (whole and 0 <= lo <= hi < self.classes):
            return f"has values in {lo:.4g}..{hi:.4g}, not only the {self.classes} classes 0..{self.classes - 1}"
        return ""


Expect = Mapping[str | int, Spec]


def _bare(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def as_expect(expect: Mapping[Any, Any] | Spec | None) -> dict[str | int, Spec]:
    """Accept a lone Spec for the first field, and plain dicts in place of Specs."""
    specs = {0: expect} if isinstance(expect, Spec) else expect or {}
    return {key: spec if isinstance(spec, Spec) else Spec(**spec) for key, spec in specs.items()}


def _breach(key: str | int, place: str, message: str) -> Finding:
    fix = "mend the data, or change the Spec if it is out of date"
    return Finding("contract", "error", place, message, fix, subject=str(key))


def batch_contract(expect: Expect, leaves: Mapping[Path, Any], split: str, place: str) -> Iterator[Finding]:
    bound: dict[str, int] = {}
    for key, spec in expect.items():
        if (path := find_field(leaves, key)) is None:
            if split != "predict":  # which often has no labels
                known = ", ".join(".".join(map(str, path)) for path in list(leaves)[:8])
                yield _breach(key, place, f"the batch has no field {key!r}; its fields are {known}")
            continue
        leaf = leaves[path]
        dtype = _bare(getattr(leaf, "dtype", kind_of(leaf)))
        reason = spec._shape_breach(leaf_shape(leaf), bound) or spec._dtype_breach(dtype)
        if not reason and (spec.range or spec.classes):
            array = as_array(leaf)
            if array is None:
                reason = f"is {kind_of(leaf)}, which holds no numbers"
            elif (array := array[array != spec.ignore_index] if spec.classes else array).size:
                whole = array.dtype.kind != "f" or not spec.classes or not (array % 1).any()
                reason = spec._value_breach(float(array.min()), float(array.max()), whole)
        if reason:
            yield _breach(key, place, f"{field_name(path)} {reason}")


def sample_contract(expect: Expect, scan: Scan) -> Iterator[Finding]:
    """The contract applied to single samples, where the default collate function tells what batches they make."""
    if not scan.feed.batched or scan.feed.own_collate:
        return
    breaches: dict[str | int, list[tuple[Sample, str]]] = {}
    for sample in sorted(scan.good, key=lambda sample: sample.index):
        bound: dict[str, int] = {}
        for key, spec in expect.items():
            path = find_field(sample.fields, key)
            if path is None:
                yield from batch_contract({key: spec}, sample.fields, scan.feed.split, scan.place(sample))
            elif reason := _sample_breach(spec, sample.fields[path], scan.feed.batch_size, bound):
                breaches.setdefault(key, []).append((sample, f"{field_name(path)} {reason}"))
    for key, found in breaches.items():
        yield replace(_breach(key, scan.place(found[0][0]), found[0][1]), samples=tuple(str(one) for one, _ in found))


def _sample_breach(spec: Spec, value: Value, batch_size: int | None, bound: dict[str, int]) -> str:
    if value.kind in ("list", "tuple") or not value.dtype:
        return ""  # collated into something else, which the batches will show
    reason = spec._shape_breach((batch_size or 1, *value.shape), bound) or spec._dtype_breach(value.dtype)
    if spec.range and value.nonfinite:
        return reason or f"holds {value.nonfinite}"
    ignored = spec.classes and spec.ignore_index in (value.lo, value.hi)
    return reason or ("" if ignored or not value.numeric else spec._value_breach(value.lo, value.hi, value.whole))
