"""Random generators: the global ones, and those that the user's objects hold."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from .objects import walk

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def generators_in(*holders: object) -> list[Any]:
    found = (node for node in walk(*holders) if isinstance(node, GENERATORS))
    return [generator for generator in found if not isinstance(generator, random.SystemRandom)]


def generator_state(generator: Any) -> Any:
    """A plain value that compares equal for equal states."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return _plain(generator.bit_generator.state)
    return generator.getstate() if hasattr(generator, "getstate") else _plain(generator.get_state(legacy=False))


def _plain(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


class RandomState:
    """The state of the global generators, and of those that some objects hold."""

    def __init__(self, *holders: object) -> None:
        own = generators_in(*holders)
        self.generators = [random, np.random, torch.default_generator, *torch.cuda.default_generators, *own]
        self.states = list(map(generator_state, self.generators))

    @property
    def current(self) -> bool:
        return self.states == list(map(generator_state, self.generators))

    def restore(self) -> None:
        for generator, state in zip(self.generators, self.states):
            set_generator_state(generator, state)


@contextlib.contextmanager
def generators_kept(*holders: object) -> Iterator[None]:
    before = RandomState(*holders)
    try:
        yield
    finally:
        before.restore()


def reseed(seed: int, private: list[Any] | None = None) -> None:
    """Seed the global generators on the host, and any of the user's own."""
    seed %= 2**32
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for generator in private or ():
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(seed)
