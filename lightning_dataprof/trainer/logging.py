"""Sends scalars to the Trainer's loggers, and pictures and the report to TensorBoard or to files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from PIL import Image

from ..inspection import Inspection
from ..report import pictures, tensorboard
from ..words import error_text
from . import hooks


def _is_tensorboard(logger: Logger) -> bool:
    return isinstance(logger, hooks.namespace(logger, "loggers").TensorBoardLogger)


class Outputs:
    """Only rank zero has one that does anything."""

    def __init__(self, trainer: Trainer, inspection: Inspection) -> None:
        self.inspection, self.log = inspection, inspection.log
        self.enabled = trainer.is_global_zero and not (getattr(trainer, "fast_dev_run", False) or trainer.barebones)
        loggers = list(trainer.loggers) if self.enabled else []
        self.boards: list[Any] = list(filter(_is_tensorboard, loggers))
        # A subclass may have its own ideas about `log_metrics`.
        self._direct = [board for board in self.boards if not hooks.is_users(board, "log_metrics")]
        self._others = [logger for logger in loggers if logger not in self._direct]
        own_folder = next(filter(None, (getattr(logger, "log_dir", None) for logger in loggers)), None)
        self.folder = os.path.join(own_folder if isinstance(own_folder, str) else trainer.default_root_dir, "dataprof")
        self.has_loggers = bool(loggers)
        self._written: set[str] = set()

    def scalars(self, split: str, series: Mapping[str, float], step: int) -> None:
        prefix = tensorboard.tag_prefix(split)
        try:
            for board in self._direct:
                own = hooks.tensorboard_prefix(board) + prefix
                tensorboard.write_scalars(board.experiment, {own + name: value for name, value in series.items()}, step)
            for logger in self._others:
                logger.log_metrics({prefix + name: value for name, value in series.items()}, step=step)
        except Exception as error:
            self._direct, self._others = [], []
            self.log.own_fault("logging", error_text(error))

    def publish(self, first_inputs: Mapping[str, torch.Tensor], step: int, final: bool) -> None:
        """Write the report as it stands, and what pictures are new. A long run has them from its first step on."""
        if not self.enabled:
            return
        with self.log.protect("writing to TensorBoard"):
            for board in self.boards:
                self._to_board(board.experiment, first_inputs, step, final)
        with self.log.protect(f"saving the report in {self.folder}"):
            for name, picture in () if self.boards else self._new_pictures(first_inputs):
                with self._file(f"{name.replace('/', '_')}.png") as file:
                    picture.save(file, "PNG", compress_level=1)
            with self._file("report.json") as file:
                file.write(self.inspection.report.to_json().encode())

    def _to_board(self, writer: Any, first_inputs: Mapping[str, torch.Tensor], step: int, final: bool) -> None:
        scans = self.inspection.scans
        if self._first_time(f"{id(writer)} layout") and scans:
            splits = [scan.split for scan in scans.values()]
            tensorboard.write_layout(writer, "train" if "train" in splits else splits[0])
        for name, picture in self._new_pictures(first_inputs, id(writer)):
            tensorboard.write_picture(writer, f"data/{name}", picture, step)
        for name, scan in scans.items():
            if (name in first_inputs or final) and self._first_time(f"{id(writer)} {name} histograms"):
                histograms = dict(tensorboard.sample_histograms(scan))
                histograms |= dict(tensorboard.input_histograms(first_inputs[name])) if name in first_inputs else {}
                for tag, values in histograms.items():
                    tensorboard.write_histogram(writer, f"data/{name}/{tag}", values, step)
        tensorboard.write_report(writer, self.inspection.report, step)
        if final:
            writer.flush()

    def _new_pictures(
        self, first_inputs: Mapping[str, torch.Tensor], reader: int = 0
    ) -> Iterator[tuple[str, Image.Image]]:
        for name, scan in sorted(self.inspection.scans.items()):
            has_steps = bool(scan.samples) and self._first_time(f"{reader} {name} steps")
            if has_steps and (picture := pictures.steps_picture(scan)):
                yield f"{name}/steps", picture
            new = name in first_inputs and self._first_time(f"{reader} {name} batch")
            if new and (picture := pictures.batch_picture(first_inputs[name], scan)):
                yield f"{name}/batch", picture

    def _first_time(self, key: str) -> bool:
        new = key not in self._written
        self._written.add(key)
        return new

    @contextlib.contextmanager
    def _file(self, name: str) -> Iterator[Any]:
        """Written aside and then moved, so that a full disk leaves an earlier report whole."""
        system, folder = fsspec.url_to_fs(self.folder)  # the log folder may be in a bucket
        system.makedirs(folder, exist_ok=True)
        draft = f"{folder}/{name}.{os.getpid()}.part"
        try:
            with system.open(draft, "wb") as file:
                yield file
            system.mv(draft, f"{folder}/{name}")
        finally:
            with contextlib.suppress(OSError):
                system.rm_file(draft)
