"""Validate, normalize and profile the data pipeline of a PyTorch Lightning run."""

from .callback import DataProfiler
from .checking import check
from .checks.spec import Spec
from .findings import DataProfError, DataProfWarning, Finding
from .mixin import DataProfMixin
from .monitor.tune import tune_loader
from .report.report import Report
from .stats.engine import compute_stats
from .stats.metric import ChannelStats
from .stats.normalize import AutoNormalize
from .stats.result import Stats

__all__ = [
    "AutoNormalize",
    "ChannelStats",
    "DataProfError",
    "DataProfMixin",
    "DataProfWarning",
    "DataProfiler",
    "Finding",
    "Report",
    "Spec",
    "Stats",
    "check",
    "compute_stats",
    "tune_loader",
]
