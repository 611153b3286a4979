"""Says whether data held a run back, why, and what to set."""

from __future__ import annotations

import statistics
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..observe.libraries import DECODING_STEPS
from ..observe.machine import Ranks, free_memory, free_shared_memory
from ..observe.scan import Scan
from ..rules.resources import WORTH_SAYING
from .forecast import Memory
from .meter import Totals

READING, COLLATING = "reading and decoding", "collate"
MOST_WORKERS = 32
_WORTH_CHANGING = 1.15  # gain; less is within the error of the prediction
_NEARLY_BEST = 1.07  # times the shortest period, for which fewer workers are preferred
_WORTH_PERSISTING = 1.03  # gain
_KEEPS_UP = 0.7  # of the main process's time, if workers need less than this
_MOSTLY_COMPUTING, _NOT_WAITING = 0.5, 0.7  # share of a sample's time that is spent on a core
_STARVED, _CORES_TO_SPARE = 0.2, 0.9  # share of the period spent waiting; share of the cores in use
_LOADER_BOUND = 1.05  # times the main process's own period
_USABLE = 0.8  # share of free memory
# What a worker's batch costs beyond making it, in seconds: a message, and a copy through shared memory.
_HANDOVER, _HANDOVER_PER_BYTE, _WORKER_START = 0.0012, 0.6e-9, 0.02
_WORKER_BYTES = 100 * 2**20


@dataclass
class Speed:
    """How fast one split ran. Times are means per batch, in milliseconds.

    Attributes:
        startup_ms: Starting the workers and waiting for their first batch, per epoch.
        sample_ms: Making one sample in one process.
        sample_costs: The share of `sample_ms` that each part takes.
        settings: The DataLoader arguments advised; empty if nothing is to be gained.
        expected_gain: The throughput that they should give, as a multiple of this run's.
        slowest_rank: The rank that waited longest for data.
    """

    batches: int = 0
    samples_per_sec: float | None = None
    wait_ms: float | None = None
    transfer_ms: float | None = None
    step_ms: float | None = None
    startup_ms: float | None = None
    stall_fraction: float | None = None
    sample_ms: float | None = None
    sample_costs: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    expected_gain: float | None = None
    slowest_rank: int | None = None
    verdict: str = ""


def sample_cost(scan: Scan) -> Speed:
    """Tracing slows every part about alike, so shares come from traced reads and the total from plain ones."""
    timed = [sample for sample in scan.detailed if sample.seconds]
    timed = timed[1:] or timed  # the first read warms things up
    if not timed:
        return Speed()
    parts: Counter[str] = Counter()
    for sample in timed:
        steps = [step for step in sample.steps if step.owner != "collate_fn" and step.name not in DECODING_STEPS]
        scale = sample.seconds / max(sample.traced_seconds, sum(step.seconds for step in steps), 1e-9)
        for step in steps:
            parts[step.name] += step.seconds * scale  # type: ignore[assignment]
        parts[READING] += sample.seconds - scale * sum(step.seconds for step in steps)  # type: ignore[assignment]
    parts[COLLATING] = len(timed) * statistics.median(
        [s.collate_seconds for s in scan.good if s.collate_seconds] or [0]
    )  # type: ignore[assignment]
    total = sum(parts.values())
    return Speed(
        sample_ms=1000 * total / len(timed), sample_costs={name: cost / total for name, cost in parts.most_common()}
    )


def summarize(scan: Scan, totals: Totals, memory: Memory, ranks: Ranks, on_device: bool) -> Speed:
    speed, series = sample_cost(scan), totals.series(ranks.size)
    speed.batches = totals.batches
    for name in ("samples_per_sec", "wait_ms", "transfer_ms", "step_ms", "startup_ms", "stall_fraction"):
        setattr(speed, name, series.get(name))
    stall = speed.stall_fraction or 0.0
    doing = {"train": "Training", "val": "Validation", "test": "Testing", "predict": "Prediction"}[scan.loader.split]
    words = [f"{doing} waited for data {stall:.0%} of the time."]
    if stall >= WORTH_SAYING:
        if speed.sample_ms:
            shares = ", ".join(
                f"{name} {share:.0%}" for name, share in list(speed.sample_costs.items())[:3] if share >= WORTH_SAYING
            )
            words.append(f"A sample costs {speed.sample_ms:.2g} ms: {shares}.")
        words.append(_loader_advice(scan, totals, memory, ranks, speed))
    else:
        words.append("The loader keeps up: there is nothing to gain from its settings.")
    if on_device and totals.transfer > WORTH_SAYING * totals.span > 0:
        words.append(_transfer_advice(scan, totals, speed))
    speed.verdict = " ".join(filter(None, words))
    return speed


def _loader_advice(scan: Scan, totals: Totals, memory: Memory, ranks: Ranks, speed: Speed) -> str:
    loader = scan.loader
    if not loader.is_dataloader:
        return "This is no DataLoader, so no settings can be advised."
    model = _Model.measured(scan, totals, speed, ranks.cores)
    most = most_workers(memory.batch_bytes or 0, ranks)
    most = most if model.waiting else min(ranks.cores, most)
    periods = {workers: model.period(workers, persistent=True) for workers in range(most + 1)}
    workers = next(w for w, period in periods.items() if period <= _NEARLY_BEST * min(periods.values()))
    now = model.period(loader.workers, loader.workers > 0 and loader.source.persistent_workers)
    workers = max(workers, loader.workers) if loader.workers in periods else workers
    if (gain := now / periods[workers]) >= _WORTH_CHANGING:
        speed.settings = {"num_workers": workers} if workers != loader.workers else {}
        if (
            workers
            and model.period(workers, persistent=False) > _WORTH_PERSISTING * periods[workers]
            and not loader.source.persistent_workers
        ):
            speed.settings["persistent_workers"] = True
        else:
            gain = now / model.period(workers, loader.workers > 0 and loader.source.persistent_workers)
        if speed.settings:
            speed.expected_gain = gain
            shard = " The stream must shard itself across workers." if loader.stream and loader.workers < 2 else ""
            return f"{', '.join(f'{k}={v}' for k, v in speed.settings.items())} should give about {gain:.1f}x.{shard}"
    if (
        loader.workers
        and model.making / loader.workers < _KEEPS_UP * model.rest
        and totals.wait > WORTH_SAYING * totals.wall
    ):
        speed.settings = {"prefetch_factor": 2 * loader.source.prefetch_factor}
        return (
            f"The workers keep up on average but not always: try prefetch_factor={speed.settings['prefetch_factor']}."
        )
    if totals.startup > totals.wait:
        return "Most of that was starting workers, which a longer run pays back."
    limit = "memory" if most < min(ranks.cores, MOST_WORKERS) else f"the {ranks.cores} cores at hand"
    return f"More workers would gain nothing with {limit}: make a sample cheaper, or the batch larger."


def most_workers(batch: int, ranks: Ranks) -> int:
    """How many workers memory has room for, with batches of this many bytes."""
    shared = free_shared_memory()
    by_ram = _USABLE * free_memory() / ranks.per_node / (3 * batch + _WORKER_BYTES)
    by_shared = MOST_WORKERS if shared is None else (_USABLE * shared / ranks.per_node / max(batch, 1) - 1) / 2
    return max(0, int(min(max(MOST_WORKERS, ranks.cores), by_ram, by_shared)))


@dataclass
class _Model:
    """Seconds per batch. The slowest of three things sets the pace: the main process, the workers, the cores."""

    rest: float  # of the main process, apart from loading
    rest_cpu: float
    making: float  # one batch, in one process
    making_cpu: float
    handover: float
    cores: int
    epoch: float  # batches
    batches: int
    start: float  # of the workers, if it was measured

    @classmethod
    def measured(cls, scan: Scan, totals: Totals, speed: Speed, cores: int) -> _Model:
        loader, batches = scan.loader, totals.batches
        timed = [sample for sample in scan.detailed if sample.seconds]
        busy = min(1.0, sum(s.cpu_seconds for s in timed) / sum(s.seconds for s in timed)) if timed else 1.0
        wait, rest = totals.wait / max(totals.waits, 1), (totals.wall - totals.wait - totals.startup) / batches
        handover = _HANDOVER + _HANDOVER_PER_BYTE * totals.nbytes / batches
        if not loader.workers:
            making = wait
            busy = busy if timed else min(1.0, totals.cpu / totals.wall)
            rest_cpu = (
                min(rest, max(0.0, totals.cpu / batches - busy * making))
                if busy > _MOSTLY_COMPUTING
                else totals.cpu / batches
            )
        else:
            rest_cpu, period = totals.cpu / batches, rest + wait
            making = (speed.sample_ms or 0) / 1000 * totals.samples / batches
            starved = (
                wait > _STARVED * period
                and (busy * period * loader.workers + rest_cpu) < _CORES_TO_SPARE * cores * period
            )
            making = period * loader.workers - handover if starved or not making else making
        try:
            epoch = float(min(len(loader.source), batches, loader.most_batches))
        except (TypeError, NotImplementedError):
            epoch = batches / max(totals.startups, 1)
        start = totals.startup / totals.startups if totals.startups else 0.0
        return cls(rest, min(rest_cpu, rest * cores), making, making * busy, handover, cores, epoch, batches, start)

    @property
    def waiting(self) -> bool:
        return self.making_cpu < _NOT_WAITING * self.making

    def period(self, workers: int, persistent: bool) -> float:
        if not workers:
            return self.rest + self.making
        busy = (self.making_cpu + self.rest_cpu + self.handover) / self.cores
        steady = max(self.rest + self.handover / 3, (self.making + self.handover) / min(workers, self.epoch), busy)
        # Each epoch waits for its first batch, while the other workers' first batches come for free.
        first = max(0.0, self.making - steady * (workers if steady > _LOADER_BOUND * self.rest else 0))
        start = max(self.start - self.making, _WORKER_START * workers)
        return steady + first / self.epoch + start / (self.batches if persistent else self.epoch)


def _transfer_advice(scan: Scan, totals: Totals, speed: Speed) -> str:
    loader, ways = scan.loader, []
    if loader.is_dataloader and not loader.source.pin_memory:
        speed.settings["pin_memory"] = True
        ways.append("set pin_memory=True")
    steps = scan.detailed[0].steps if scan.detailed else []
    if any(step.got.dtype == "uint8" and step.gave.floating for step in steps):
        ways.append("send uint8, a quarter of the bytes, and convert in on_after_batch_transfer")
    share = f"Moving batches to the device took {totals.transfer / totals.span:.0%}"
    return f"{share}: {', and '.join(ways)}." if ways else f"{share}."
