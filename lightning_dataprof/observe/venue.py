"""The one door through which a loader's code is run an extra time.

The default checks use a sealed child or nothing. What the user asks for by name must read samples, so it moves on to
another venue when the seal is in the way, unless reading would use the data up.
"""

from __future__ import annotations

import contextlib
import math
import socket
import sqlite3
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ..words import error_text
from . import file_guard
from .child import LONGEST_WAIT, Ending, Lost, can_seal, in_children, make_memory_private
from .copies import can_be_used_up, copy_of, holds_writable_file, shared_parts_kept, shares_state_with_copies
from .loader import Loader, Venue
from .objects import walk
from .seal import Effect

Item = TypeVar("Item")
Result = TypeVar("Result")
_OBSTACLES = (Ending.STOPPED, Ending.STRANDED, Ending.USED_UP, Ending.OUT_OF_ORDER, Ending.TOO_EARLY)
_USES_UP = (Effect.MOVES, Effect.TAKES)


class Unreadable(Exception):
    """No venue is left in which reading is safe. The text says why."""


def run(
    loader: Loader,
    work: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    readers: int = 1,
    deadline: float = math.inf,
    patience: float = LONGEST_WAIT,
    may_connect: bool = True,
    needs_whole_samples: bool = False,
    also_uses: object = (),
) -> Generator[tuple[Item, Result | Lost]]:
    """Yield each item with its result, in order, from the loader's venue."""
    if loader.venue is Venue.SEALED:
        return in_children(
            work, items, count=readers, deadline=deadline, patience=patience, independent=not loader.stream
        )
    guard = file_guard.new_guard(loader.may_write, may_connect)
    guard.ends_reads, guard.may_pass_unnormalized = not (loader.stream or needs_whole_samples), not loader.reaches_out
    databases = [node for node in walk(loader.uses) if isinstance(node, sqlite3.Connection)]

    def guarded(item: Item) -> Result | Lost:
        with file_guard.guarded(guard, databases):
            try:
                result = work(item)
            except Exception:
                if guard.refused is None:
                    raise
        return Lost.stopped(*guard.refused) if guard.refused else result

    if loader.venue is Venue.WORKERS:
        count, patience = min(readers, loader.workers) or 1, max(patience, LONGEST_WAIT)
        return in_children(guarded, items, count=count, sealed=False, deadline=deadline, patience=patience)
    return _here(guarded, items, deadline, (loader.uses, also_uses))


def run_once(loader: Loader, work: Callable[[], Result], **options: Any) -> Result | Lost:
    with contextlib.closing(run(loader, lambda _: work(), [None], **options)) as results:
        return next(results, (None, Lost(Ending.OUT_OF_TIME)))[1]


def run_with_workers(loader: Loader, work: Callable[[], Result]) -> Result | Lost:
    """For work that starts loader workers of its own, which a sealed child cannot."""
    if loader.venue is not Venue.SEALED:
        return run_once(loader, work, patience=math.inf)

    def on_private_memory() -> Result:
        make_memory_private()
        return work()

    unsealed = replace(loader, venue=Venue.WORKERS)
    return run_once(unsealed, on_private_memory, patience=math.inf, needs_whole_samples=True)


def _here(
    work: Callable[[Item], Result | Lost], items: Sequence[Item], deadline: float, uses: object
) -> Generator[tuple[Item, Result | Lost]]:
    with shared_parts_kept(uses):
        for item in items:
            if time.monotonic() >= deadline:
                return
            yield item, work(item)


def is_obstacle(result: object) -> bool:
    """Whether our way of reading, and not the data, kept an item from being read."""
    return isinstance(result, Lost) and result.ending in _OBSTACLES


def first_venue(loader: Loader) -> Loader:
    """Where to begin a read that the user has asked for. Raises `Unreadable` if that would do harm."""
    return loader if can_seal() else _moved(loader, Venue.COPY, may_write=False)


def next_venue(loader: Loader, obstacle: Lost) -> Loader:
    """Where to go on after an obstacle. Raises `Unreadable` if that would do harm."""
    if obstacle.ending is Ending.OUT_OF_ORDER:
        return afresh(loader).as_stream()
    if obstacle.effect in _USES_UP or obstacle.ending is Ending.USED_UP:
        raise Unreadable(f"reading could use the data up: {obstacle.detail}")
    if obstacle.unnormalized:
        raise Unreadable(f"{obstacle.detail}, after an AutoNormalize that has no statistics yet")
    starts_writing = obstacle.effect is Effect.WRITES and not loader.may_write
    if obstacle.ending is Ending.TOO_EARLY or (loader.venue is Venue.COPY and not starts_writing):
        raise Unreadable(obstacle.detail)
    # What works in the loader's own forked workers may be left to children like them.
    in_workers = loader.forks_workers and not loader.stream and loader.venue is not Venue.COPY
    moves_on = loader.venue is Venue.SEALED or starts_writing
    venue = Venue.WORKERS if in_workers and moves_on and obstacle.effect else Venue.COPY
    reaches_out = loader.reaches_out or obstacle.effect is not None
    return _moved(replace(loader, reaches_out=reaches_out), venue, loader.may_write or starts_writing)


def afresh(loader: Loader) -> Loader:
    """As it was before any read. A child is that anyway."""
    return loader if loader.original is None else replace(loader, source=copy_of(loader.original))


def _moved(loader: Loader, venue: Venue, may_write: bool) -> Loader:
    if held := can_be_used_up(loader.uses):
        raise Unreadable(f"the data holds a {held}, so reading could use it up")
    if loader.stream and any(isinstance(node, socket.socket) for node in walk(loader.uses)):
        raise Unreadable("the stream holds a connection, so reading could use it up")
    has_writable_file = holds_writable_file(loader.uses)
    if loader.stream and has_writable_file:
        raise Unreadable("the stream holds a file that is open for writing, so reading could use it up")
    may_write = may_write or has_writable_file
    moved = replace(loader, venue=venue, may_write=may_write)
    moved.reaches_out = loader.reaches_out or may_write or shares_state_with_copies(loader.uses)
    if venue is Venue.WORKERS:
        return moved
    try:
        return afresh(replace(moved, original=loader.source if loader.original is None else loader.original))
    except Exception as error:
        raise Unreadable(f"the dataset cannot be copied ({error_text(error)})") from error
