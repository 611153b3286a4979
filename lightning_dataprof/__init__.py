"""Validate, normalize and profile the data pipeline of a PyTorch Lightning run."""

from .findings import DataProfError, DataProfWarning, Finding
from .monitor.tune import tune_loader
from .report.report import Report
from .rules.contract import Spec
from .stats.engine import compute_stats
from .stats.metric import ChannelStats
from .stats.normalize import AutoNormalize
from .stats.result import Stats
from .stats.weights import forget_stats
from .trainer.callback import DataProfiler
from .trainer.check import check
from .trainer.fill import fill_stats
from .trainer.mixin import DataProfMixin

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
    "fill_stats",
    "forget_stats",
    "tune_loader",
]
