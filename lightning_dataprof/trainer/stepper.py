"""Runs a disposable copy of the model on a batch, the way that Lightning would."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch import Trainer

from ..observe.child import in_child
from ..observe.copies import copy_of
from ..observe.fields import fields
from ..observe.loader import Loader, Venue
from ..observe.meta import NeedsValues
from ..observe.objects import replaced
from ..observe.stand_in import as_a_stand_in, can_have_values, stand_in_for
from ..stats.job import Downstream
from ..stats.normalize import find_normalizers
from ..stats.result import unavailable
from . import hooks

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_STAGES = {"train": "fit", "val": "fit", "test": "test", "predict": "predict"}


def _silence(*_: Any, **__: Any) -> None:
    pass


def _stand_in(split: str) -> SimpleNamespace:
    """With no Trainer, answers what transfer hooks usually ask one."""
    stages = {"training": "train", "validating": "val", "testing": "test", "predicting": "predict"}
    flags = {flag: split == own for flag, own in stages.items()}
    return SimpleNamespace(**flags, sanity_checking=False, current_epoch=0, global_step=0)


def _is_lightning_module(model: object) -> bool:
    return hasattr(model, "training_step")


class LightningStepper:
    """`model` is the user's own, which is only looked at. The methods that run one are given a disposable copy."""

    def __init__(self, model: torch.nn.Module | None, datamodule: Any, trainer: Trainer | None = None) -> None:
        self.model, self.datamodule, self.trainer = model, datamodule, trainer

    @property
    def holders(self) -> tuple[object, ...]:
        return (self.datamodule, self.model)

    @property
    def has_transfer_hooks(self) -> bool:
        return hooks.owner_of(list(self.holders), *TRANSFER_HOOKS) is not None

    @property
    def past_the_loader(self) -> tuple[object, ...]:
        """What a batch meets after its loader."""
        return (hooks.owner_of([self.datamodule], *TRANSFER_HOOKS), self.model)

    def callback_that_alters(self, split: str) -> object | None:
        return hooks.owner_of(hooks.callbacks_of(self.trainer), hooks.hook_name(split, "batch_start"))

    @contextlib.contextmanager
    def running(self, model: Any, split: str, alone: bool = False) -> Iterator[None]:
        """With `alone`, the model has no Trainer, and is first started as a run would start it."""
        trainer = self.trainer if in_child() else None  # only there is it a copy too
        with contextlib.ExitStack() as stack:
            if model is not None:
                for name in ("log", "log_dict", "print"):
                    stack.enter_context(replaced(model, name, _silence))
            if self.datamodule is not None and not _is_lightning_module(self.datamodule):
                stack.enter_context(replaced(self.datamodule, "trainer", trainer or _stand_in(split)))
            if trainer is not None:
                stack.enter_context(hooks.in_stage(trainer, split))
                trainer.loggers = [hooks.namespace(trainer, "loggers.logger").DummyLogger()]
                if _is_lightning_module(model):
                    model.trainer = trainer
            if alone and _is_lightning_module(model):
                stack.enter_context(hooks.without_trainer(model))
                _start(model, split)
            for module in model.modules() if model is not None and split != "train" else ():
                stack.enter_context(replaced(module, "training", False))  # training keeps each module's own mode
            yield

    def transfer(self, model: Any, loader: Loader, batch: Any) -> Any:
        if self.trainer is not None:
            batch = self.trainer.precision_plugin.convert_input(batch)
        for hook in TRANSFER_HOOKS:
            if (owner := hooks.owner_of([self.datamodule, model], hook)) is not None:
                device = [torch.device("cpu")] if hook == "transfer_batch_to_device" else []
                batch = getattr(owner, hook)(batch, *device, loader.number)
        return batch

    def step(self, model: Any, loader: Loader, split: str, batch: Any) -> Any:
        if not _is_lightning_module(model):
            return model(next(leaf for leaf in fields(batch).values() if isinstance(leaf, torch.Tensor)))
        if hooks.is_users(model, hook := hooks.hook_name(split, "batch_start")):
            _call(getattr(model, hook), batch, loader)
        with self._precision():
            return _call(getattr(model, hooks.STEP_HOOKS[split]), batch, loader)

    def _precision(self) -> contextlib.AbstractContextManager[Any]:
        if self.trainer is None:
            return contextlib.nullcontext()
        plugin = self.trainer.precision_plugin
        if "mixed" in plugin.precision:  # the plugin's own autocast would touch the GPU
            return torch.autocast("cpu", torch.bfloat16 if "bf16" in plugin.precision else torch.float16)
        return plugin.forward_context()

    def downstream(self, loader: Loader) -> Downstream | None:
        """How to reach an AutoNormalize that stands past the loader: in a transfer hook, or in the model."""
        in_model = [step for step in find_normalizers(self.model) if not step.pinned]
        if not (in_model or find_normalizers(self.past_the_loader[0])):
            return None
        is_forked = loader.venue is not Venue.COPY
        stepper = self if is_forked else LightningStepper(self.model, copy_of(self.datamodule, False), self.trainer)
        with_values = self.model is None or can_have_values(self.model, is_forked)
        try:
            stand_in = self._stand_in(with_values, is_forked, steps_too=bool(in_model))
        except Exception as error:
            if in_model and all(step.stats for step in in_model):
                return None
            message = f"cannot run a copy of the model to reach the AutoNormalize ({error})"
            raise unavailable(message, "move it into the dataset's transform, or pin it with stats=") from error

        def run(batch: Any) -> None:
            model = stand_in()
            with stepper.running(model, "train"), torch.no_grad(), as_a_stand_in(with_values), suppress(NeedsValues):
                batch = stepper.transfer(model, loader, batch)
                if in_model:
                    stepper.step(model, loader, "train", batch)

        uses = (stepper.past_the_loader[0], self.model if in_model else None, None if is_forked else stand_in())
        return Downstream(run, uses)

    def _stand_in(self, with_values: bool, is_forked: bool, steps_too: bool) -> Callable[[], torch.nn.Module | None]:
        if steps_too and (callback := self.callback_that_alters("train")):
            raise RuntimeError(f"{type(callback).__name__} may alter batches")
        if self.model is None or not (steps_too or hooks.owner_of([self.model], *TRANSFER_HOOKS)):
            return lambda: None
        return stand_in_for(self.model, with_values, is_forked)


def _start(model: Any, split: str) -> None:
    model.setup(_STAGES[split])
    model.configure_model()
    if _STAGES[split] == "fit":
        model.on_fit_start()
    for hook in hooks.start_hooks(split):
        getattr(model, hook)()


def _call(hook: Callable[..., Any], batch: Any, loader: Loader) -> Any:
    """With as many of the batch, its index and its loader's as the hook takes."""
    arguments: tuple[Any, ...] = (batch, 0) if loader.name == loader.split else (batch, 0, loader.number)
    parameters = inspect.signature(hook).parameters.values()
    if not any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        arguments = arguments[: sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)]
    return hook(*arguments)
