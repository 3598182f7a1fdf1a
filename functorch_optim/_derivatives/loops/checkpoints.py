"""Visiting the states of a run backwards, while only a few of them are stored.

This is the binomial scheme of Griewank and Walther, "Algorithm 799: Revolve", 2000. With `s` stored
states, and with no step repeated more than `r` times, it covers `C(s + r, s)` steps.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

State = TypeVar("State")


def backwards(
    first: State, length: int, spare: int, advance: Callable[[State, range], State]
) -> Iterator[tuple[int, State]]:
    """Each step's number with the state before it, from the last step to the first.

    It stores `spare` states besides `first` and the one that it yields, and repeats as few steps
    as that allows.
    """
    stored = [(0, first)]
    for step in reversed(range(length)):
        while (begin := stored[-1][0]) < step:
            end = begin + _stride(step + 1 - begin, spare + 2 - len(stored))
            stored.append((end, advance(stored[-1][1], range(begin, end))))
        yield stored.pop()


def _stride(steps: int, s: int) -> int:
    """How far to go before the next state is stored. `s` counts the present one too."""
    r = next(r for r in itertools.count(1) if math.comb(s + r, s) >= steps)
    return max(1, math.comb(s + r - 2, s), steps - math.comb(s + r - 1, s - 1))
