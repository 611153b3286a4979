"""Reads the call stack: which line of the user's is running, and what would catch an exception there."""

from __future__ import annotations

import ast
import dis
import functools
import linecache
import os
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from .objects import LIGHTNING, is_user_code

_LONGEST_LINE = 110
_CALLED_BY_USERS = ("lightning_dataprof.stats.normalize", "lightning_dataprof.stats.albumentations")


def frames_of(error: BaseException) -> list[FrameType]:
    """The frames that an exception passed through, outermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def raised_by_lightning(error: BaseException) -> bool:
    return module_of(frames_of(error)[-1]).partition(".")[0] in LIGHTNING


def user_line(error: BaseException | None = None, also: Callable[[FrameType], bool] = lambda _: False) -> str:
    """The last line of the user's own code that the exception passed through, or that is running now."""
    stack = _running() if error is None else reversed(list(traceback.walk_tb(error.__traceback__)))
    for frame, number in stack:
        if is_user_code(frame.f_code) or also(frame):
            code = frame.f_code
            source = linecache.getline(code.co_filename, number).strip()[:_LONGEST_LINE]
            where = f"{code.co_qualname.rpartition('>.')[2]} ({os.path.basename(code.co_filename)}:{number})"
            return f"{where}: `{source}`" if source else where
    return ""


def _running() -> Iterator[tuple[FrameType, int]]:
    """Innermost first, and no further out than where this package called the user's code."""
    left_ours = False
    for frame, number in traceback.walk_stack(None):
        ours = module_of(frame).startswith("lightning_dataprof.")
        if ours and left_ours and module_of(frame) not in _CALLED_BY_USERS:
            return
        left_ours |= not ours
        yield frame, number


def would_be_caught(error: type[BaseException]) -> bool:
    """Whether an `except` in the user's code could catch this, if it were raised now."""
    names = {kind.__name__ for kind in error.__mro__}
    lines = ((frame.f_code, number) for frame, number in _running() if is_user_code(frame.f_code))
    return any(names & _caught_at(*line) for line in lines)


@functools.lru_cache(maxsize=1024)
def _caught_at(code: CodeType, line: int) -> frozenset[str]:
    """The names in the `except` clauses around a line. Without its source, anything may be caught."""
    tree = _parsed(code.co_filename)
    if tree is None:
        return frozenset(["BaseException"])
    caught = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and code.co_firstlineno <= node.lineno <= line <= (node.body[-1].end_lineno or 0):
            for handler in node.handlers:
                clause = handler.type or ast.Name("BaseException")
                caught |= {name.id for name in ast.walk(clause) if isinstance(name, ast.Name)}
    return frozenset(caught)


@functools.lru_cache(maxsize=4096)
def may_catch(code: CodeType) -> bool:
    """Whether a function has an `except` or a `suppress`. Without its source, a `with` counts too."""
    tree = _parsed(code.co_filename)
    if tree is None:
        return "POP_EXCEPT" in {op.opname for op in dis.get_instructions(code)}
    lines = {line for _, _, line in code.co_lines()}
    return bool(lines & _catching_lines(tree))


@functools.lru_cache(maxsize=32)
def _catching_lines(tree: ast.Module) -> set[int]:
    nodes = list(ast.walk(tree))
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("suppress")]
    return {call.lineno for call in calls} | {node.lineno for node in nodes if isinstance(node, ast.ExceptHandler)}


@functools.lru_cache(maxsize=32)
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except SyntaxError:  # a notebook cell with magics
        return None
