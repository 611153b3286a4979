"""What the sweep has seen in samples that could not be read ahead. The dataset may deal with it, so these only warn."""

from __future__ import annotations

from collections.abc import Iterator

from PIL import ImageFile

from ..findings import Why
from ..observe.fallbacks import can_catch
from ..observe.model import ModelStep
from ..observe.sample import Sample
from ..observe.scan import Scan
from ..observe.sweep.links import extremes_behind
from ..observe.sweep.tally import Fault
from .model import out_of_range
from .registry import Hit, rule

_MOST_BAD = 0.05  # of the files; with more, the paths are more likely guessed wrong, or the files made on demand


@rule("unreadable-file", "warning", needs=0, fix="replace it, or take it out of the data")
def file_is_bad_by_itself(scan: Scan) -> Iterator[Hit]:
    was_not_read = scan.stopped_by is not None and scan.stopped_by.why is Why.NO_SEAL
    if not (was_not_read and scan.sweep.bad_files) or can_catch(scan.loader.uses):
        return
    looked_at, read = max(one.count for one in scan.sweep.swept if one.are_files), {one.index for one in scan.good}
    for fault, paths in scan.sweep.bad_files.items():
        is_tolerated = read & paths.keys() or (fault is Fault.CUT_SHORT and ImageFile.LOAD_TRUNCATED_IMAGES)
        if len(paths) <= max(_MOST_BAD * looked_at, 1) and not is_tolerated:
            samples = [Sample(index, file=path) for index, path in paths.items()]
            yield Hit(f"the file {fault.value}", scan.place().at(samples[0]), samples=samples, subject=fault)


@rule("label-range", "warning", needs=0, fix="make the values fit the model")
def column_has_a_value_out_of_range(step: ModelStep) -> Iterator[Hit]:
    scan = step.scan
    for use in step.seen.limits:
        path, limit = use.lineage.field, use.limit
        if path is None or not use.lineage.verbatim or use.caught or use.breach or not scan.sweep.columns:
            continue
        if scan.loader.own_collate or scan.setting.has_transfer_hooks:  # which may mend it
            continue
        for topic, value, index in extremes_behind(scan.sweep, scan.good, path):
            was_read = any(sample.index == index for sample in scan.samples)
            if not (was_read or value == limit.ignored or 0 <= value <= limit.highest):
                message, fix = out_of_range(limit, value, value, topic)
                place = scan.place().at(None if index is None else scan.sample(index), use.operation)
                yield Hit(message, place, fix, subject=path)
