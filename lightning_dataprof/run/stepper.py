"""Runs a disposable copy of the model on a batch, the way that Lightning would."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ..checks.trials import disposable_copy
from ..pipeline.batches import fields
from ..pipeline.feeds import Feed
from ..pipeline.isolation import in_child
from ..pipeline.objects import replaced
from ..stats.normalize import find_normalizers
from ..stats.result import unavailable
from . import _lightning

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _silence(*_: Any, **__: Any) -> None:
    pass


def _stand_in(split: str) -> SimpleNamespace:
    """With no Trainer, answers what transfer hooks usually ask one."""
    stages = {"training": "train", "validating": "val", "testing": "test", "predicting": "predict"}
    flags = {flag: split == own for flag, own in stages.items()}
    return SimpleNamespace(**flags, sanity_checking=False, current_epoch=0, global_step=0)


class LightningStepper:
    def __init__(self, datamodule: Any, trainer: Any = None) -> None:
        self.datamodule, self.trainer = datamodule, trainer

    @contextlib.contextmanager
    def running(self, model: Any, split: str) -> Iterator[None]:
        trainer = self.trainer
        with contextlib.ExitStack() as stack:
            if model is not None:
                for name in ("log", "log_dict", "print"):
                    stack.enter_context(replaced(model, name, _silence))
                stack.enter_context(_mode(model, split == "train"))
            if self.datamodule is not None and not hasattr(self.datamodule, "training_step"):
                stack.enter_context(replaced(self.datamodule, "trainer", trainer or _stand_in(split)))
            if trainer is not None:
                stack.enter_context(_lightning.in_stage(trainer, split))
                if in_child():  # where the Trainer is a copy too
                    if hasattr(model, "training_step"):
                        model.trainer = trainer
                    trainer.loggers = [_lightning.namespace(trainer, "loggers.logger").DummyLogger()]
            yield

    def hook_owner(self, model: Any, hook: str) -> Any:
        return next((owner for owner in (self.datamodule, model) if _lightning.overrides(owner, hook)), None)

    def has_hooks(self, model: Any) -> bool:
        return any(self.hook_owner(model, hook) is not None for hook in TRANSFER_HOOKS)

    def prepare(self, model: Any, feed: Feed, split: str, batch: Any) -> Any:
        if self.trainer is not None:
            batch = self.trainer.precision_plugin.convert_input(batch)
        for hook in TRANSFER_HOOKS:
            if (owner := self.hook_owner(model, hook)) is not None:
                device = [torch.device("cpu")] if hook == "transfer_batch_to_device" else []
                batch = getattr(owner, hook)(batch, *device, feed.number)
        return batch

    def step(self, model: Any, feed: Feed, split: str, batch: Any) -> Any:
        if not hasattr(model, "training_step"):  # a plain nn.Module
            return model(next(leaf for leaf in fields(batch).values() if isinstance(leaf, torch.Tensor)))
        if _lightning.overrides(model, hook := _lightning.hook_name(split, "batch_start")):
            _call(getattr(model, hook), batch, feed)
        with self._precision():
            return _call(getattr(model, _lightning.STEP_HOOKS[split]), batch, feed)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        plugin = self.trainer and self.trainer.precision_plugin
        if plugin and "mixed" in plugin.precision:  # the plugin's own autocast would touch the GPU
            return torch.autocast("cpu", torch.bfloat16 if "bf16" in plugin.precision else torch.float16)
        return plugin.forward_context() if plugin else contextlib.nullcontext()

    def past_loader(self, model: Any, feed: Feed) -> dict[str, Any]:
        """How to reach an AutoNormalize that stands past the loader: in a transfer hook, or in the model."""
        owners = [self.hook_owner(model, hook) for hook in TRANSFER_HOOKS]
        in_model = any(not step.pinned for step in find_normalizers(model))
        if not (in_model or find_normalizers(owners)):
            return {}
        copy = model if model in owners else None
        if in_model:
            try:
                hook = _lightning.hook_name("train", "batch_start")
                if self.trainer and any(_lightning.overrides(callback, hook) for callback in self.trainer.callbacks):
                    raise RuntimeError(f"a callback's {hook} may alter batches")
                copy = disposable_copy(model)
            except Exception as error:
                if all(step.stats for step in find_normalizers(model)):
                    return {}
                message = f"cannot run a copy of the model to reach the AutoNormalize in it ({error})"
                raise unavailable(message, "move it into the dataset's transform, or pin it with stats=") from error

        def downstream(batch: Any) -> None:
            with self.running(copy, "train"), torch.no_grad():
                batch = self.prepare(copy, feed, "train", batch)
                if in_model:
                    self.step(copy, feed, "train", batch)

        return {"downstream": downstream, "holders": (*owners, *([model, copy] if in_model else []))}


@contextlib.contextmanager
def _mode(model: torch.nn.Module, training: bool) -> Iterator[None]:
    """Training keeps each submodule's own mode, as Lightning does."""
    with contextlib.ExitStack() as stack:
        for module in () if training else model.modules():
            stack.enter_context(replaced(module, "training", False))
        yield


def _call(hook: Callable[..., Any], batch: Any, feed: Feed) -> Any:
    parameters = inspect.signature(hook).parameters.values()
    takes = (
        3
        if any(p.kind is p.VAR_POSITIONAL for p in parameters)
        else sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    )
    return hook(*(batch, 0, feed.number)[: min(takes, 2 if feed.name == feed.split else 3)])
