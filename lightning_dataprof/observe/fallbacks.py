"""Notices the exceptions that a dataset catches itself, after which it may give a stand-in for the real sample."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import Dataset

from ..words import error_text
from . import file_guard
from .objects import is_user_code, walk
from .stack import may_catch


@dataclass(frozen=True)
class Swallowed:
    """One kind of exception at one line."""

    kind: str
    file: str
    line: int
    unnormalized: bool = field(compare=False)  # the sample had passed an unfilled AutoNormalize by then
    about_a_file: bool = field(compare=False)
    text: str = field(compare=False)


class SwallowedExceptions:
    """Traces only the functions that can catch one, and nothing if there are none."""

    def __init__(self, *roots: object) -> None:
        self.seen: list[Swallowed] = []
        self._catching = {code for code in _code_in(roots) if may_catch(code)}

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        before = sys.gettrace()
        if self._catching:
            sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: types.FrameType, event: str, _: Any) -> Any:
        if frame.f_code not in self._catching:
            return None
        frame.f_trace_lines = False
        return self._on_event

    def _on_event(self, frame: types.FrameType, event: str, raised: Any) -> Any:
        error = raised[1] if event == "exception" else None
        if isinstance(error, Exception) and not isinstance(error, StopIteration):
            where = (type(error).__name__, frame.f_code.co_filename, frame.f_lineno)
            about_a_file = isinstance(error, (OSError, EOFError))
            with contextlib.suppress(RecursionError):  # the user's, which must not surface from here
                self.seen.append(Swallowed(*where, file_guard.is_unnormalized(), about_a_file, error_text(error)))
        return self._on_event


def can_catch(*roots: object) -> bool:
    return any(map(may_catch, _code_in(roots)))


def _code_in(roots: object) -> Iterator[types.CodeType]:
    """The user's functions, and the methods of datasets from any library."""
    for node in walk(roots):
        if isinstance(node, types.FunctionType) and is_user_code(node.__code__):
            yield from _with_inner(node.__code__)
        elif isinstance(node, Dataset):
            methods = (getattr(type(node), name, None) for name in ("__getitem__", "__iter__"))
            yield from (method.__code__ for method in methods if isinstance(method, types.FunctionType))
        elif isinstance(node, (staticmethod, classmethod)):
            yield from _code_in(node.__func__)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)
