"""Judges one step of the model on one batch, from the operations that a `Guard` shows it."""

from __future__ import annotations

import contextlib
import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..findings import DataProfError, Finding
from ..pipeline.batches import Path, field_name, fields
from ..pipeline.failure import error_text, user_line
from ..pipeline.guard import CONVOLUTIONS, LAYERS, LOOKUPS, NORMS, Guard, Operation
from ..pipeline.samples import Sample
from ..pipeline.scan import Scan, named
from ..pipeline.trace import Step, normalization
from ..pipeline.values import Value, describe
from . import operations
from .operations import Limit, Problem
from .transforms import misnormalized
from .values import non_finite_finding

NOT_ABOUT_DATA = re.compile(r"out of memory|can't allocate|CUDA error|CUDNN|NCCL|device|gloo|require.* grad", re.I)


class _OutOfRange(DataProfError, IndexError):
    """A step that catches what the operation itself would raise must catch this too."""


@dataclass
class Context:
    """What is known about the batch of a step."""

    scan: Scan
    samples: int
    indices: list[int] = field(default_factory=list)
    direct: bool = False  # nothing stands between the dataset's samples and the step
    like_train: bool = False  # the training samples are no different, so a fault is theirs too
    passed_fields: list[Path] | None = None  # of a batch that is known to suit the model


class StepCheck:
    """Collects findings on one step. `stops` says which of them must end it before an operation runs."""

    def __init__(self, batch: Any, context: Context, stops: Callable[[Finding], bool]) -> None:
        self.context, self.stops, self.leaves = context, stops, fields(batch)
        self.findings: list[Finding] = []
        self.limits: dict[Path, Limit | None] = {}  # None where the values are changed on their way to the operation
        self.first_input: torch.Tensor | None = None
        self.first_layer = ""
        self.own_error: Exception | None = None
        self._scale: Problem | None = None  # withheld until the next layer shows whether scale matters
        self._judged: set[Any] = set()

    @contextlib.contextmanager
    def watching(self, model: torch.nn.Module, batch: Any) -> Iterator[None]:
        guard = Guard(model, batch, self.context.samples, self._inspect)
        try:
            with guard.watching():
                yield
        except DataProfError as error:
            self.findings += error.findings
            raise
        except Exception as error:
            with contextlib.suppress(Exception):
                self._explain(error, guard.failed[0] if guard.failed and guard.failed[1] is error else None)
            raise
        self.own_error = guard.own_error

    def judge_result(self, result: Any) -> None:
        self._settle_scale(None)
        loss = result.get("loss") if isinstance(result, Mapping) else result
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and not math.isfinite(loss.item()):
            for path, leaf in self.leaves.items():
                self._judge_finite(leaf, path, "the loss")

    def _inspect(self, operation: Operation) -> None:
        finding = self._judge(operation)
        if finding is not None and self.stops(finding):
            raise (_OutOfRange if finding.code == "label-range" else DataProfError)([finding])
        if finding is not None:
            self.findings.append(finding)

    def _judge(self, operation: Operation) -> Finding | None:
        name = operation.name
        if name == "forward":
            self._judge_normalizer(operation)
        elif name in LAYERS and operation.tensors:
            self._settle_scale(operation)
            if not operation.lineages[0].learned and (operation.lineages[0].fields or not self.first_layer):
                self._judge_first_layer(operation)
        elif (
            name in operations.LOSSES and operation.keywords.get("reduction") != "none" and operation.lineages[1].fields
        ):
            self._judge_finite(
                operation.arguments[1], operation.lineages[1].field, name, operation.lineages[1].verbatim
            )
        problem = operations.broadcasts(operation) or operations.time_axis_is_batch(operation, self.context.samples)
        if problem is not None:
            finding = self._finding(problem, operation)
            return replace(finding, place=", ".join(filter(None, [finding.place, user_line()])))
        limit = operations.limit_of(operation)
        return None if limit is None else self._judge_limit(operation, limit)

    def _judge_limit(self, operation: Operation, limit: Limit) -> Finding | None:
        values, lineage = operation.arguments[limit.argument], operation.lineages[limit.argument]
        fatal = operations.is_fatal(operation)
        if not fatal and operation.keywords.get("reduction") == "none":
            return None  # what is out of range may be masked afterwards
        for source in () if lineage.learned else lineage.fields:
            self.limits[source] = limit if lineage.verbatim and self.limits.get(source, limit) == limit else None
        scan, path = self.context.scan, lineage.field
        outside = [s for s in scan.good if lineage.verbatim and path in s.fields and _breaks(limit, s.fields[path])]
        if extremes := limit.extremes(values):
            culprit = self._sample_in_batch(path, limit)
        elif outside and self.context.direct and path is not None:
            culprit, extremes = outside[0], (outside[0].fields[path].lo, outside[0].fields[path].hi)
            extremes = (0 if extremes[0] == limit.ignored else extremes[0], extremes[1])
        else:
            return None
        finding = self._finding(limit.problem(*extremes, path, "error" if fatal else "warning"), operation, culprit)
        return replace(finding, samples=tuple(map(str, outside)))

    def _sample_in_batch(self, path: Path | None, limit: Limit) -> Sample | None:
        leaf, indices = self.leaves.get(path or ()), self.context.indices
        if isinstance(leaf, torch.Tensor) and leaf.ndim and len(leaf) == len(indices):
            index = next((index for index, row in zip(indices, leaf) if limit.extremes(row)), None)
            return None if index is None else self.context.scan.sample(index)
        return None

    def _judge_first_layer(self, operation: Operation) -> None:
        x, lineage = operation.tensors[0], operation.lineages[0]
        if operation.name in LOOKUPS or lineage.field in self._judged:
            return
        self._judged.add(lineage.field)
        self._judge_finite(x, lineage.field, str(operation), lineage.verbatim)
        if not self.first_layer and x.is_floating_point():
            self.first_layer, self.first_input = str(operation), x.detach()[:64].clone()
        value, gets = describe(x[:64]), f"{operation} gets"
        if operation.name in NORMS or not value.floating:
            return
        pixels = operation.name in CONVOLUTIONS or x.shape[-1] >= 256  # not counts or ages in a table
        if pixels and 0 <= value.lo < value.hi <= 1.01 / 255 and _are_bytes(x * 255**2):
            message, fix = f"{gets} values in {value.span}: they look divided by 255 twice", "divide by 255 once"
        elif pixels and value.lo >= 0 and 64 < value.hi <= 255.01 and value.mean > 8 and _are_bytes(x):
            message = f"{gets} values in {value.span}: pixels that were never scaled from 0..255 or normalized"
            fix = "divide by 255 and normalize, for instance with AutoNormalize()"
        elif math.hypot(value.mean, value.std) > (100 if operation.name in CONVOLUTIONS else 2000):
            message = f"{gets} values in {value.span} with std {value.std:.3g}: a scale far from 1"
            fix = "normalize the input, for instance with AutoNormalize()"
        else:
            return
        self._scale = Problem("input-scale", message, fix, lineage.field, "warning")

    def _settle_scale(self, following: Operation | None) -> None:
        """A normalization layer that has not been trained yet takes any scale."""
        if self._scale is not None:
            trained = getattr(following and following.module, "num_batches_tracked", None)
            absorbed = following is not None and following.name in NORMS and (trained is None or trained <= 1)
            self.findings.append(self._finding(replace(self._scale, severity="note" if absorbed else "warning"), None))
            self._scale = None

    def _judge_normalizer(self, operation: Operation) -> None:
        module = operation.module
        if module is None or not hasattr(module, "std") or not operation.tensors or list(module.children()):
            return
        step = Step(type(module).__name__, owner="the model", library=type(module).__module__.partition(".")[0])
        step.mean, step.std = normalization(lambda key: getattr(module, key, None))
        step.inputs = {(): describe(operation.tensors[0][:16])}
        if not operation.lineages[0].learned and (verdict := misnormalized([step])):
            self.findings.append(self._finding(Problem(*verdict, None, "warning"), operation))

    def _judge_finite(self, tensor: Any, path: Path | None, reaches: str, verbatim: bool = False) -> None:
        if not (isinstance(tensor, torch.Tensor) and tensor.is_floating_point()) or path is None:
            return
        scan, here = self.context.scan, not tensor.isfinite().all()
        holders = [sample for sample in scan.good if path in sample.fields and sample.fields[path].nonfinite]
        if holders and (here or (verbatim and self.context.direct)):
            finding = non_finite_finding(scan, path, holders, "warning")
            self.findings.append(
                replace(finding, note=f"it reaches {reaches} unmasked, and turns the weights into NaN")
            )
        elif here:
            leaf, indices = self.leaves[path], self.context.indices
            rows = zip(indices, leaf) if leaf.ndim and len(leaf) == len(indices) else ()
            culprit = next((named(scan.feed, index) for index, row in rows if not row.isfinite().all()), None)
            message, fix = f"{field_name(path)} brings NaN or inf to {reaches}", "fill, mask or drop those values"
            self.findings.append(Finding("non-finite", "warning", scan.place(culprit), message, fix, subject=str(path)))

    def _explain(self, error: Exception, operation: Operation | None) -> None:
        text, line = error_text(error), user_line(error)
        if NOT_ABOUT_DATA.search(text) or any(finding.severity == "error" for finding in self.findings):
            return
        problem = None if operation is None else operations.diagnose(operation, self.context.samples, text)
        problem = problem or self._wrong_fields(error, text, line)
        if problem is not None:
            finding = self._finding(problem, operation)
            where = "" if operation is not None and operation.name in LAYERS else line
            place, note = ", ".join(filter(None, [finding.place, where])), "; ".join(filter(None, [finding.note, text]))
            self.findings.append(replace(finding, place=place, note=note, cause=error))

    def _wrong_fields(self, error: Exception, text: str, line: str) -> Problem | None:
        keys = list(dict.fromkeys(path[0] for path in self.leaves if path))
        unpacking = "values to unpack" in text and not self.first_layer
        lookup = isinstance(error, (KeyError, IndexError, TypeError)) and "batch[" in line and not self.first_layer
        missing = isinstance(error, KeyError) and (error.args[0],) in (self.context.passed_fields or ())
        strings = [path for path, leaf in self.leaves.items() if isinstance(leaf, (list, tuple))]
        treated_as_tensor = strings and re.search(r"'(tuple|list)' object|must be Tensor, not (tuple|list)", text)
        if not (unpacking or lookup or missing or treated_as_tensor):
            return None
        listed = ", ".join(f"{field_name(path, '')} {_brief(leaf)}" for path, leaf in list(self.leaves.items())[:5])
        message = f"the step cannot use this batch of {len(keys)} fields: {listed}"
        if (passed := self.context.passed_fields) and set(passed) != set(self.leaves):
            message += f"; train batches have {', '.join(field_name(path, '') for path in passed[:5])}"
        return Problem(
            "batch-fields", message, "have the dataset return the fields and types that the step takes", None
        )

    def _finding(self, problem: Problem, operation: Operation | None, sample: Sample | None = None) -> Finding:
        scan, path = self.context.scan, problem.field
        if sample is None and len(self.context.indices) == 1:
            sample = scan.sample(self.context.indices[0])
        place = scan.place(sample)
        if sample is None and self.context.like_train:
            place = f"train and {place}"
        if operation is not None:
            place += f", layer {operation.layer} of the model" if operation.name == "forward" else f", {operation}"
        note = ""
        if path is not None:
            note = f"{field_name(path)} is {_brief(self.leaves[path])}"
            steps = scan.traced[0].steps if scan.traced and path == scan.main else []
            source = type(scan.feed.parts[0].dataset).__name__ if scan.feed.parts else ""
            last = [getattr(scan.feed.collate, "__name__", "collate_fn")] if scan.feed.own_collate else []
            note += f", from {' > '.join([source, *(step.name for step in steps[-5:]), *last])}" if source else ""
        subject = str(path) if problem.code == "label-range" else ""
        return Finding(problem.code, problem.severity, place, problem.message, problem.fix, note, subject=subject)


def failed_hook(split: str, batch: Any, error: Exception) -> Iterator[Finding]:
    """A transform that refuses the batch in a transfer hook. A plain bug in the hook is not ours to explain."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code.co_name.endswith("forward")]
    text, line = error_text(error), user_line(error)
    if frames and line and not (isinstance(error, DataProfError) or NOT_ABOUT_DATA.search(text)):
        given = ", ".join(f"{field_name(path)} {_brief(leaf)}" for path, leaf in list(fields(batch).items())[:3])
        message = f"{type(frames[-1].f_locals.get('self')).__name__} fails in a transfer hook, on {given}"
        fix = "give it the dtype and layout that it needs: most take float (N, C, H, W)"
        yield Finding("transform-input", "error", f"{split} data, {line}", message, fix, text, cause=error)


def _are_bytes(x: torch.Tensor) -> bool:
    """Whole numbers or, if they have been resized since, reaching nearly to 255."""
    return bool((x - x.round()).abs().max() < 0.01) or 230 < float(x.max()) <= 255.01


def _brief(leaf: Any) -> str:
    return operations._shown(leaf).removeprefix("a ")


def _breaks(limit: Limit, value: Value) -> bool:
    return any(end != limit.ignored and not 0 <= end <= limit.highest for end in (value.lo, value.hi) if value.numeric)
