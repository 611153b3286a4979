"""Sweeps a loader's columns and files in chunks, the cheapest first, until all is seen or the time is up."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
from torch.utils.data import TensorDataset

from ...words import error_text
from ..child import Lost, can_seal, in_child, in_children
from ..datasets import take
from ..fields import Array, FieldPath
from ..libraries import opens_only_its_list
from ..loader import Loader
from ..machine import Ranks
from .entries import cost_of, look_at
from .headers import look_at_files
from .holders import Column, Group, add_in_windows, as_list, groups_of, is_arrow, positions_of
from .paths import MemoryMap, Template, learn_files, paths_of
from .tally import Fault, Tally

Item = TypeVar("Item")
Result = TypeVar("Result")
# Costs are in the time for one element of an array, about a nanosecond.
_COST_OF_A_FILE, _COST_OF_A_STAT, _COST_OF_A_GLANCE = 15_000, 3000, 1000
_COST_OF_A_CHUNK, _WORTH_A_CHILD, _MAY_NOT_FINISH = 16_000_000, 50_000_000, 1_000_000_000
_MOST_CHUNKS, _MOST_CHILDREN, _MOST_SUSPECTS, _MOST_STRONG = 20_000, 4, 48, 12
_LONGEST_CHUNK = 2**18  # entries, each of which takes a few indices of memory
_ENTRIES_COSTED = 3
_LEARNING_SHARE = 0.4  # of the time, at most
_GRACE_SECONDS = 0.1  # for a chunk of files that is under way at the deadline


@dataclass
class Swept:
    """How much of one column, or of one kind of file, was looked at."""

    what: str
    count: int
    total: int
    are_files: bool = False
    glanced_at: int = 0  # by a first pass: files for whether they are there and not empty, the rest for its lengths

    @property
    def entries(self) -> str:
        return self.what if self.are_files else f"entries of {self.what}"


@dataclass
class Sweep:
    swept: list[Swept] = field(default_factory=list)
    suspects: list[int] = field(default_factory=list)
    strong: int = 0  # of those, the first so many are worth waiting for
    index_gaps: list[int] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    columns: list[tuple[Group, Column]] = field(default_factory=list, repr=False)
    bad_files: dict[Fault, dict[int, str]] = field(default_factory=dict)  # by sample
    links: dict[FieldPath, tuple[str, bool] | None] = field(default_factory=dict)  # of links.py
    templates: list[tuple[Group, Template]] = field(default_factory=list, repr=False)
    passed_over: dict[str, str] = field(default_factory=dict)  # what could not be looked through, with the error

    @contextlib.contextmanager
    def passing_over(self, what: str) -> Iterator[None]:
        """A dataset may hold anything at all, so what cannot be looked through is no cause for a warning."""
        try:
            yield
        except Exception as error:
            self.passed_over.setdefault(what, error_text(error))

    def file_of(self, index: int) -> str:
        """The first that a sample opens, by what was learned of other samples."""
        for group, template in self.templates:
            if at := positions_of(group.outer, index):
                return paths_of(template, group, np.array(at))[0]
        return ""


@dataclass(eq=False)
class _Task:
    group: Group
    source: Column | Template
    swept: Swept
    cost: int  # of one entry
    is_shallow: bool = False

    @property
    def total_cost(self) -> int:
        return self.cost * self.swept.total

    @property
    def may_wait(self) -> bool:
        """For storage. Else it is quicker here than in a child, which copies every page of objects that it reads."""
        held = getattr(self.source, "held", None)
        return self.swept.are_files or isinstance(held, np.memmap) or is_arrow(held)

    def with_a_first_pass(self) -> list[_Task]:
        """If it may not be finished, the commonest faults can still be looked for everywhere."""
        is_nested = (
            isinstance(getattr(self.source, "held", None), (list, tuple, dict)) and self.cost > _COST_OF_A_GLANCE
        )
        if self.total_cost < _MAY_NOT_FINISH or not (is_nested or self.swept.are_files):
            return [self]
        cost = _COST_OF_A_STAT if self.swept.are_files else _COST_OF_A_GLANCE
        return [replace(self, cost=cost, is_shallow=True), self]

    def chunks(self) -> list[tuple[_Task, range]]:
        positions, size = range(len(self.group.outer)), min(max(_COST_OF_A_CHUNK // self.cost, 1), _LONGEST_CHUNK)
        return [(self, positions[start : start + size]) for start in positions[::size][:_MOST_CHUNKS]]


def of_all_ranks(shares: list[list[Swept]]) -> list[Swept]:
    if len({tuple((one.what, one.total) for one in share) for share in shares}) > 1:  # each has data of its own
        return shares[0]
    return [
        replace(same[0], count=sum(one.count for one in same), glanced_at=sum(one.glanced_at for one in same))
        for same in zip(*shares)
    ]


def sweep(loader: Loader, seconds: float, ranks: Ranks) -> Sweep:
    """This rank's share."""
    began, found = time.monotonic(), Sweep()
    deadline, groups = began + seconds, list[Group]()
    tasks: list[_Task] = []
    with found.passing_over("what it holds"):
        groups += itertools.takewhile(lambda _: time.monotonic() < deadline, groups_of(loader.parts))
    with found.passing_over("its files"):
        tasks += _learn(loader, groups, began + _LEARNING_SHARE * seconds, deadline)
    found.templates = [(task.group, task.source) for task in tasks if not isinstance(task.source, Column)]
    for group in groups:
        for column in group.columns:
            with found.passing_over(column.name):
                tasks.append(_Task(group, column, Swept(column.name, 0, len(group.outer)), _cost(column)))
    passes = sorted((one for task in tasks for one in task.with_a_first_pass()), key=lambda task: task.total_cost)
    for _, alike in itertools.groupby(passes, lambda task: task.may_wait):
        _run(list(alike), found, deadline, ranks)
    tasks = [task for task in tasks if task.group.dataset is not None and task.swept.what not in found.passed_over]
    found.swept = [task.swept for task in tasks]
    found.columns = [(task.group, task.source) for task in tasks if isinstance(task.source, Column)]
    found.index_gaps = [index for group in groups for index in group.gaps]
    strong = list(itertools.chain(found.index_gaps, found.tally.strong_suspects()))[:_MOST_STRONG]
    others = itertools.chain(found.tally.weak_suspects(), found.tally.strong_suspects())
    found.suspects, found.strong = list(dict.fromkeys([*strong, *others]))[:_MOST_SUSPECTS], len(set(strong))
    return found


def _cost(column: Column) -> int:
    few = column.entries(np.unique(np.linspace(0, len(column.rows) - 1, _ENTRIES_COSTED).astype(np.int64)))
    costs = [few[0].size] if isinstance(few, np.ndarray) else list(map(cost_of, as_list(few)))
    return max(sum(costs) // len(costs), 1)


def _learn(loader: Loader, groups: list[Group], reading_ends: float, deadline: float) -> list[_Task]:
    """Returns the tasks for files, and adds to the groups the memory maps that their reads open."""

    def learn(group: Group) -> tuple[list[Template], set[MemoryMap]]:
        return learn_files(loader, group, reading_ends if in_child() else deadline)

    may_open_files = [one for one in groups if not isinstance(one.dataset, (TensorDataset, *Array, type(None)))]
    to_read = [group for group in may_open_files if not opens_only_its_list(group.dataset)]
    learned = dict(_each(learn, [group for group in may_open_files if group not in to_read], deadline, count=0))
    learned |= _each(learn, to_read, reading_ends, count=1)
    unlearned = [group for group in to_read if group not in learned or learned[group] == ([], set())]
    learned |= _each(learn, unlearned, deadline, count=0)  # where a read was stopped, or took too long
    tasks, known = [], set()
    for group, (templates, maps) in learned.items():
        for mapped in (one for one in maps if one.shape[0] >= len(group.dataset)):
            groups += add_in_windows(group, mapped.filename, mapped.opened())
        for template in templates:
            example = paths_of(template, group, range(1))[0]
            if (example, int(group.outer[0])) not in known:  # a wrapper and what it wraps both lead to it
                known.add((example, int(group.outer[0])))
                swept = Swept(f"files like {example}", 0, len(group.outer), are_files=True)
                tasks.append(_Task(group, template, swept, _COST_OF_A_FILE))
    return tasks


def _run(tasks: list[_Task], found: Sweep, deadline: float, ranks: Ranks) -> None:
    def look(chunk: tuple[_Task, range]) -> tuple[Tally, int, dict[str, str]]:
        (task, positions), tally, own, count = chunk, Tally(chunk[0].is_shallow), Sweep(), 0
        owners = take(task.group.outer, positions)
        with own.passing_over(task.swept.what):
            if isinstance(task.source, Column):
                look_at(tally, task.source.name, task.source.entries(positions), owners)
                count = len(positions)
            else:
                paths = paths_of(task.source, task.group, positions)
                count = look_at_files(tally, task.swept.what, paths, owners, deadline)
        return tally, count, own.passed_over

    chunks = [chunk for task in tasks for chunk in task.chunks()][ranks.rank :: ranks.size]
    worth = sum(task.total_cost for task in tasks) // _WORTH_A_CHILD + 1
    children = min(ranks.cores, _MOST_CHILDREN, worth) if tasks[0].may_wait else 0
    for (task, positions), (tally, count, passed_over) in _each(look, chunks, deadline, children, only_reads=True):
        if task.is_shallow:
            task.swept.glanced_at += count
        else:
            task.swept.count += count
        found.tally.merge(tally)
        found.passed_over |= passed_over
        if not isinstance(task.source, Column) and tally.faults:
            paths = dict(zip(take(task.group.outer, positions).tolist(), paths_of(task.source, task.group, positions)))
            for (_, fault), owners in tally.faults.items():
                found.bad_files.setdefault(fault, {}).update({owner: paths[owner] for owner in owners})


def _each(
    work: Callable[[Item], Result], items: Sequence[Item], deadline: float, count: int, only_reads: bool = False
) -> Generator[tuple[Item, Result]]:
    """In children where there can be any, since those can be left behind on storage that does not answer."""
    if not (count and can_seal()) or time.monotonic() > deadline:
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, items)
        yield from ((item, work(item)) for item in in_time)
        return
    results = in_children(work, items, count=count, deadline=deadline + _GRACE_SECONDS, only_reads=only_reads)
    with contextlib.closing(results):
        for item, result in results:
            if isinstance(result, Lost):
                return
            yield item, result
