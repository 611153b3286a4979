"""Turns a `Scan` into its part of the report."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..findings import Gap, Why
from ..monitor.advice import sample_cost
from ..monitor.forecast import forecast
from ..observe.scan import Scan
from ..rules import lacks_samples
from .report import Report, StepRow


def enter_scan(report: Report, scan: Scan) -> None:
    key = scan.loader.key
    if scan.watched and key in report.memory:  # real batches have been weighed by now
        report.memory[key].fill_in(forecast(scan, with_disk=report.memory[key].epoch_bytes is None))
    else:
        report.memory[key] = forecast(scan)
    report.speed[key], report.steps[key] = sample_cost(scan), step_rows(scan)
    if (total := _total(scan)) is not None:
        report.read[scan.loader.name] = (min(scan.read, total), total)
    if scan.sweep.swept:
        report.swept[scan.loader.name] = scan.sweep.swept
    report.put_train_first()


def _total(scan: Scan) -> int | None:
    if scan.loader.reachable is not None:
        return len(scan.loader.reachable)
    return scan.read if scan.is_whole else None


def step_rows(scan: Scan) -> list[StepRow]:
    rows = []
    for steps in (step.calls for step in scan.steps):
        if steps[0].previous is None:
            rows.append(StepRow.of("(input)", [step.got for step in steps]))
        middle = sorted(step.seconds for step in steps)[len(steps) // 2]
        rows.append(StepRow.of(steps[0].name, [step.gave for step in steps], 1000 * middle))
    if not rows and scan.main is not None:
        rows.append(StepRow.of("(sample)", scan.column(scan.main)))
    return rows


def gaps_of(scan: Scan) -> Iterator[Gap]:
    loader, name, total = scan.loader, scan.loader.name, _total(scan)
    if scan.stopped_by is not None and total is None:
        yield (
            replace(scan.stopped_by, what=f"{name} samples past the first {scan.read}")
            if scan.read
            else scan.stopped_by
        )
    elif scan.stopped_by is not None and total is not None and scan.read < total:
        yield replace(scan.stopped_by, what=f"{total - scan.read:,} of {total:,} {name} samples")
    if unfinished := [one for one in scan.sweep.swept if one.count < one.total and not scan.is_whole]:
        first, more = unfinished[0], f", and {len(unfinished) - 1} more like it" if len(unfinished) > 1 else ""
        yield loader.gap(f"{first.total - first.count:,} of {first.total:,} {name} {first.entries}{more}", Why.NO_TIME)
    if scan.sweep.passed_over and not scan.is_whole:
        what, error = next(iter(scan.sweep.passed_over.items()))
        yield loader.gap(
            f"the sweep of the {name} dataset", Why.OUT_OF_SIGHT, f"{what} cannot be looked through ({error})"
        )
    has_own_files = len({sample.file for sample in scan.good if sample.file}) > len(scan.good) / 2
    if has_own_files and not (scan.is_whole or loader.stream or any(one.are_files for one in scan.sweep.swept)):
        yield loader.gap(f"the files of the other {name} samples", Why.OUT_OF_SIGHT, "their paths were not learned")
    if scan.good and any(map(lacks_samples, [scan, *scan.steps[:1]])):
        yield loader.gap(f"some rules on the values of {name} samples", Why.TOO_FEW)
    if opaque := next((sample.opaque for sample in scan.samples if sample.opaque), ""):
        yield loader.gap(f"the inside of {name} samples", Why.OUT_OF_SIGHT, opaque)
    if loader.assumed:
        yield loader.gap(f"{name} batches", Why.NOT_REACHED, "a dataset was given, not its loader")
    elif not (loader.plain or loader.stream):
        reason = f"{type(loader.source).__name__} makes them its own way"
        yield loader.gap(f"{name} batches before the run", Why.OUT_OF_SIGHT, reason)
