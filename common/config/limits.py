"""The limits that a field's declaration can set. Each is a test, and the words that follow "must be"."""

from collections.abc import Callable
from typing import Any

Rule = tuple[Callable[[Any], bool], str]
POSITIVE: Rule = (lambda value: value > 0, "above 0")
NOT_NEGATIVE: Rule = (lambda value: value >= 0, "0 or more")
SHARE: Rule = (lambda value: 0 <= value <= 1, "from 0 to 1")
BELOW_ONE: Rule = (lambda value: 0 <= value < 1, "at least 0 and below 1")
UP_TO_ONE: Rule = (lambda value: 0 < value <= 1, "above 0, up to 1")

# Far above any published model's. A typo would fill the memory.
MOST_LAYERS = 1000
MOST_WIDTH = 1_000_000


def up_to(most: float) -> Rule:
    return lambda value: 0 < value <= most, f"above 0 and at most {most:,}"


def zero_to(most: float) -> Rule:
    return lambda value: 0 <= value <= most, f"0 or more and at most {most:,}"


def one_of(*choices: Any) -> Rule:
    *others, last = [str(choice) or "nothing" for choice in choices]
    return lambda value: value in choices, f"{', '.join(others)} or {last}"


def holds(rule: Rule, value: Any) -> bool:
    test, _ = rule
    try:
        return bool(test(value))
    except (TypeError, ValueError):
        return False
