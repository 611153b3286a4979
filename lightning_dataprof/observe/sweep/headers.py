"""Looks at a chunk of files: whether each is there and whole, and what its header says. Only its two ends are read."""

from __future__ import annotations

import functools
import math
import os
import re
import struct
import sys
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from .tally import Fault, Tally

Header = tuple[Hashable, int, int]  # what kind of file it is, and its first two sizes
_HEAD, _TAIL, _LONGEST_SEARCHED = 1024, 32, 2**26  # bytes
_READING = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)
_FIRST_FILES, _SLOW_SECONDS, _THREADS = 2, 0.0005, 32  # if the first each take longer, the storage is waited for
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_MOST_SEGMENTS, _SEGMENT = 64, 10  # of a JPEG before its frame, and the bytes that are needed of one
_OTHER_PICTURES = (b"II*\0", b"MM\0*", b"BM", b"GIF8")
_NPY = re.compile(rb"'descr': '(.\w)(\d+)'.*'shape': \(([\d, ]*)\)")


def look_at_files(tally: Tally, topic: str, paths: Sequence[str], owners: np.ndarray, deadline: float) -> int:
    """Returns how many of them there was time for."""
    look = functools.partial(_in_time, _size if tally.is_shallow else _read_header, deadline)
    found, waits = [], 0
    for path in paths[:_FIRST_FILES]:
        began = time.monotonic()
        found.append(look(path))
        waits += time.monotonic() - began > _SLOW_SECONDS
    if waits == _FIRST_FILES:
        with ThreadPoolExecutor(_THREADS) as pool:
            found += pool.map(look, paths[_FIRST_FILES:])
    else:
        found += map(look, paths[_FIRST_FILES:])
    for position in [position for position, one in enumerate(found) if isinstance(one, Fault)]:
        tally.fault(topic, found[position], int(owners[position]))  # type: ignore[arg-type]
    if headers := [one for one in found if isinstance(one, tuple)]:
        owners = owners[[isinstance(one, tuple) for one in found]]
        kinds, *sides = zip(*headers)
        first, second = np.array(sides)
        tally.kinds(f"{topic} (header)", kinds, owners)
        tally.numbers(f"{topic} (shorter side)", np.minimum(first, second), owners)
        tally.numbers(f"{topic} (aspect)", first / second.clip(1), owners)
    return len(found) - found.count(None)


def _in_time(look: Callable[[str], Header | Fault | int], deadline: float, path: str) -> Header | Fault | int | None:
    if time.monotonic() > deadline:
        return None
    try:
        return look(path)
    except (FileNotFoundError, NotADirectoryError):
        return Fault.MISSING
    except (OSError, ValueError, struct.error, IndexError, SyntaxError, Image.DecompressionBombError):
        return Fault.UNREADABLE


def _size(path: str) -> int | Fault:
    return os.stat(path).st_size or Fault.EMPTY


def _read_header(path: str) -> Header | Fault:
    file = os.open(path, _READING)
    try:
        size = os.lseek(file, 0, os.SEEK_END)  # which fails on a pipe, before anything is taken from it
        return _header(file, _at(file, 0, _HEAD), size) if size else Fault.EMPTY
    finally:
        os.close(file)


def _header(file: int, head: bytes, size: int) -> Header | Fault:
    if head.startswith(b"\xff\xd8"):
        return _jpeg(file, head, size)
    if head.startswith(b"\x89PNG"):
        width, height, bits, colours = struct.unpack_from(">IIBB", head, 16)
        return (("PNG", bits, colours), width, height) if _has(b"IEND", file, 0, size) else Fault.CUT_SHORT
    if head.startswith(b"\x93NUMPY") and (match := _NPY.search(head)):
        shape = [int(side) for side in match[3].split(b",") if side.strip()] or [1]
        is_whole = size >= head.index(b"\n", match.end()) + 1 + int(match[2]) * math.prod(shape)
        return (
            ((match[1], match[2], len(shape), min(shape[1:] or [0])), shape[0], shape[-1])
            if is_whole
            else Fault.CUT_SHORT
        )
    if head.startswith(b"RIFF") and struct.unpack_from("<I", head, 4)[0] > size:  # WAV, WebP and AVI
        return Fault.CUT_SHORT
    if head.startswith(b"PK\x03\x04") and b"PK\x05\x06" not in _at(file, size - _TAIL):  # .npz and .pt
        return Fault.CUT_SHORT
    if head.startswith(_OTHER_PICTURES) or head[8:12] == b"WEBP":
        try:
            with open(file, "rb", closefd=False) as opened, Image.open(opened) as image:
                return (image.format, image.mode), *image.size
        except Image.UnidentifiedImageError:  # such as a TIFF of many bands
            pass
    return head[22:28] if head[8:12] == b"WAVE" else head[:1], size, size  # for sound, its channels and rate


def _at(file: int, offset: int, count: int = _TAIL) -> bytes:
    if sys.platform != "win32":
        return os.pread(file, count, offset if offset > 0 else 0)
    os.lseek(file, max(offset, 0), os.SEEK_SET)
    return os.read(file, count)


def _has(end_mark: bytes, file: int, start: int, size: int) -> bool:
    """It is nearly always at the very end, but cameras and editors do append things."""
    return end_mark in _at(file, size - _TAIL) or end_mark in _at(file, start, min(size, _LONGEST_SEARCHED))


def _jpeg(file: int, head: bytes, size: int) -> Header | Fault:
    start, offset = 0, 2
    for _ in range(_MOST_SEGMENTS):
        if offset + _SEGMENT > len(head):
            start += offset
            head, offset = _at(file, start, _HEAD), 0
        if len(head) < _SEGMENT:
            return Fault.CUT_SHORT
        if head[offset] != 0xFF or head[offset + 1] == 0xFF:
            break
        if head[offset + 1] in _JPEG_FRAMES:
            height, width, channels = struct.unpack_from(">HHB", head, offset + 5)
            is_whole = _has(b"\xff\xd9", file, start + offset, size)  # past any thumbnail, which has an end of its own
            return (("JPEG", channels), width, height) if is_whole else Fault.CUT_SHORT
        offset += 2 + (head[offset + 2] << 8 | head[offset + 3])
    return "JPEG", size, size  # of a build that only a decoder follows
