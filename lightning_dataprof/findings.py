"""What the package tells the user: findings, and the error and warning that carry them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning", "note"]
FailOn = Literal["error", "warning", "never"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
LONGEST_FINDING = 880

# Each code has an entry in docs/findings.md.
CODES = frozenset({
    "not-a-transform", "transform-input", "transform-arity", "step-does-nothing", "step-skips-field", "step-clips",
    "stored-data-changed", "pixels-scrambled", "extra-axis",
    "unreadable-file", "sample-fails", "sample-hangs", "cannot-collate", "file-mode", "loader-fails",
    "normalize-channels", "normalize-scale", "normalized-twice", "zero-std", "non-finite", "constant-input",
    "scale-outlier", "input-scale",
    "mask-values", "mask-misaligned", "label-range", "target-type", "loss-broadcast",
    "channel-mismatch", "size-mismatch", "dtype-mismatch", "batch-axis", "batch-fields", "odd-batch", "contract",
    "empty-split", "split-preprocessing", "class-mapping", "eval-augmented", "transform-unused", "split-overlap",
    "unshuffled-labels", "stream-duplicated", "generator-copied",
    "stats-unavailable", "stats-changed", "memory-limit", "memory-growth", "data-stall",
})  # fmt: skip


@dataclass(frozen=True)
class Finding:
    """One cause of trouble, where it is, and what to change.

    Attributes:
        code: A readable name such as ``channel-mismatch``; ``ignore`` takes these.
        severity: ``"error"`` if the run would crash or breaks a contract, ``"warning"`` for a judgement about values,
            ``"note"`` for what may well be on purpose.
        place: The split, and the sample, file, step or layer.
        message: What is wrong.
        fix: What to change.
        note: What else was seen.
        samples: Every sample or file found to share this cause.
    """

    code: str
    severity: Severity
    place: str
    message: str
    fix: str
    note: str = ""
    samples: tuple[str, ...] = ()
    subject: str = field(default="", compare=False, repr=False)  # with `code`, tells one cause from another
    cause: BaseException | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        place = self.place + (f"; {len(self.samples) - 1} more like it" if len(self.samples) > 1 else "")
        heads = (f"{self.severity}[{self.code}]: ", "  --> ", "  note: ", "  help: ")
        bodies = [printable(text) for text in (self.message, place, self.note, self.fix)]
        room = width = LONGEST_FINDING - sum(len(head) + 1 for head in heads)
        while sum(min(len(body), width) for body in bodies) > room:
            width -= 10
        return "\n".join(head + shorten(body, width) for head, body in zip(heads, bodies) if body)


class DataProfError(RuntimeError):
    """The data would crash the run, breaks a declared contract, or has no usable statistics.

    Attributes:
        findings: The findings that stopped the run. The user's own exception, if any, is ``__cause__``.
    """

    # A DataLoader rebuilds a worker's exception from its text alone, so text must be accepted too.
    def __init__(self, findings: Iterable[Finding] | str = ()) -> None:
        self.findings = [] if isinstance(findings, str) else list(findings)
        super().__init__(findings if isinstance(findings, str) else "\n\n".join(map(str, self.findings)))
        if cause := next((finding.cause for finding in self.findings if finding.cause), None):
            self.__cause__ = cause


class DataProfWarning(UserWarning):
    """The data looks wrong, though the run can go on."""


def printable(text: str) -> str:
    """Escape control characters, so that a file name cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shorten(text: str, width: int) -> str:
    """Cut the middle: the end of a path or message tells as much as its start."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def numbers(values: Iterable[float], digits: int = 3) -> str:
    items = [f"{value:.{digits}g}" for value in values]
    return "(" + ", ".join(items if len(items) <= 6 else [*items[:5], f"... {len(items)} in all"]) + ")"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith(("s", "ch")) else "s")


def in_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if size >= 100 or unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
