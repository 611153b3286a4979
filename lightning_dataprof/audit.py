"""Runs the checks on a set of loaders, and keeps the findings. Shared by the callback, the mixin and `check`."""

from __future__ import annotations

import contextlib
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from .checks import failures, masks, splits, transforms, values, workers
from .checks.spec import Spec, as_expect, sample_contract
from .findings import CODES, SEVERITIES, DataProfError, DataProfWarning, FailOn, Finding
from .monitor.advice import sample_cost
from .monitor.forecast import forecast, memory_limits
from .pipeline.failure import error_text
from .pipeline.feeds import Feed
from .pipeline.machine import ALONE
from .pipeline.scan import Scan, scan_feed
from .report.report import Report, step_rows
from .stats.normalize import find_normalizers, pass_unfilled, tapped

# A warning with the first code says nothing new beside one with any of the others.
_FOLLOWS_FROM = {
    "input-scale": {"normalize-scale", "normalized-twice", "scale-outlier", "file-mode", "split-preprocessing"},
    "split-preprocessing": {
        "normalize-scale",
        "normalized-twice",
        "step-clips",
        "stored-data-changed",
        "scale-outlier",
    },
    "scale-outlier": {"file-mode", "stored-data-changed"},
    "constant-input": {"step-clips", "normalize-scale"},
    "transform-unused": {"eval-augmented"},
    "mask-misaligned": {"step-skips-field"},
    "normalized-twice": {"stored-data-changed"},
}
SCAN_SHARE = 0.55  # of the time budget; the rest is for the rules and for trying batches on the model


@dataclass(frozen=True)
class Options:
    expect: Mapping[str | int, Spec]
    fail_on: FailOn = "error"
    ignore: frozenset[str] = frozenset()
    budget: float = 3.0

    @classmethod
    def of(cls, expect: Any, fail_on: FailOn, ignore: Iterable[str], budget: float) -> Options:
        if fail_on not in get_args(FailOn):
            raise ValueError(f"fail_on must be 'error', 'warning' or 'never', got {fail_on!r}")
        codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
        if unknown := sorted(codes - CODES):
            raise ValueError(f"cannot ignore {unknown}: the finding codes are {', '.join(sorted(CODES))}")
        if not budget > 0:
            raise ValueError(f"budget must be a positive number of seconds, got {budget}")
        return cls(as_expect(expect), fail_on, codes, budget)

    def with_those_of(self, datamodule: Any) -> Options:
        """Add a mixin's contract and ignored codes."""
        if not getattr(datamodule, "_takes_report", False):
            return self
        own = Options.of(datamodule.expect, self.fail_on, datamodule.ignore, self.budget)
        return replace(self, expect={**own.expect, **self.expect}, ignore=own.ignore | self.ignore)


@dataclass
class Setting:
    """What surrounds the loaders."""

    holder: Any = None  # the DataModule, or a model with loader hooks
    with_model: bool = False  # it will be tried, and can settle what the samples alone cannot
    has_hooks: bool = False  # for the transfer, which may go on preprocessing
    overfitting: bool = False  # so an unshuffled loader and a shared split are meant
    train: Feed | None = None  # the training data of a run that does not train


class Audit:
    def __init__(self, options: Options, report: Report, silent: bool = False) -> None:
        self.options, self.report, self.ranks = options, report, ALONE
        self.silent = silent
        self.scans: dict[str, Scan] = {}  # by feed name
        self._unsettled: list[Finding] = []
        self._broken = False

    def stops(self, finding: Finding) -> bool:
        fatal = {"error": SEVERITIES[:1], "warning": SEVERITIES[:2], "never": ()}[self.options.fail_on]
        return finding.severity in fatal and finding.code not in self.options.ignore

    def add(self, findings: Iterable[Finding]) -> None:
        """Keep one finding for each cause: the gravest, and the first of those."""
        kept = self.report.findings
        for finding in findings:
            explained = {other.code for other in kept if other.severity != "note"} & _FOLLOWS_FROM.get(
                finding.code, set()
            )
            if finding.code in self.options.ignore or (explained and finding.severity != "error"):
                continue
            at = next((n for n, f in enumerate(kept) if (f.code, f.subject) == (finding.code, finding.subject)), None)
            if at is not None and SEVERITIES.index(kept[at].severity) <= SEVERITIES.index(finding.severity):
                if kept[at].samples and kept[at].severity == finding.severity:
                    kept[at] = replace(kept[at], samples=tuple(dict.fromkeys(kept[at].samples + finding.samples)))
                continue
            kept[len(kept) if at is None else at : len(kept) if at is None else at + 1] = [replace(finding, cause=None)]
            self._unsettled.append(finding)

    def settle(self) -> None:
        """Raise for the new findings that stop a run, and warn of the others, once."""
        new, self._unsettled = self._unsettled, []
        for finding in new:
            if finding.severity != "note" and not self.stops(finding) and not self.silent:
                warnings.warn(str(finding), DataProfWarning, stacklevel=2)
        if fatal := [finding for finding in new if self.stops(finding)]:
            raise DataProfError(fatal)

    def withdraw(self, earlier_gaps: list[str]) -> bool:
        """Take back the errors and warnings that have not been raised or given yet. Says whether there were any."""
        causes = {(finding.code, finding.subject) for finding in self._unsettled if finding.severity != "note"}
        if causes:
            self.report.findings[:] = [f for f in self.report.findings if (f.code, f.subject) not in causes]
            self.report.not_checked[:], self._unsettled = earlier_gaps, []
        return bool(causes)

    def record(self, error: DataProfError) -> None:
        """Keep the findings of an error that is on its way out, whatever `fail_on` and `ignore` say."""
        known = {(finding.code, finding.message) for finding in self.report.findings}
        self.report.findings += [replace(f, cause=None) for f in error.findings if (f.code, f.message) not in known]

    def share(self) -> None:
        """Give every rank the findings of all. All ranks must call this."""
        everyone = self.ranks.gather(([replace(f, cause=None) for f in self.report.findings], self.report.not_checked))
        for rank, (findings, gaps) in enumerate(everyone):
            if rank != self.ranks.rank:
                self.add(findings)
                self.report.not_checked += [gap for gap in gaps if gap not in self.report.not_checked]

    def unchecked(self, what: str) -> None:
        if what not in self.report.not_checked:
            self.report.not_checked.append(what)

    @contextlib.contextmanager
    def protect(self, what: str) -> Iterator[None]:
        """A failure of ours costs one warning, never the run."""
        try:
            yield
        except (DataProfError, DataProfWarning):
            raise
        except Exception as error:
            self.failed(what, error)

    def failed(self, what: str, error: Exception) -> None:
        self.unchecked(f"{what}: failed with {error_text(error)}")
        if not self._broken and not self.silent:
            self._broken = True
            message = f"lightning_dataprof failed at {what} ({error_text(error)}); the run goes on without that"
            warnings.warn(message, DataProfWarning, stacklevel=3)

    def examine(self, feeds: Sequence[Feed], setting: Setting) -> None:
        """Read the feeds and apply every rule."""
        train = setting.train
        deadline = time.monotonic() + self.options.budget * SCAN_SHARE
        queue = sorted([*feeds, *([train] if train else [])], key=lambda feed: feed.split == "train")
        for position, feed in enumerate(queue):  # training data last, to get the time that the others leave
            left = len(queue) - position
            seconds = max(deadline - time.monotonic(), 0.05) / (left + 0.5 * (left > 1))
            self.scans[feed.name] = Scan(feed)
            if feed is train and find_normalizers(feed.uses):
                continue  # it is normalized as the others are by construction, so none of it need be read
            with self.protect(f"reading {feed.name} samples"):
                self.scans[feed.name] = scan_feed(feed, min(seconds, 0.5) if feed is train else seconds, self.ranks)
        scans = [self.scans[feed.name] for feed in feeds]
        reference = self.scans.pop(train.name) if train else next((s for s in scans if s.feed.split == "train"), None)
        for scan in scans:
            for rule in self._rules(scan, reference, setting):
                with self.protect(f"a rule on {scan.feed.name} samples"):
                    self.add(replace(f, samples=tuple(f"{scan.feed.name} {s}" for s in f.samples)) for f in rule())
        for scan, counts in zip(scans, zip(*self.ranks.gather([scan.read for scan in scans]))):
            with self.protect(f"describing {scan.feed.name} samples"):
                self._describe(scan, sum(counts))
        self.share()

    def examine_unnormalized(self, feeds: Sequence[Feed], holder: Any) -> None:
        self.unchecked("what follows AutoNormalize, and the model: there are no statistics")
        with tapped(pass_unfilled):
            self.examine(feeds, Setting(holder))

    def _rules(self, scan: Scan, train: Scan | None, setting: Setting) -> list[Callable[[], Iterable[Finding]]]:
        feed = scan.feed
        rules: list[Callable[[], Iterable[Finding]]] = [
            lambda: splits.empty_split(feed),
            lambda: failures.unreadable_samples(scan),
            lambda: failures.lost_samples(scan),
            lambda: failures.bad_batch(scan),
            lambda: sample_contract(self.options.expect, scan),
            lambda: transforms.stored_data_rules(scan),
            lambda: transforms.step_rules(scan),
            lambda: masks.mask_rules(scan),
            lambda: values.non_finite(scan, setting.with_model),
            lambda: values.file_modes(scan),
            lambda: values.constant_input(scan),
            lambda: values.scale_outliers(scan),
            lambda: splits.class_mapping(feed, train.feed if train else None),
            lambda: (
                workers.generator_copied(feed, min(self.options.budget / 8, 10))
                if scan.good and feed.split == "train"
                else ()
            ),
            lambda: splits.unshuffled(scan) if feed.split == "train" and not setting.overfitting else (),
        ]
        if train is not None and feed.split != "train":
            # One of several loaders is often the training data on purpose, and predicting on it is common.
            on_purpose = feed.name != feed.split or feed.split == "predict" or setting.overfitting
            rules += [
                lambda: splits.preprocessing(scan, train, setting.has_hooks),
                lambda: splits.eval_augmented(scan, train),
                lambda: splits.transform_unused(train.feed, feed, setting.holder),
                lambda: splits.overlap(scan, train, "note" if on_purpose else "warning"),
            ]
        return [*rules, lambda: splits.subset_transform(feed)]

    def _describe(self, scan: Scan, read: int) -> None:
        feed, report, name = scan.feed, self.report, scan.feed.name
        key = feed.split if feed.number == 0 else name
        report.memory[key], report.speed[key], report.steps[key] = forecast(scan), sample_cost(scan), step_rows(scan)
        self.add(memory_limits(feed, report.memory[key], self.ranks))
        if feed.reachable is None:
            why = (
                "a stream is never read ahead"
                if feed.stream
                else "its sampler is slow, or does not yield integer indices"
            )
            self.unchecked(f"{name} samples and transforms: {why}; batches are watched as they flow")
            return
        report.read[name] = (read, total := len(feed.reachable))
        if read < total:
            stuck = next((sample for sample in scan.samples if sample.lost and not sample.lost.died), None)
            why = "too many had failed" if scan.given_up else "there was no time for them"
            why = f"{stuck} had not returned" if stuck and not read else why
            self.unchecked(f"{total - read:,} of {total:,} {name} samples: {why}")
        if reason := next((sample.unreadable for sample in scan.samples if sample.unreadable), ""):
            self.unchecked(f"the inside of {name} samples: {reason}")
        if not feed.plain:
            self.unchecked(f"{name} batches before the run: {type(feed.loader).__name__} makes them its own way")
        elif feed.assumed:
            self.unchecked(f"{name} batches: a dataset was given, not its loader")
