"""Scalars, pictures, histograms and the report, written to a TensorBoard SummaryWriter."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary

from ..observe.scan import Scan
from ..observe.values import as_array, spread
from .report import Report

_MOST_CHANNELS, _MOST_VALUES = 16, 50_000
_CHARTS = {
    "Time": {
        "share of time waiting for data": "stall_fraction",
        "wait, mean and worst (ms)": "wait_ms|wait_max_ms",
        "step (ms)": "step_ms",
        "transfer (ms)": "transfer_ms",
        "worker start-up (ms)": "startup_ms",
    },
    "Throughput": {"samples per second": "samples_per_sec"},
    "Memory": {"batch (MiB)": "batch_mib|batch_max_mib", "host (MiB)": "host_memory_mib", "GPU (MiB)": "gpu_.*_mib"},
}


def tag_prefix(split: str) -> str:
    return "data/" if split == "train" else f"data/{split}/"


def write_scalars(writer: Any, values: Mapping[str, float], step: int) -> None:
    """All in one event, which costs an eighth of one `add_scalar` each."""
    summary = Summary()
    for tag, value in values.items():
        summary.value.add(tag=tag, simple_value=value)
    writer._get_file_writer().add_summary(summary, step)


def write_layout(writer: Any, split: str) -> None:
    writer.add_custom_scalars({
        group: {title: ["Multiline", [f"^{tag_prefix(split)}({tags})$"]] for title, tags in charts.items()}
        for group, charts in _CHARTS.items()
    })  # fmt: skip


def write_report(writer: Any, report: Report, step: int) -> None:
    wrapped = (textwrap.fill(line, 120, subsequent_indent="      ") for line in str(report).splitlines())
    # An indented block is literal in Markdown, and no text inside it can end it.
    writer.add_text("data/report", textwrap.indent("\n".join(wrapped), "    ", lambda _: True), step)


def write_picture(writer: Any, tag: str, picture: Image.Image, step: int) -> None:
    writer.add_image(tag, np.asarray(picture), step, dataformats="HWC")


def write_histogram(writer: Any, tag: str, values: np.ndarray, step: int) -> None:
    if (values := values[np.isfinite(values)]).size:
        writer.add_histogram(tag, values, step, bins=64)


def input_histograms(batch: torch.Tensor) -> Iterator[tuple[str, np.ndarray]]:
    """Of what the first layer received."""
    if (array := as_array(batch)) is not None:
        channels = np.moveaxis(array, 1, 0) if array.ndim > 1 and array.shape[1] <= _MOST_CHANNELS else array[None]
        for number, channel in enumerate(channels):
            yield f"input_channel_{number}", spread(channel, _MOST_VALUES).astype(np.float64)


def sample_histograms(scan: Scan) -> Iterator[tuple[str, np.ndarray]]:
    """Of the samples that were read: their labels, and their values for a run that never reached a layer."""
    probes = [value.probe for value in scan.column(scan.main, scan.detailed) if value.probe is not None]
    for number in range(min(map(len, probes), default=0)):
        yield f"input_channel_{number}", np.concatenate([probe[number] for probe in probes])
    for path, value in (scan.typical[0].fields if scan.typical else {}).items():
        if path != scan.main and value.numeric and (np.prod(value.shape) == 1 or value.mask_like):
            labels = [
                v.probe[0] if v.probe is not None else [v.lo]
                for v in scan.column(path, scan.detailed if value.chw else None)
            ]
            yield "labels", np.concatenate(labels)
            return
