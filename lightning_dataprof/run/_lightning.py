"""Every use of a private Lightning name. tests/test_lightning_internals.py fails when one of them moves."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..pipeline.objects import replaced

STEP_HOOKS = {"train": "training_step", "val": "validation_step", "test": "test_step", "predict": "predict_step"}
_STAGES = {"train": "train", "val": "validate", "test": "test", "predict": "predict"}
Target = tuple[Any, str]


def namespace(thing: Any, module: str) -> Any:
    """A module of `lightning.pytorch` or of `pytorch_lightning`, whichever `thing` comes from."""
    old = any(base.__module__.startswith("pytorch_lightning") for base in type(thing).__mro__)
    return importlib.import_module(f"{'pytorch_lightning' if old else 'lightning.pytorch'}.{module}")


def overrides(owner: Any, hook: str) -> bool:
    """Whether the user, and not Lightning, wrote this hook."""
    method = getattr(owner, hook, None)
    module = getattr(inspect.unwrap(method), "__module__", None) or "" if callable(method) else "lightning.pytorch.core"
    return not module.startswith(("lightning.pytorch.c", "pytorch_lightning.c"))  # core and callbacks


class Hook(functools.partial[Any]):
    """Stands in for a method of one object, and is left out when that object is pickled for a worker."""

    def __reduce__(self) -> Any:
        return functools.partial, (self.args[-1],)


def hooked(target: Target, wrapper: Callable[..., Any], *first: Any) -> contextlib.AbstractContextManager[None]:
    """Route one object's method through `wrapper(*first, original, ...)`."""
    return replaced(*target, Hook(wrapper, *first, getattr(*target)))


def whole_stage(trainer: Any) -> Target:
    return trainer, "_run_stage"


def last_call(trainer: Any) -> Target:
    """Made after success, failure and Ctrl-C alike."""
    return trainer, "_teardown"


def restoring(trainer: Any) -> Target:
    return trainer._checkpoint_connector, "restore_model"


def restored_checkpoint(trainer: Any) -> dict[str, Any]:
    return trainer._checkpoint_connector._loaded_checkpoint


def optimization(trainer: Any) -> list[Target]:
    """These run a training step together with its backward pass and optimizer step."""
    loop = trainer.fit_loop.epoch_loop
    return [(loop.automatic_optimization, "run"), (loop.manual_optimization, "run")]


def _loops(trainer: Any) -> dict[str, Any]:
    fit = {"train": trainer.fit_loop, "val": trainer.fit_loop.epoch_loop.val_loop}
    others = {"validate": {"val": trainer.validate_loop}, "test": {"test": trainer.test_loop}}
    return {"fit": fit, "predict": {"predict": trainer.predict_loop}, **others}[trainer.state.fn.value]


def loader_sources(trainer: Any) -> dict[str, Any]:
    """The objects whose `dataloader()` Lightning calls in this run: after the restore, before any worker starts."""
    return {split: loop._data_source for split, loop in _loops(trainer).items()}


def after_request(trainer: Any) -> Target:
    """Where to raise: an exception inside the request would leave Lightning's patch of DataLoader in place."""
    return trainer.strategy, "barrier"


def epoch_start(trainer: Any, split: str) -> Target:
    """When this returns, the user's start hooks have run and the first batch is next."""
    loop = _loops(trainer)[split]
    return loop.epoch_loop if split == "train" else loop, "on_run_start"


def hook_name(split: str, moment: str) -> str:
    return f"on_{'validation' if split == 'val' else split}_{moment}"


def anyone_overrides(trainer: Any, *hooks: str) -> Any:
    """The model or callback that has one of these hooks of its own, if any."""
    owners = (owner for owner in (trainer.lightning_module, *trainer.callbacks) if not hasattr(owner, "_takes_report"))
    return next((owner for owner in owners if any(overrides(owner, hook) for hook in hooks)), None)


@contextlib.contextmanager
def in_stage(trainer: Any, split: str) -> Iterator[None]:
    """Make `trainer.training` and its siblings answer as they will for this split."""
    with replaced(trainer.state, "stage", namespace(trainer, "trainer.states").RunningStage(_STAGES[split])):
        yield


def logged_step(trainer: Any) -> int:
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def accumulating(trainer: Any) -> bool:
    return trainer.fit_loop._should_accumulate()


def is_sequential(combined: Any) -> bool:
    return combined._mode == "sequential"


def injects_sampler(trainer: Any) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler and trainer.world_size > 1


def tensorboard_prefix(logger: Any) -> str:
    return f"{logger._prefix}{logger.LOGGER_JOIN_CHAR}" if logger._prefix else ""


def edit_checkpoints(trainer: Any, edit: Callable[[Any, dict[str, Any]], None]) -> None:
    """For good, because `save_checkpoint` is also called after a run. No public hook sees a weights-only one."""
    connector = trainer._checkpoint_connector
    if "dump_checkpoint" not in vars(connector):
        connector.dump_checkpoint = functools.partial(_dump_checkpoint, connector, edit)


def _dump_checkpoint(connector: Any, edit: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
    checkpoint = type(connector).dump_checkpoint(connector, *args, **kwargs)
    edit(connector.trainer.lightning_module, checkpoint)
    return checkpoint


def send_to_launching_process(trainer: Any, receive: Callable[..., None], *parcel: Any) -> None:
    """Under ddp_spawn, have `receive(trainer, arguments of fit, *parcel)` called in the launching process."""
    launcher = trainer.strategy.launcher
    if hasattr(launcher, "get_extra_results"):
        collect = functools.partial(type(launcher).get_extra_results, launcher)
        launcher.get_extra_results = lambda trainer: collect(trainer) | {"lightning_dataprof": _Parcel(receive, parcel)}


class _Parcel:
    """No hook runs in the launching process. Unpickling the results does, below the launcher's own frame."""

    def __init__(self, receive: Callable[..., None], contents: tuple[Any, ...]) -> None:
        self.receive, self.contents = receive, contents

    def __reduce__(self) -> Any:
        return _deliver, (self.receive, self.contents)


def _deliver(receive: Callable[..., None], contents: tuple[Any, ...]) -> None:
    frame = inspect.currentframe()
    while frame is not None and not (frame.f_code.co_name == "launch" and "trainer" in frame.f_locals):
        frame = frame.f_back
    if frame is not None:
        receive(frame.f_locals["trainer"], frame.f_locals["args"], *contents)
