"""Reads a loader's samples ahead of the run, as many as time allows, and keeps only what the run would see too."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

from tqdm.auto import tqdm

from ..findings import Gap, Why
from . import samplers, venue
from .child import Ending, Lost, can_seal
from .datasets import shuffled, take
from .doubts import doubtful_failures, is_plain_mistake
from .failure import Failure
from .holdings import MOST_PARTS
from .loader import Loader, Venue
from .machine import ALONE, Ranks
from .reader import SampleReader, StreamReader
from .sample import DETAILED, Sample
from .scan import BadBatch, Scan, unread
from .sweep.run import Sweep, sweep

PATIENCE = 10.0  # seconds that the checks wait for one sample, before it counts as hung
MOST_KEPT = 10_000  # past this many samples, only notable ones are kept
STREAM_ITEMS = 256  # that are read of a stream, when reading was asked for
_LEAST_PATIENCE, _PATIENCE_SHARE = 1.0, 0.6  # seconds, and of the time at hand; the rest is for the other samples
_SAMPLES_PER_READER, _MOST_READERS = 64, 4  # under a budget; a child costs as much as some dozens of samples
_FIRST_OF_A_PART = 3  # samples of each member of a ConcatDataset that are read in detail
_BEFORE_SUSPECTS = 3  # ordinary samples that are read first, so that the odd ones have something to differ from
_SWEEPING_SHARE = 0.75  # of the time, at most
_LEAST_READING = 0.3  # seconds, after a sweep
_MOST_READING = 0.45  # of the time, after a sweep of very many
_GRACE = 0.5  # seconds
VERY_MANY = 5000  # samples; only a sweep can cover that many
_MOST_LOST, _MOST_FAILURES = 3, 50
_CONFIRMING_SECONDS = 2.0  # past the deadline, since the run is about to be stopped anyway
_MOST_SUSPECT_BATCHES = 8


def read_sealed(
    loader: Loader, seconds: float, ranks: Ranks = ALONE, most: int | None = None, sparing: bool = False
) -> Scan:
    """For the default checks: this rank's share of the loader, in sealed children or not at all.

    `sparing` leaves to other loaders the time that would go into a few more of very many samples.
    """
    if loader.stream:
        return _unread(loader, Why.STREAM)
    if not can_seal():
        return replace(_unread(loader, Why.NO_SEAL), sweep=_swept(loader, seconds if most is None else 0, ranks))
    if seconds <= 0:
        return _unread(loader, Why.NO_TIME)
    return _read(loader, time.monotonic() + seconds, ranks, most, sparing)


def read_anyhow(loader: Loader, seconds: float) -> Scan:
    """For when the user has asked: in the first venue that works. With no limit on time, all of it."""
    deadline, scan = time.monotonic() + seconds, Scan(loader)
    try:
        reading = venue.first_venue(loader)
        while True:
            scan = _read_stream(reading, deadline) if reading.stream else _read(reading, deadline, ALONE, None)
            if scan.obstacle is None:
                break
            if reading.stream and (scan.obstacle.effect or reading.workers):
                return replace(scan, loader=loader)
            reading = venue.next_venue(reading, scan.obstacle)
    except venue.Unreadable as refusal:
        return replace(scan, loader=loader, stopped_by=_gap(loader, Why.UNFINISHED, str(refusal)))
    loader.note_drawn(reading.drawn)
    if reading.stream and not loader.stream:  # it can be read only in its order, so no batches can be tried
        return replace(scan, loader=loader, obstacle=Lost(Ending.OUT_OF_ORDER))
    return replace(scan, loader=loader, read_from=reading)


def read_batch(loader: Loader, indices: list[int]) -> Scan:
    """Read and collate, in a sealed child, the samples of a batch that has failed in the run."""
    deadline = time.monotonic() + PATIENCE
    scan = _read_samples(loader, indices, set(indices[:2]), 1, deadline)
    if len(scan.good) == len(indices):
        scan.bad_batch = _first_bad_batch(loader, [indices], deadline)
    return scan


def read_one(loader: Loader, index: int) -> Scan:
    """In the loader's own venue."""
    return _read_samples(loader, [index], {index}, 1, time.monotonic() + PATIENCE)


def _gap(loader: Loader, why: Why, detail: str = "") -> Gap:
    return loader.gap(f"{loader.name} samples", why, detail)


def _unread(loader: Loader, why: Why) -> Scan:
    return Scan(loader, stopped_by=_gap(loader, why))


def _stop_at(scan: Scan, lost: Lost, sample: Sample | None = None) -> Scan:
    scan.obstacle = lost if venue.is_obstacle(lost) else None
    scan.stopped_by = _gap(scan.loader, *why_lost(lost, str(sample or "it")))
    return scan


def why_lost(lost: Lost, subject: str) -> tuple[Why, str]:
    """The reason for the gap that a lost item leaves."""
    return {
        Ending.STOPPED: (Why.SIDE_EFFECT, lost.detail),
        Ending.STRANDED: (Why.NEEDS_ITS_PROCESS, lost.detail),
        Ending.USED_UP: (Why.UNFINISHED, f"a read fails only after other reads ({lost.detail})"),
        Ending.OUT_OF_ORDER: (Why.UNFINISHED, f"they can be read only in order ({lost.detail})"),
        Ending.TOO_EARLY: (Why.UNFINISHED, f"the run may yet add those that fail now ({lost.detail})"),
        Ending.OUT_OF_TIME: (Why.NO_TIME, ""),
        Ending.HUNG: (Why.UNFINISHED, f"{subject} had not returned after {lost.seconds:.1f} s"),
        Ending.SIGNALLED: (Why.UNFINISHED, f"the child was ended from outside ({lost.detail})"),
        Ending.CRASHED: (Why.UNFINISHED, f"the child crashed ({lost.detail})"),
    }[lost.ending]


def _read(loader: Loader, deadline: float, ranks: Ranks, most: int | None, sparing: bool = False) -> Scan:
    if loader.known_indices is None and loader.drawn is None:
        drawn = samplers.first_batches(loader)
        if isinstance(drawn, Lost):
            return _stop_at(Scan(loader), drawn)
        loader.note_drawn(drawn)
    if loader.reachable is None:
        return _unread(loader, Why.UNKNOWN_ORDER)
    if not len(loader.reachable):
        return Scan(loader)
    seconds = deadline - time.monotonic()
    swept = _swept(loader, seconds if most is None else 0, ranks)
    if len(loader.reachable) > VERY_MANY and (sparing or swept.swept):  # the time is worth more elsewhere
        deadline = min(deadline, time.monotonic() + (_LEAST_READING if sparing else _MOST_READING * seconds))
    if swept.swept:
        deadline = max(deadline, time.monotonic() + _LEAST_READING)
    plan, detailed = _plan(loader, deadline)
    mine = plan[:most][ranks.rank :: ranks.size]
    mine = list(dict.fromkeys([*mine[:_BEFORE_SUSPECTS], *swept.suspects, *mine]))
    readers = (
        ranks.cores if math.isinf(deadline) else min(ranks.cores, _MOST_READERS, len(mine) // _SAMPLES_PER_READER + 1)
    )
    detailed |= set(mine[:DETAILED] if ranks.size > 1 else ())
    scan = _read_samples(loader, mine, detailed, readers, deadline, swept.strong and _BEFORE_SUSPECTS + swept.strong)
    scan.sweep = swept
    for sample in scan.samples:
        sample.file = sample.file or (swept.file_of(sample.index) if sample.failure else "")
    if scan.stopped_by is None and len(plan[:most]) < len(loader.reachable):
        scan.stopped_by = _gap(loader, Why.NO_TIME)
    if scan.obstacle is None:
        _confirm_collation(scan, max(deadline, time.monotonic() + _CONFIRMING_SECONDS))
    return scan


def _swept(loader: Loader, seconds: float, ranks: Ranks) -> Sweep:
    """Not where every sample is going to be read."""
    is_worth_it = (
        0 < seconds < math.inf and loader.reachable is not None and len(loader.reachable) > _SAMPLES_PER_READER
    )
    return sweep(loader, _SWEEPING_SHARE * seconds, ranks) if is_worth_it else Sweep()


def _plan(loader: Loader, deadline: float) -> tuple[list[int], set[int]]:
    """The order to read in, and the samples to read in detail. A slow machine reads a shorter start of the same."""
    indices = loader.reachable
    assert indices is not None
    everything = math.isinf(deadline)
    count = len(indices) if everything else min(len(indices), MOST_KEPT)
    spread = take(indices, shuffled(len(indices), range(count))).tolist()
    detailed = [int(indices[0]), *spread[: DETAILED - 1]]
    if 1 < len(loader.parts) <= MOST_PARTS:
        detailed += [int(index) for part in loader.parts for index in part.outer[:_FIRST_OF_A_PART]]
    order = [*detailed[: _BEFORE_SUSPECTS - 1], int(indices[-1]), *detailed, *spread]
    return list(dict.fromkeys(order)), set(detailed)


def _read_samples(
    loader: Loader, plan: Sequence[int], detailed: set[int], readers: int, deadline: float, urgent: int = 0
) -> Scan:
    """The first `urgent` samples may take a little past the deadline, since they may well stop the run."""
    scan, everything = Scan(loader), math.isinf(deadline)
    needs_init_fn = loader.workers and loader.source.worker_init_fn and loader.venue is Venue.COPY
    scan.certain = loader.plain and not needs_init_fn
    patience = min(PATIENCE, max(_LEAST_PATIENCE, _PATIENCE_SHARE * (deadline - time.monotonic())))
    results = venue.run(
        loader,
        SampleReader(loader, detailed),
        plan,
        readers=readers,
        deadline=deadline + _GRACE * bool(urgent),
        patience=patience,
    )
    hidden = None if everything else True  # None: shown on a terminal only
    lost = failures = 0
    with (
        contextlib.closing(results),
        tqdm(desc=f"Checking {loader.name}", total=len(plan), leave=False, delay=1, disable=hidden) as bar,
    ):
        for index, result in results:
            if isinstance(result, Lost):
                _stop_at(scan, result, unread(loader, index))
                if result.ending not in (Ending.CRASHED, Ending.HUNG):
                    break
                sample, lost = replace(unread(loader, index), lost=result, notable=True), lost + 1
            else:
                sample, scan.read, failures = result, scan.read + 1, failures + (result.failure is not None)
                sample.file = sample.file or (unread(loader, index).file if sample.notable else "")
            if len(scan.samples) < MOST_KEPT or sample.notable:
                scan.samples.append(sample)
            bar.update()
            if urgent and scan.read + lost >= urgent and time.monotonic() > deadline:
                break
            if lost >= _MOST_LOST or (failures >= _MOST_FAILURES and (not everything or failures == scan.read)):
                scan.stopped_by = scan.stopped_by or _gap(loader, Why.TOO_MANY_FAILURES)
                break
    if scan.read < len(plan):
        scan.stopped_by = scan.stopped_by or _gap(loader, Why.NO_TIME)
    _drop_doubtful_failures(scan)
    return replace(scan)  # without what was worked out from the dropped samples


def _drop_doubtful_failures(scan: Scan) -> None:
    for samples, doubt in list(doubtful_failures(scan)):
        doubted = {sample.index for sample in samples}
        scan.samples[:] = [sample for sample in scan.samples if sample.index not in doubted]
        scan.read -= sum(sample.lost is None for sample in samples)
        _stop_at(scan, doubt)
        if doubt.ending is Ending.OUT_OF_ORDER:  # then those that did not fail may be the wrong ones
            scan.samples, scan.read = [], 0
            return


def _read_stream(loader: Loader, deadline: float) -> Scan:
    scan = Scan(loader, certain=loader.plain or not loader.is_dataloader, stopped_by=_gap(loader, Why.STREAM))
    results = venue.run(loader, StreamReader(loader), range(STREAM_ITEMS), deadline=deadline, may_connect=False)
    with contextlib.closing(results):
        for _, result in results:
            if isinstance(result, Lost):
                return _stop_at(scan, result)
            if result is None:
                return replace(scan, stopped_by=None)
            if result.failure and not scan.read and _may_fail_only_here(loader, result.failure):
                return _stop_at(scan, Lost(Ending.STRANDED, result.failure.text))
            scan.samples.append(result)
            scan.read += 1
            if result.failure:
                break
    return scan


def _may_fail_only_here(loader: Loader, failure: Failure) -> bool:
    """A stream that fails at once may need to be in one of its workers, or in the main process."""
    if loader.workers:
        return failure.step is None and not failure.in_decoder
    return loader.venue is Venue.SEALED and not is_plain_mistake(failure)


def _confirm_collation(scan: Scan, deadline: float) -> None:
    """Put a suspect in a batch that the run can really meet, and collate that with the user's own function."""
    loader, odd = scan.loader, [sample.index for sample in scan.good if sample.uncollatable]
    typical = {sample.index for sample in scan.typical}
    rare = [sample.index for sample in scan.good if sample.index not in typical]
    stacked = loader.plain and loader.batched and not loader.own_collate
    if not odd and not (stacked and loader.batch_size != 1 and rare):
        return
    others = sorted((sample.index for sample in scan.good), key=lambda index: index not in typical)
    wanted = dict.fromkeys([*rare[:_MOST_SUSPECT_BATCHES], *odd[:_MOST_SUSPECT_BATCHES]])
    batches = [batch for index in wanted if (batch := loader.batch_with(index, others))]
    if stacked and loader.regular and not loader.in_order:  # any two samples can meet, and two are enough
        batches = [batch[:2] for batch in batches]
    unreadable = {sample.index for sample in scan.samples if not sample.fields}
    scan.bad_batch = _first_bad_batch(loader, [batch for batch in batches if unreadable.isdisjoint(batch)], deadline)


def _first_bad_batch(loader: Loader, batches: list[list[int]], deadline: float) -> BadBatch | None:
    def search() -> BadBatch | None:
        for batch in batches:
            try:
                with loader.as_worker():
                    loader.fetch(batch)
            except Exception as error:
                return BadBatch(batch, Failure.of(error))
        return None

    found = venue.run_once(loader, search, deadline=deadline)
    return None if isinstance(found, Lost) or (found and found.failure.from_forking) else found
