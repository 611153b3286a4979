"""A run under the callback: the checks of `Run`, plus timing, the model checks, logging and the verdict."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import Any

from ..audit import Options
from ..checks import failures
from ..checks.model import failed_hook
from ..findings import DataProfError, Finding
from ..monitor.advice import summarize
from ..monitor.device import DeviceClock, device_memory
from ..monitor.forecast import Memory
from ..monitor.host import HostMemory
from ..monitor.meter import Meter, Totals
from ..pipeline.failure import error_text, user_line
from ..pipeline.feeds import Feed
from ..pipeline.scan import PATIENCE, scan_batch
from ..report import terminal
from ..report.report import Report
from . import _lightning
from .flow import Flow, Lane
from .outputs import Outputs
from .peers import Peers
from .run import Run
from .steps import ModelWatch


class ProfiledRun(Run):
    with_model = True

    def __init__(self, trainer: Any, options: Options, earlier: Report, verbose: bool) -> None:
        super().__init__(trainer, options, earlier)
        self.verbose = verbose and trainer.is_global_zero and not trainer.barebones
        self.device = trainer.strategy.root_device
        self.flows = {split: self._new_flow(split) for split in self.sources}
        self.flow = next(iter(self.flows.values()))  # train, in a fit
        self.model_watch, self.host = ModelWatch(trainer, self.audit), HostMemory()
        self.outputs = Outputs(trainer, self.audit)
        self.peers: Peers | None = None
        self._running = self._finished = False  # the Tuner's trial steps come before the run proper
        self._every = trainer.log_every_n_steps or 50  # 0 under barebones
        self._steps = dict.fromkeys(self.sources, 0)  # on each split's x-axis
        self._checked: set[str] = set()
        self._published: set[str] = set()
        self._attachments = {split: contextlib.ExitStack() for split in self.sources}
        self._transfer = 0.0
        self._fetches_in_step = False

    def _new_flow(self, split: str) -> Flow:
        meter = Meter(DeviceClock() if self.device.type == "cuda" else None)
        return Flow(split, meter, self.audit, self.stop_clocks, self._on_first_batch)

    def attach(self) -> None:
        super().attach()
        trainer = self.trainer
        self.hooks.callback(self.host.close)
        self.hook(_lightning.whole_stage(trainer), self._on_stage)
        self.hook((trainer.strategy, "batch_to_device"), self._on_transfer)
        for split, flow in self.flows.items():
            self.hooks.enter_context(self._attachments[split])
            self.hook((trainer.strategy, _lightning.STEP_HOOKS[split]), self._on_step, flow)
        for target in _lightning.optimization(trainer) if "train" in self.flows else ():
            self.hook(target, self._timed, self.flows["train"])

    def prepare(self, feeds: list[Feed]) -> None:
        super().prepare(feeds)
        if self.audit.ranks.size > 1:
            self.peers = Peers(self.audit.ranks)
            self.hooks.callback(self.peers.close)
        if self.verbose:
            with self.audit.protect("printing"):
                report = self.audit.report
                terminal.show(
                    [terminal.headline(report), *terminal.statistics(report), *terminal.findings(report, ["note"])]
                )

    def watched(self, split: str, loaders: Any, feeds: list[Feed]) -> Any:
        with self.audit.protect(f"watching the {split} loader"):
            kind = _lightning.namespace(self.trainer, "utilities").CombinedLoader
            if feeds and all(hasattr(feed.loader, "__iter__") for feed in feeds):  # else Lightning says what is wrong
                combined = (
                    loaders
                    if isinstance(loaders, kind)
                    else kind(loaders, "max_size_cycle" if split == "train" else "sequential")
                )
                self._attachments[split].close()
                self._attachments[split].enter_context(self.flows[split].attached(combined, feeds))
                return combined
        return loaders

    def stop_clocks(self) -> None:
        for flow in self.flows.values():
            flow.meter.pause()

    def _on_first_batch(self) -> None:
        with self._off_the_clock("measuring host memory"):
            self.host.workers_changed()

    @contextlib.contextmanager
    def _off_the_clock(self, what: str) -> Any:
        running = [flow.meter for flow in self.flows.values() if flow.meter.since is not None]
        with self.audit.protect("measuring"):
            self.stop_clocks()
        with self.audit.protect(what):
            yield
        for meter in running:
            meter.resume(time.perf_counter())

    def _on_transfer(self, transfer: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        flow = self.flow if self.flow.split != "train" or self.trainer.training else self.flows["val"]
        if self.peers is not None and self.peers.findings:
            raise DataProfError(self.peers.findings)
        if flow.pending and (fetched := flow.pending[0]).batch is not None:
            if self._running and fetched.lane.feed.name not in self._checked:
                self._try_ahead(fetched.lane)
            try:
                self.model_watch.screen(fetched)
            except DataProfError:
                raise
            except Exception as error:
                fetched.lane.watching = False
                self.audit.failed("checking batch values", error)
            fetched.batch = None
        if flow.meter.clock is not None:
            flow.meter.clock.mark()
        began = time.perf_counter()
        if flow.meter.since is None:
            flow.meter.resume(began)
        try:
            batch = transfer(*args, **kwargs)
        except (TypeError, ValueError, RuntimeError) as error:
            with self.audit.protect("explaining a failed transfer hook"):
                self.audit.add(failed_hook(flow.split, args[0], error))
            self.audit.settle()
            raise
        self._transfer = time.perf_counter() - began
        return batch

    def _try_ahead(self, lane: Lane) -> None:
        self._checked.add(lane.feed.name)
        later = [scan for scan in self.audit.scans.values() if scan.feed.split == "val" and lane.feed.split == "train"]
        with self._off_the_clock("trying batches on a copy of the model"):
            self.model_watch.try_ahead(lane, later)
        self.audit.settle()

    def _on_step(self, flow: Flow, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not flow.lanes or not args:
            return step(*args, **kwargs)
        self._fetches_in_step = hasattr(args[0], "data_fetcher")  # the step takes `dataloader_iter`
        fetched = flow.pending[0] if flow.pending and not self._fetches_in_step else None
        lane = fetched.lane if fetched else flow.lanes[0]
        if flow.split == "train":
            return self.model_watch.step(step, args, kwargs, fetched, lane)
        return self._timed(flow, self.model_watch.step, step, args, kwargs, fetched, lane)

    def _timed(self, flow: Flow, step: Callable[..., Any], *args: Any) -> Any:
        meter = flow.meter
        if meter.clock is not None:
            meter.clock.mark()
        blocked, began = meter.blocked, time.perf_counter()
        result = step(*args)
        seconds = time.perf_counter() - began - (meter.blocked - blocked)
        try:
            self._count(flow, seconds)
        except DataProfError:
            raise
        except Exception as error:
            self.audit.failed("measuring", error)
        return result

    def _count(self, flow: Flow, seconds: float) -> None:
        meter, split = flow.meter, flow.split
        for _ in range(len(flow.pending) if self._fetches_in_step else min(len(flow.pending), 1)):
            fetched = flow.pending.popleft()
            meter.batch(fetched.weight.samples, fetched.weight.nbytes, fetched.wait, fetched.starting)
        meter.step(self._transfer, seconds)
        self._transfer = 0.0
        if not self._running or self.trainer.sanity_checking:
            meter.discard()
            return
        step = self._steps[split] = (
            _lightning.logged_step(self.trainer) + 1 if split == "train" else self._steps[split] + 1
        )
        if step % self._every == 0 and not (split == "train" and _lightning.accumulating(self.trainer)):
            self.write_point(split)
        if split not in self._published:
            self._published.add(split)
            with self._off_the_clock("writing the report"):
                self.outputs.publish(self.model_watch.first_inputs, step - 1, final=False)

    def dropped(self, split: str) -> None:
        """A batch that was None reaches no step."""
        if split in self.flows and self.flows[split].pending and not self._fetches_in_step:
            self.flows[split].pending.popleft()

    def write_point(self, split: str, ends_epoch: bool = False) -> None:
        meter = self.flows[split].meter
        if ends_epoch:
            meter.pause()
        if series := meter.point(self.audit.ranks.size):
            if self.outputs.has_loggers:
                series["host_memory_mib"] = self.host.mib()
                self.outputs.scalars(split, series | device_memory(self.device), self._steps[split] - 1)
            self.model_watch.look_at_values = True
        if self.host.growth is not None:
            self.audit.add([self.host.growth])
            self.host.growth = None
            self.audit.settle()

    def _on_stage(self, stage: Callable[[], Any]) -> Any:
        self._running = True
        try:
            result = stage()
        except Exception as error:
            explained = self._explain(error)
            self.finish(together=False)
            if explained is error:
                raise
            raise explained from error
        self.finish(together=True)
        return result

    def _explain(self, error: Exception) -> Exception:
        if self.peers is not None and not isinstance(error, DataProfError) and self.peers.poll():
            error = DataProfError(self.peers.findings)
        lane = next(
            (flow.failure[1] for flow in self.flows.values() if flow.failure and flow.failure[0] is error), None
        )
        if lane is not None:
            try:
                with self.audit.protect("explaining a failed loader"):
                    self.audit.add(_loader_failure(lane, error))
                self.audit.settle()
            except DataProfError as explained:
                error = explained
        if isinstance(error, DataProfError):
            self.audit.record(error)
            if self.peers is not None:
                self.peers.announce(error)
        return error

    def finish(self, together: bool) -> None:
        """`together` says that all ranks got here, and so may talk to each other."""
        if self._finished:
            return
        self._finished, audit = True, self.audit
        with contextlib.suppress(DataProfError), audit.protect("logging"):
            for split in self.flows:
                self.write_point(split, ends_epoch=True)
        totals = {split: flow.meter.total for split, flow in self.flows.items()}
        everyone = audit.ranks.gather(totals) if together else [totals]
        if together:
            audit.share()
        with audit.protect("the verdict"):
            for split, flow in self.flows.items():
                if totals[split].batches:
                    self._conclude(flow, [theirs[split] for theirs in everyone])
        self.outputs.publish(self.model_watch.first_inputs, max(self._steps[self.flow.split] - 1, 0), final=True)
        if self.verbose and self.prepared:
            with audit.protect("printing"):
                if hasattr(bar := self.trainer.progress_bar_callback, "theme"):  # Rich's stays live until its teardown
                    bar.teardown(self.trainer, self.trainer.lightning_module, self.trainer.state.fn)
                terminal.show(terminal.lines(audit.report))

    def _conclude(self, flow: Flow, by_rank: list[Totals]) -> None:
        report, split = self.audit.report, flow.split
        slowest = max(range(len(by_rank)), key=lambda rank: by_rank[rank].stalled)
        memory, on_device = report.memory.get(split, Memory()), self.device.type != "cpu"
        speed = report.speed[split] = summarize(
            flow.lanes[0].scan, by_rank[slowest], memory, self.audit.ranks, on_device
        )
        if len(by_rank) > 1:
            speed.samples_per_sec = sum(totals.samples for totals in by_rank) / max(totals.wall for totals in by_rank)
            speed.slowest_rank = slowest
            speed.verdict += f" Rank {slowest} is the slowest to get its data."
        if speed.settings and flow.meter.total.stalled > 0.05 * sum(
            other.meter.total.wall for other in self.flows.values()
        ):
            fix = "set " + ", ".join(f"{name}={value}" for name, value in speed.settings.items())
            self.audit.add([Finding("data-stall", "note", f"{split} loader", speed.verdict, fix, subject=split)])

    def close(self) -> None:
        try:
            self.finish(together=False)
        finally:
            super().close()


def _loader_failure(lane: Lane, error: Exception) -> list[Finding]:
    """Read the batch that the loader was making once more, sample by sample."""
    indices = (
        [int(index) for index in lane.recorder.issued[0]] if lane.recorder is not None and lane.recorder.issued else []
    )
    if indices:
        scan = scan_batch(lane.feed, indices, time.monotonic() + PATIENCE)
        found = [*failures.unreadable_samples(scan), *failures.lost_samples(scan), *failures.bad_batch(scan)]
        if errors := [finding for finding in found if finding.severity == "error"]:
            return errors[:3]
    if isinstance(error, DataProfError) and error.findings:
        return []
    batch = (
        f", in the batch of {', '.join(str(lane.scan.sample(index)) for index in indices[:3])}, ..." if indices else ""
    )
    message = "the loader failed" + (f" in {line}" if (line := user_line(error)) else "")
    message += ", though reading those samples again works" if indices else ""
    shared = any(word in str(error).lower() for word in ("shared memory", "bus error", "no space left"))
    fix = "use fewer workers, or enlarge /dev/shm" if shared else "see the exception that this one is chained to"
    return [Finding("loader-fails", "error", f"{lane.feed.name} data{batch}", message, fix, error_text(error))]
