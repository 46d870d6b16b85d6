"""Module-level Python that random kernels call. It uses no built-in, so the model runs it too."""

import enum
from dataclasses import dataclass, replace

__all__ = ["Pair", "Side", "first_that_divides", "replace", "rotated"]


class Side(enum.Enum):
    LEFT = 0
    RIGHT = 1


@dataclass(frozen=True)
class Pair:
    left: object
    right: object

    def __add__(self, other):
        return Pair(self.left + other.left, self.right + other.right)

    @property
    def swapped(self):
        return Pair(self.right, self.left)

    def get(self, side):
        return self.left if side is Side.LEFT else self.right


def rotated(items, times):
    if times == 0:
        return items
    return rotated((*items[1:], items[0]), times - 1)


def first_that_divides(n, pair, *, limit):
    """It leaves its loop in every way."""
    divisor = limit - limit + 1
    while divisor < limit:
        divisor += 1
        if divisor == 3:
            continue
        if n % divisor == 0:
            return pair.right, divisor
        if divisor > n:
            break
        pair = pair.swapped
    return pair.left, divisor
