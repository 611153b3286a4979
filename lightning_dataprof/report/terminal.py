"""The report as text. Everything goes through `Text`, so nothing of the user's is read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text
from tqdm import tqdm

from ..findings import SEVERITIES
from ..stats.result import DEFAULT_NAME
from ..words import counted, in_bytes, printable, shorten

if TYPE_CHECKING:
    from .report import Report

_COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
_MOST_STEPS, _MOST_UNCHECKED = 10, 5


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[Text]:
    cells = [list(head), *([shorten(printable(cell), 30) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    yield Text()
    for number, row in enumerate(cells):
        yield Text("  ".join(map(str.ljust, row, widths)).rstrip(), style="" if number else "bold")


def _size(nbytes: int | None) -> str:
    return "?" if nbytes is None else in_bytes(nbytes)


def headline(report: Report) -> Text:
    read = ", ".join(f"{count:,} of {total:,} {split}" for split, (count, total) in report.read.items())
    tally = [sum(finding.severity == severity for finding in report.findings) for severity in SEVERITIES[:2]]
    found = f"{counted(tally[0], 'error')}, {counted(tally[1], 'warning')}"
    colour = _COLOURS["error"] if tally[0] else _COLOURS["warning"] if tally[1] else "bold green"
    unseen = f" {counted(len(report.not_checked), 'thing')} not checked." if report.not_checked else ""
    return Text.assemble(
        ("dataprof: ", "bold"), (found, colour), f". Read {read} samples." if read else ".", _swept(report), unseen
    )


def _swept(report: Report) -> str:
    swept = [one for own in report.swept.values() for one in own]
    counts = {
        "file": sum(one.count for one in swept if one.are_files),
        "whole column": sum(one.count == one.total for one in swept if not one.are_files),
    }
    found = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    return f" Swept {found}." if found else ""


def statistics(report: Report) -> Iterator[Text]:
    for name, stats in report.stats.items():
        label = "AutoNormalize" + ("" if name == DEFAULT_NAME else f" {name!r}")
        yield Text.assemble((f"{label}: ", "bold"), printable(str(stats)))


def findings(report: Report, severities: Sequence[str] = SEVERITIES, every_sample: bool = False) -> Iterator[Text]:
    for finding in sorted(report.findings, key=lambda finding: SEVERITIES.index(finding.severity)):
        if finding.severity in severities and finding.code != "data-stall":  # the verdict says that one
            text = Text(str(finding))
            text.stylize(_COLOURS[finding.severity], 0, len(finding.severity) + len(finding.code) + 2)
            yield from (Text(), text)
            if every_sample and len(finding.samples) > 1:
                yield from (Text(f"      {printable(sample)}") for sample in finding.samples)


def lines(report: Report, every_sample: bool = False) -> Iterator[Text]:
    yield headline(report)
    if shown := next(((split, rows) for split, rows in report.steps.items() if rows), None):
        split, rows = shown
        cells = [(r.name, r.type, r.shape, r.dtype, r.range, "" if r.ms is None else f"{r.ms:.2f} ms") for r in rows]
        if len(cells) > _MOST_STEPS:
            cells[4:-5] = [(f"({len(cells) - 9} more)", "", "", "", "", "")]
        yield from _table((f"{split} steps", "type", "shape", "dtype", "range", "time"), cells)
    weighed = {split: memory for split, memory in report.memory.items() if memory.sample_bytes is not None}
    if weighed:
        yield from _table(
            ("memory", "on disk", "a sample", "a batch", "held at once", "all loaded"),
            (
                (
                    split, _size(m.disk_bytes), _size(m.sample_bytes),
                    _size(m.batch_bytes) + (f" ({m.batch_size})" if m.batch_size else ""),
                    _size(m.in_flight_bytes) + (f" ({m.workers} workers x {m.prefetch_factor})" if m.workers else ""),
                    _size(m.epoch_bytes),
                )
                for split, m in weighed.items()
            ),
        )  # fmt: skip
    if report.stats:
        yield from (Text(), *statistics(report))
    yield from findings(report, every_sample=every_sample)
    if report.not_checked:
        yield from (Text(), Text("Not checked:", "bold"))
        most = None if every_sample else _MOST_UNCHECKED
        yield from (Text(f"  - {printable(gap)}") for gap in report.not_checked[:most])
        if most and len(report.not_checked) > most:
            yield Text(f"  - {len(report.not_checked) - most} more, in report.not_checked")
    verdicts = [speed for speed in report.speed.values() if speed.verdict]
    for speed in (speed for speed in verdicts if speed is verdicts[0] or speed.settings):
        yield from (
            Text(),
            Text.assemble((f"{speed.samples_per_sec:,.0f} samples/s. ", "bold"), printable(speed.verdict)),
        )


def plain(report: Report) -> str:
    return "\n".join(line.plain for line in lines(report))


def show(texts: Iterable[Text]) -> None:
    """Print above any progress bar: in colour on a terminal, as plain text into a pipe."""
    console = Console(soft_wrap=True, highlight=False)
    text = Text("\n").join(texts)
    if isinstance(console.file, io.TextIOWrapper):  # a console that cannot show a file's name must not stop the run
        text = (
            text
            if text.plain.isascii()
            else Text(text.plain.encode(console.encoding, "backslashreplace").decode(console.encoding))
        )
    with tqdm.external_write_mode():
        console.print(text)
