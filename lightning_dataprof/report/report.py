"""`Report`: all that was found out, as plain data."""

from __future__ import annotations

import html
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..findings import Finding, Gap
from ..monitor.advice import Speed
from ..monitor.forecast import Memory
from ..observe.sweep.run import Swept
from ..observe.values import Value, pooled
from ..stats.result import Stats
from . import terminal

FORMAT = 2  # adds `swept`
_SAVED_OF_A_FINDING = ("code", "severity", "place", "message", "fix", "note", "samples")


@dataclass
class StepRow:
    """What one step gave, over the samples that were traced."""

    name: str
    type: str
    shape: str
    dtype: str
    range: str
    ms: float | None = None

    @classmethod
    def of(cls, name: str, values: list[Value], ms: float | None = None) -> StepRow:
        first = values[0]
        shape = f"{first.shape[1]}x{first.shape[0]}" if first.kind == "PIL" else str(list(first.shape))
        varies = " (varies)" if len({value.shape for value in values}) > 1 else ""
        return cls(name, f"{first.kind} {first.mode}".strip(), shape + varies, first.dtype, pooled(values).span, ms)


def _split_of(key: str) -> str:
    """The second loader of val is listed as "val[1]"."""
    return key.partition("[")[0]


@dataclass
class Report:
    """The outcome of the checks and measurements. Splits are "train", "val", "test" and "predict".

    Attributes:
        findings: Errors, warnings and notes, one for each cause.
        not_checked: What could not be seen, and why.
        memory: What each split weighs.
        speed: How fast each split ran, and what to change.
        stats: The statistics of each AutoNormalize that the run applies, by name. The unnamed one is "default".
        read: For each split, how many samples were read, and of how many.
        swept: For each split, how much of its dataset's columns and files was looked through.
        steps: For each split, what each transform gave.
    """

    findings: list[Finding] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    memory: dict[str, Memory] = field(default_factory=dict)
    speed: dict[str, Speed] = field(default_factory=dict)
    stats: dict[str, Stats] = field(default_factory=dict)
    read: dict[str, tuple[int, int]] = field(default_factory=dict)
    steps: dict[str, list[StepRow]] = field(default_factory=dict)
    swept: dict[str, list[Swept]] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list, compare=False, repr=False)  # what `not_checked` is rendered from
    all_stats: dict[str, Stats] = field(default_factory=dict, compare=False, repr=False)  # also those no step applies

    @classmethod
    def of_nothing(cls, why: Gap) -> Report:
        return cls(not_checked=[str(why)], gaps=[why])

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    def take_tables(self, earlier: Report, without: set[str]) -> None:
        """Keep an earlier report's figures, but for those of some splits."""
        for own, theirs in zip(self._tables, earlier._tables):
            own.update({key: item for key, item in theirs.items() if _split_of(key) not in without})

    def put_train_first(self) -> None:
        """Val is looked at first when there is a sanity check."""
        for table in self._tables:
            table.update({key: table.pop(key) for key in list(table) if _split_of(key) != "train"})

    @property
    def _tables(self) -> list[dict[str, Any]]:
        return [self.memory, self.speed, self.read, self.steps, self.swept]

    def to_json(self) -> str:
        findings = [{name: getattr(finding, name) for name in _SAVED_OF_A_FINDING} for finding in self.findings]
        rest = {name: value for name, value in vars(self).items() if name not in ("findings", "gaps", "all_stats")}
        return json.dumps({"format": FORMAT, "findings": findings, **rest}, default=asdict, indent=1)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Report:
        saved: dict[str, Any] = json.loads(Path(path).read_bytes())
        if not isinstance(saved, dict) or saved.get("format") not in range(1, FORMAT + 1):
            raise ValueError(f"{path} is not a report, or is one from a newer release of lightning_dataprof")
        return cls(
            [Finding(**finding | {"samples": tuple(finding["samples"])}) for finding in saved["findings"]],
            saved["not_checked"],
            {split: Memory(**memory) for split, memory in saved["memory"].items()},
            {split: Speed(**speed) for split, speed in saved["speed"].items()},
            {name: Stats.from_dict(stats) for name, stats in saved["stats"].items()},
            {split: tuple(counts) for split, counts in saved["read"].items()},
            {split: [StepRow(**row) for row in rows] for split, rows in saved["steps"].items()},
            {split: [Swept(**one) for one in swept] for split, swept in saved.get("swept", {}).items()},
        )

    def __str__(self) -> str:
        return terminal.plain(self)

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'
