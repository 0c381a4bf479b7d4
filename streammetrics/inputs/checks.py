"""Validation of settings and arguments. Each error states the allowed values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, TypeVar

from streammetrics.inputs.classes import to_builtin

T = TypeVar("T")
MAX_STATE_BYTES = 2 * 2**30
_IS_SIZE_CHECKED = ContextVar("is_size_checked", default=True)


def check_choice(name: str, value: T, *choices: object) -> T:
    if not isinstance(value, str | bool | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}.")
    return value


def check_integer(name: str, value: Any, low: float = -(2**62), high: float = 2**62) -> int:
    value = to_builtin(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        range_text = f" from {low:,} to {high:,}" if high < 2**62 else f" of at least {low:,}" if low >= 0 else ""
        raise ValueError(f"{name} is {value!r}, but must be an integer{range_text}.")
    return int(value)


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, hint: str = "") -> float:
    value = to_builtin(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        range_text = f" from {low:g} to {high:g}" if math.isfinite(low) else ""
        raise ValueError(f"{name} is {value!r}, but must be a number{range_text}.{hint}")
    return float(value)


@contextmanager
def allow_any_size() -> Iterator[None]:
    """Disable the `MAX_STATE_BYTES` check, so that an accumulator saved under a lower size estimate still loads."""
    token = _IS_SIZE_CHECKED.set(False)
    try:
        yield
    finally:
        _IS_SIZE_CHECKED.reset(token)


def check_state_size(counter_count: int, fix: str) -> None:
    if 8 * counter_count > MAX_STATE_BYTES and _IS_SIZE_CHECKED.get():
        raise ValueError(
            f"These settings need {8 * counter_count / 2**30:,.1f} GiB of state, and the limit is 2 GiB. {fix}"
        )
