"""Rules for samples that cannot be read or collated."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from ..findings import DataProfError, Finding, Severity, numbers
from ..pipeline.batches import Path, field_name
from ..pipeline.failure import Failure
from ..pipeline.samples import Sample
from ..pipeline.scan import PATIENCE, Scan
from ..pipeline.trace import Step
from ..pipeline.values import Value

# For each repair that a failing step accepted: what it needs, and the fix.
_REPAIRS = {
    "rgb": ("3 channels", "convert every image with .convert('RGB'), or put v2.RGB() first"),
    "float": ("a float tensor", "put v2.ToDtype(torch.float32, scale=True) before {name}"),
    "channels-first": ("channels first, (C, H, W); this is channels last", "permute(2, 0, 1) before {name}"),
    "channel-axis": ("a channel axis, (C, H, W)", "add one with unsqueeze(0) before {name}"),
    "contiguous": ("an array without negative strides", "pass array.copy()"),
    "channels-last": ("channels last, (H, W, C)", "transpose(1, 2, 0) before {name}"),
    "squeezed": ("fewer axes; this has an extra axis", "squeeze() the extra axis out of the stored data"),
    "uint8": ("uint8 values", "move {name} before the conversion to float, or convert with astype('uint8')"),
    "larger": ("a larger image; this one is too small", "Resize before {name}, or pass pad_if_needed=True"),
    "tensor": ("a tensor", "move {name} after ToTensor(), or put ToTensor() before it"),
    "PIL": ("a PIL image", "put ToPILImage() before {name}, or move {name} before ToTensor()"),
    "ndarray": ("a NumPy array", "convert with np.array(image) before {name}"),
}
_ARITY = re.compile(r"positional argument|values to unpack|keyword argument|as named arguments")
_MODES = {"L": "greyscale", "1": "black and white", "P": "a palette image", "LA": "greyscale with alpha"}


def unreadable_samples(scan: Scan) -> Iterator[Finding]:
    groups: defaultdict[tuple[str, str], list[tuple[Sample, Finding]]] = defaultdict(list)
    for sample in sorted(scan.samples, key=lambda sample: sample.index):
        if sample.failure is not None:
            finding = _explain(scan, sample, sample.failure)
            groups[finding.code, finding.subject].append((sample, finding))
    for group in groups.values():
        sample, finding = group[0]
        assert sample.failure is not None
        cause = None if isinstance(sample.failure.error, DataProfError) else sample.failure.error
        names = tuple(str(sample) for sample, _ in group)
        yield replace(finding, severity="error" if scan.sure else "warning", samples=names, cause=cause)


def _explain(scan: Scan, sample: Sample, failure: Failure) -> Finding:
    step = None if failure.reading and sample.file else failure.step
    place = scan.place(sample, step)

    def finding(code: str, message: str, fix: str, note: str = failure.text) -> Finding:
        subject = step.name if step else failure.text.partition(":")[0]
        return Finding(code, "error", place, message, fix, note, subject=subject)

    if isinstance(failure.error, DataProfError) and failure.error.findings:
        return replace(failure.error.findings[0], place=place)
    if failure.reading and sample.file:
        hidden = os.path.basename(sample.file).startswith(".")
        state = "is missing" if not os.path.exists(sample.file) else "is damaged, or not an image or data file"
        what = "is a hidden metadata file, not an image" if hidden else state
        return finding(
            "unreadable-file", f"the file cannot be read: it {what}", "replace it, or take it out of the data"
        )
    if step and failure.misuse == "class":
        message = f"{step.name} is the class itself, where an instance belongs"
        return finding("not-a-transform", message, f"write {step.name}(), with parentheses")
    if step and failure.misuse == "list":
        return finding("not-a-transform", f"{step.name} is a list, which cannot be called", "wrap it: Compose([...])")
    if step and (diagnosis := _diagnose_step(step, failure, sample)):
        return finding(*diagnosis)
    if (
        isinstance(failure.error, (IndexError, KeyError))
        and not step
        and sample.index == len(scan.feed.dataset) - 1 > 0
    ):
        message = f"the last index fails, in {failure.line}: __len__ gives {sample.index + 1:,}, more than there are"
        if sum(other.failure is not None for other in scan.samples) < len(scan.good):
            return finding("sample-fails", message, "make __len__ count the samples that __getitem__ can return")
    if _ARITY.search(failure.text):
        message = f"a transform takes or returns another number of values than its caller expects, in {failure.line}"
        fix = "a v1 Compose takes one input and returns one; to transform image and target together, use v2.Compose"
        return finding("transform-arity", message, "pass it by name: image=" if "named" in failure.text else fix)
    arrays = "; ".join(f"{name} is {value}" for name, value in list(failure.arrays.items())[:3])
    message = f"{step.name} fails on {step.got}" if step else "reading the sample fails"
    message += f", in {failure.line}" if failure.line else ""
    padded = [name for name, value in failure.arrays.items() if len(value.shape) > 2 and value.shape[0] == 1]
    fix = f"{padded[0]} has an extra axis; squeeze() it" if padded else f"run dataset[{sample.index}] to see it fail"
    return finding("sample-fails", message, fix, "; ".join(filter(None, [failure.text, arrays])))


def _diagnose_step(step: Step, failure: Failure, sample: Sample) -> tuple[str, str, str] | None:
    got, name, accepts = step.got, step.name, failure.accepts
    if step.std and 0 in step.std:
        message = f"{name} has a std of zero for channel {step.std.index(0)}, {numbers(step.std)}: it is constant"
        return "zero-std", message, "drop that channel, give it a std of 1, or use AutoNormalize()"
    channels = got.shape[-3] if len(got.shape) > 2 and got.kind == "tensor" else None
    if misread := next(filter(None, map(misread_layout, step.lineage())), None):
        return misread
    if step.mean and channels not in (None, len(step.mean)) and len(step.mean) > 1 and "channels-first" not in accepts:
        return "normalize-channels", *wrong_channels(step, sample)
    if step.previous and (got.kind == "None" or (len(step.previous.outputs) > 1 == len(step.previous.inputs))):
        gave = "None" if got.kind == "None" else f"{len(step.inputs)} values"
        fix = "return the image from it" if got.kind == "None" else f"pick or stack its outputs before {name}"
        return "transform-arity", f"{step.previous} returns {gave}, and {name} needs one image", fix
    if not accepts:
        return None
    repair, outcome = next(iter(accepts.items()))
    needs, fix = _REPAIRS[repair]
    if repair == "PIL" and got.kind == outcome.kind == "tensor":
        message = f"{name} was given what is already a tensor, {got.dtype}{list(got.shape)}; it needs a PIL image"
        earlier = next((other for other in step.lineage() if other.gave.kind != other.got.kind), None)
        if earlier is None:
            return "transform-input", message + " or an ndarray", f"remove {name}"
        message += f". It is applied twice: {earlier} of {earlier.owner} has converted the sample"
        return "transform-input", message, "convert once: remove one of the two, or one dataset's transform"
    return "transform-input", f"{name} got {got} but needs {needs}", fix.format(name=name)


def misread_layout(step: Step) -> tuple[str, str, str] | None:
    got, gave = step.got.shape, step.gave.shape
    if len(got) == 3 and got[0] <= 4 < min(got[1:]) and gave == (got[2], *got[:2]) and step.got.kind == "ndarray":
        message = (
            f"{step.name} takes (H, W, C) arrays, but {list(got)} is already channels first; it gives {list(gave)}"
        )
        return "transform-input", message, f"use torch.from_numpy in place of {step.name}, or transpose(1, 2, 0) first"
    return None


def wrong_channels(step: Step, sample: Sample) -> tuple[str, str]:
    """The message and fix for a Normalize with more or fewer values than the image has channels."""
    channels = step.got.shape[-3]
    message = f"{step.name} has {len(step.mean)} means but the image has {channels} channel{'s' * (channels != 1)}"
    message += f", {step.got.dtype}{list(step.got.shape)}{_file_mode(sample)}"
    return (
        message,
        "convert every image with .convert('RGB'), give one mean and std per channel, or use AutoNormalize()",
    )


def _file_mode(sample: Sample) -> str:
    mode = sample.file_mode
    return f"; its file has mode {mode}" + (f" ({_MODES[mode]})" if mode in _MODES else "") if mode else ""


def lost_samples(scan: Scan) -> Iterator[Finding]:
    """A child is not quite the run's own process, so this is an error only where other samples did fine."""
    slowest = max((sample.traced_seconds for sample in scan.good), default=None)
    for sample in scan.samples:
        lost, fix = sample.lost, f"run dataset[{sample.index}] by itself to see why"
        if lost and lost.died:
            message = f"reading this sample killed its process ({lost.died})"
            yield Finding("sample-fails", "error" if scan.good else "warning", scan.place(sample), message, fix)
        elif lost and lost.seconds > max(0.25, 20 * (slowest or 0)):
            message = f"reading this sample hangs or is very slow: it had not returned after {lost.seconds:.1f} s"
            hung = lost.seconds >= PATIENCE
            yield Finding("sample-hangs", "warning" if hung else "note", scan.place(sample), message, fix)


def bad_batch(scan: Scan) -> Iterator[Finding]:
    if scan.bad_batch is None:
        return
    failure, batch = scan.bad_batch.failure, [scan.sample(index) for index in scan.bad_batch.indices]
    usual = scan.typical[0]
    odd = next((sample for sample in batch if sample.fields and _difference(sample, usual) is not None), None)
    path = None if odd is None else _difference(odd, usual)
    if odd is not None and path is not None and not (scan.feed.own_collate and failure.line):
        message, fix = _mismatch(odd, usual, path)
        shown = odd.fields.get(path)
        alike = [sample for sample in scan.good if _difference(sample, usual) == path and sample is not odd]
        names = tuple(map(str, [odd, *alike]))
        place, subject = scan.place(odd), f"{path} {shown and shown.kind}"
    else:
        (message, fix), names = _unstackable(usual, failure), ()
        place, subject = scan.place(batch[0]), "all"
    severity: Severity = "error" if scan.sure and not scan.feed.assumed else "warning"
    yield Finding("cannot-collate", severity, place, message, fix, failure.text, names, subject, failure.error)


def _difference(odd: Sample, usual: Sample) -> Path | None:
    for path in (*odd.fields, *usual.fields):
        a, b = odd.fields.get(path), usual.fields.get(path)
        if a is None or b is None or a.shape != b.shape or (a.kind != b.kind and not (a.numeric and b.numeric)):
            return path
    return next((path for path, value in odd.fields.items() if value.dtype != usual.fields[path].dtype), None)


def _mismatch(odd: Sample, usual: Sample, path: Path) -> tuple[str, str]:
    a, b, name = odd.fields.get(path), usual.fields.get(path), field_name(path)
    if a is not None and a.kind == "None":
        message = f"{name} is None here" + (f", after the dataset caught {odd.swallowed}" if odd.swallowed else "")
        return message, "leave such samples out of the dataset, or give the loader a collate_fn that drops them"
    if a is None or b is None:
        message = f"{name} is only in one of {odd} and {usual}"
        return message, "return the same fields for every sample, or write a collate_fn"
    message = f"{name} is {a} here but {b} in {usual}, so they cannot share a batch"
    if a.chw and b.chw and a.chw[0] != b.chw[0]:
        return message + _file_mode(odd), "convert every image to one mode, as in Image.open(path).convert('RGB')"
    if a.chw and b.chw and a.size != b.size:
        sizer = next((step for step in reversed(odd.steps) if step.got.size != step.gave.size != ()), None)
        blame = f"; {sizer} keeps the aspect ratio or picks the size" if sizer else "; no step sets the size"
        return message + blame, f"give both sides, as in Resize({b.size}), or crop to one size"
    if len(a.shape) != len(b.shape):
        return message, "give every sample the same axes, with unsqueeze or squeeze"
    if len(a.shape) > 1 and a.shape[1:] == b.shape[1:] and a.shape[0] <= 4 and a.shape[-1] > 16:
        return message, "give every sample the same number of channels, such as by mixing stereo down to mono"
    return message, "pad or cut to one length, or give the loader a collate_fn that pads or keeps lists"


def _unstackable(sample: Sample, failure: Failure) -> tuple[str, str]:
    def unusable(value: Value) -> bool:
        return value.kind not in ("tensor", "str", "bytes", "list", "tuple") and (
            value.kind == "PIL" or not value.dtype
        )

    path = next((path for path, value in sample.fields.items() if unusable(value)), None)
    if failure.line or path is None:
        return (
            f"collating fails {'in ' + failure.line if failure.line else 'on these samples'}",
            "check that collate_fn can take what the dataset returns",
        )
    value, name = sample.fields[path], field_name(path)
    if value.kind == "PIL":
        return f"{name} is still a {value}; no transform converts it to a tensor", "end the transform with ToTensor()"
    return f"{name} is {value}, which cannot be collated", "return tensors, numbers or strings, or write a collate_fn"
