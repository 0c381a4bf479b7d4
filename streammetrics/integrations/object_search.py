"""Breadth-first search of attributes and containers for instances of a type."""

import inspect
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from torch import Tensor
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")

# A module may hold an entire data set or vocabulary, so the search is bounded.
MAX_CONTAINER_ITEMS = 2_000  # of one container
MAX_VISITED_OBJECTS = 100_000
LEAF_TYPES = (str, bytes, int, float, type(None), Tensor, np.ndarray, Dataset, DataLoader, type)
MODULE_INTERNALS = frozenset(vars(Module()))


def find_instances(
    target_type: type[T], roots: Mapping[str, Any], skipped_attributes: Set[str] = frozenset()
) -> Iterator[tuple[str, T]]:
    """Yield (path, instance) once for each instance of `target_type`, breadth first, without `skipped_attributes`."""
    queue, visited = deque(roots.items()), {id(root): root for root in roots.values()}
    while queue:
        path, value = queue.popleft()
        if isinstance(value, target_type):
            yield path, value
        elif isinstance(value, Module) or len(visited) < MAX_VISITED_OBJECTS:
            for accessor, child in _list_children(value, skipped_attributes):
                if id(child) not in visited and (isinstance(child, target_type) or not isinstance(child, LEAF_TYPES)):
                    visited[id(child)] = child
                    queue.append((path + accessor, child))


def _list_children(value: Any, skipped_attributes: Set[str]) -> list[tuple[str, Any]]:
    if isinstance(value, LEAF_TYPES) or inspect.ismodule(value) or inspect.isroutine(value):
        return []
    attributes = dict(getattr(value, "__dict__", None) or {})
    if isinstance(value, Module):
        attributes = {name: child for name, child in attributes.items() if name not in MODULE_INTERNALS}
        attributes.update(value.named_children())
    children = [(f".{name}", child) for name, child in attributes.items() if name not in skipped_attributes]
    # Only the built-in containers are read, since reading another may load data or fail.
    items: Sequence[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        items = list(islice(dict.items(value), MAX_CONTAINER_ITEMS))
    elif isinstance(value, list | tuple | set | frozenset | deque):
        items = list(enumerate(islice(value, MAX_CONTAINER_ITEMS)))
    return children + [(f"[{key!r}]", child) for key, child in items]
