"""Flattens any result to the dict of floats that a logger takes."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def flatten_scores(result: Any, prefix: str = "", per_class: bool = False, scores: Any = None) -> dict[str, float]:
    """`result` is a `BaseResult`, or the return value of `Sums.read`: a number, an array, or a dict of those."""
    if hasattr(result, "to_dict"):
        return result.to_dict(prefix, per_class, **({} if scores is None else {"scores": scores}))  # type: ignore[no-any-return]
    if not isinstance(result, Mapping) and not np.ndim(result):
        return {f"{prefix}value": float(result)}
    flat_scores: dict[str, float] = {}
    for name, value in result.items() if isinstance(result, Mapping) else enumerate(result):
        add_scores(flat_scores, flatten_named_scores(value, f"{prefix}{name}", per_class))
    return flat_scores


def add_scores(scores: dict[str, float], new_scores: dict[str, float]) -> None:
    if duplicate_keys := scores.keys() & new_scores.keys():
        raise ValueError(
            f'Two scores have the key {min(duplicate_keys)!r}. Rename the member or group that contains a "/".'
        )
    scores |= new_scores


def flatten_named_scores(result: Any, name: str, per_class: bool, scores: Any = None) -> dict[str, float]:
    """Flatten `result` under the prefix "name/", or under the key "name" if it is a single number or a mean."""
    values = flatten_scores(result, f"{name}/", per_class, scores)
    return {name: values.popitem()[1]} if [*values] in ([f"{name}/value"], [f"{name}/mean"]) else values
