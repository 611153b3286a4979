"""The `dataprof` command: LightningCLI's subcommands with the callback on, and `check`, `tune` and `stats`."""

from __future__ import annotations

import argparse
import os
import pkgutil
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from jsonargparse import Path as ConfigPath
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from torchvision.transforms import v2

from .findings import DataProfError
from .monitor.tune import tune_loader
from .observe.images import Photos
from .observe.objects import replaced
from .observe.stack import user_line
from .report import terminal
from .stats.engine import compute_stats
from .trainer.callback import DataProfiler
from .trainer.check import check
from .trainer.mixin import unmixed
from .trainer.requests import loaders_in
from .words import error_text, numbers, printable

FOUND_FAULTS, MISUSED = 1, 2
_TRAINER_COMMANDS = {
    "fit": "Train, with the data checks and profiling on.",
    "validate": "Run one pass over the validation data.",
    "test": "Run one pass over the test data.",
    "predict": "Predict on the prediction data.",
}


def _section(node: yaml.Node, name: str) -> Any:
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    return next((value for key, value in pairs if key.value == name), None)


class _ConfigParser(LightningArgumentParser):
    def parse_path(self, path: Any, *args: Any, **kwargs: Any) -> Any:
        """YAML reads the bytes, since it knows the encodings that Windows saves in. A `fit:` section is unwrapped."""
        with open(path, "rb") as file:
            document = yaml.compose(file, yaml.SafeLoader)
        if not isinstance(document, yaml.MappingNode):
            self.error(f"{path} holds no settings: expected keys such as model, data and trainer")
        document = _section(document, self.prog.split()[-1]) or document
        with ConfigPath(os.fspath(path)).relative_path_context():
            return self.parse_string(yaml.serialize(document), os.fspath(path), *args, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if not self.exit_on_error:
            super().error(message, ex)
        if cause := re.search(
            r"(?s)class_path '([^']+)':\s+(.+?)\n  (  - |Given value)", message
        ):  # else lost in a page about union types
            unnamed = "; if your script names the class, give check and tune --model_class or --data_class"
            message = f"{cause[1]}: {' '.join(cause[2].split())}" + unnamed * cause[1].startswith("lightning.")
        self.exit(MISUSED, f"dataprof: error: {message}\n")


class _CLI(LightningCLI):
    def instantiate_trainer(self, **kwargs: Any) -> Any:
        trainer = super().instantiate_trainer(**kwargs)
        if not any(isinstance(callback, DataProfiler) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            trainer.callbacks.insert(0, DataProfiler())  # type: ignore[attr-defined]
        return trainer


def _lightning_cli(cli: type[LightningCLI], command: str, arguments: list[str], **options: Any) -> Any:
    with replaced(sys, "argv", [sys.argv[0], command, *arguments]):  # DDP starts its other ranks with these
        options = {"parser_class": _ConfigParser, "parser_kwargs": {"prog": "dataprof"}, **options}
        return cli(**options)


def _train(command: str, arguments: list[str]) -> int:
    trainer = _lightning_cli(_CLI, command, arguments).trainer
    for logger in trainer.loggers if trainer.is_global_zero else ():
        if isinstance(logger, TensorBoardLogger):
            beside = Path(sys.executable).with_name("tensorboard")  # the environment may not be on the PATH
            program = (
                os.path.relpath(beside) if beside.is_relative_to(Path.cwd()) and beside.exists() else "tensorboard"
            )
            print(f"\nSee it all with:\n  {shlex.join([program, '--logdir', logger.root_dir])}")
    return 0


class _Instantiated(_CLI):
    """Builds what `fit` would, and does not fit."""

    def fit(self, **_: Any) -> None:
        pass


def _load(options: argparse.Namespace, overrides: list[str]) -> Any:
    classes = [name and pkgutil.resolve_name(name) for name in (options.model_class, options.data_class)]
    configs = [f"--config={config}" for config in options.config]
    with redirect_stdout(sys.stderr):  # standard output is for the result alone
        return _lightning_cli(
            _Instantiated, "fit", configs + overrides, model_class=classes[0], datamodule_class=classes[1]
        )


def _check(options: argparse.Namespace, overrides: list[str]) -> int:
    cli = _load(options, overrides)
    settings = next(callback for callback in cli.trainer.callbacks if isinstance(callback, DataProfiler)).options
    with redirect_stdout(sys.stderr):
        data = cli.datamodule or cli.model
        report = check(data, cli.model, expect=settings.expect, ignore=list(settings.ignore), trainer=cli.trainer)
    if options.json:
        print(report.to_json())
    else:
        terminal.show(terminal.lines(report, every_sample=True))
    if not any(report.steps.values()) and not any(read for read, _ in report.read.values()) and not report.findings:
        raise ValueError("no sample could be read, so nothing was checked")
    fail_on = options.fail_on or settings.fail_on
    return FOUND_FAULTS if fail_on != "never" and (report.errors or (fail_on == "warning" and report.warnings)) else 0


def _tune(options: argparse.Namespace, overrides: list[str]) -> int:
    cli = _load(options, overrides)
    data = cli.datamodule or cli.model
    with unmixed(data), redirect_stdout(sys.stderr):
        data.prepare_data()
        data.setup("fit")
        loaders = loaders_in("train", data.train_dataloader())
    for loader in loaders:
        print(f"{loader.name} loader:\n{tune_loader(loader.source, options.step_ms / 1000, options.max_workers)}")
    return 0


def _stats(options: argparse.Namespace, _: list[str]) -> int:
    size = options.resize or []
    if len(size) > 2 or min(size, default=1) < 1:
        raise ValueError("--resize takes one positive number for the shorter side, or a height and a width")
    steps = [*([v2.Resize(size)] if size else []), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    photos = Photos(options.folder, v2.Compose(steps))
    try:
        stats = compute_stats(photos, options.tolerance)
    except DataProfError as error:  # one bad file stops the pass; name them all
        report = check(photos, ignore=["cannot-collate"])
        if not report.errors:
            raise
        report.findings = report.errors
        message = "\n".join(line.plain for line in terminal.findings(report, every_sample=True))
        raise DataProfError(message.strip()) from error
    print(f"Normalize(mean={numbers(stats.mean, 4)}, std={numbers(stats.divisors, 4)})")
    print(f"RGB in 0..1; {stats.provenance}", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("dataprof", description="Check and profile the data of a Lightning run.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in _TRAINER_COMMANDS.items():
        commands.add_parser(name, help=f"{text} Takes LightningCLI's options.")

    def add(name: str, run: Callable[..., int], text: str, epilog: str | None = None) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=text, description=text, epilog=epilog, allow_abbrev=False)
        command.set_defaults(run=run)
        if name != "stats":
            command.add_argument("-c", "--config", action="append", required=True, help="a LightningCLI config for fit")
            for part in ("model", "data"):
                about = f"such as my_package.My{part.title()}, if the config's {part} section has no class_path"
                command.add_argument(f"--{part}_class", metavar="NAME", help=about)
        return command

    overrides = "Other options override the config, as in --data.batch_size=8."
    statuses = f"{overrides} Exit status: 0 if the data passes, {FOUND_FAULTS} if not, {MISUSED} for any other trouble."
    checking = add("check", _check, "Run every check on every sample, without training.", statuses)
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    checking.add_argument("--fail_on", choices=("error", "warning", "never"), help="default: the DataProfiler's")
    tuning = add("tune", _tune, "Find the cheapest fast settings for the training loader.", overrides)
    tuning.add_argument("--step_ms", type=float, default=0.0, help="the model's time per batch, to just keep up with")
    tuning.add_argument("--max_workers", type=int, help="the most workers to try")
    stats = add("stats", _stats, "Print a Normalize with the mean and std of the images in a folder.")
    stats.add_argument("folder", help="flat, or with one subfolder per class")
    stats.add_argument("--resize", type=int, nargs="+", metavar="N", help="the shorter side, or height and width")
    stats.add_argument("--tolerance", type=float, default=0.01, help="in stds, at 99%% confidence; 0 reads every file")
    return parser


@contextmanager
def _own_modules_importable() -> Iterator[None]:
    """A config names classes in the working folder, which `python -m` puts on the path and a script does not."""
    with replaced(sys, "path", [os.getcwd(), *sys.path]):
        yield


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    trains = bool(arguments) and arguments[0] in _TRAINER_COMMANDS
    try:
        with _own_modules_importable():
            if trains:
                return _train(arguments[0], arguments[1:])
            parser = _parser()
            options, overrides = parser.parse_known_args(arguments)
            if overrides and options.command == "stats":
                parser.error(f"unrecognized arguments: {' '.join(overrides)}")
            return options.run(options, overrides)
    except DataProfError as error:
        stopped = f"stopped by {', '.join(finding.code for finding in error.findings)}; see the report above"
        print(f"dataprof: {stopped}" if trains and error.findings else error, file=sys.stderr)
        return FOUND_FAULTS
    except Exception as error:
        line = user_line(error)
        if trains and (line or not isinstance(error, (OSError, ValueError, yaml.YAMLError))):
            raise  # a bug in the training code needs its traceback
        text = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else error_text(error)
        print(printable(f"dataprof: error: {text}" + (f", in {line}" if line else "")), file=sys.stderr)
        return MISUSED
    except KeyboardInterrupt:
        return 130
