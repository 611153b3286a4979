"""Runs a disposable copy of the model on a batch, the way that Lightning would."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..checks.trials import disposable_copy
from ..pipeline.batches import fields
from ..pipeline.feeds import Feed
from ..pipeline.isolation import in_child
from ..pipeline.objects import replaced
from ..stats.normalize import find_normalizers
from . import _lightning

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def _silence(*_: Any, **__: Any) -> None:
    pass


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
            if trainer is not None:
                stack.enter_context(_lightning.in_stage(trainer, split))
                if in_child():  # a copy that was made by forking still has its Trainer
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
        with self.trainer.precision_plugin.forward_context() if self.trainer else contextlib.nullcontext():
            return _call(getattr(model, _lightning.STEP_HOOKS[split]), batch, feed)

    def past_loader(self, model: Any, feed: Feed) -> dict[str, Any]:
        """How to reach an AutoNormalize that stands past the loader: in a transfer hook, or in the model."""
        owners = [self.hook_owner(model, hook) for hook in TRANSFER_HOOKS]
        in_model = any(not step.pinned for step in find_normalizers(model))
        if not (in_model or find_normalizers(owners)):
            return {}
        copy = disposable_copy(model) if in_model else model if model in owners else None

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
