"""The settings and the update and compute logic of an accumulator, without any counts."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, Generic, TypeVar

from streammetrics.core.padding import EpochProgress
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import Store
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.kernels.counter_view import get_invalid_counts
from streammetrics.kernels.spec import FastPath
from streammetrics.kernels.transaction import Transaction

R = TypeVar("R", covariant=True)
M = TypeVar("M", bound="MetricDefinition[Any]")


class MetricDefinition(ABC, Generic[R]):
    """A subclass defines its store, how a batch updates the store, and how a result is computed from it."""

    settings: Settings
    counter_count: int  # in the state, independent of the number of batches
    snapshot_count = 1  # snapshots in a summary of its store
    strict = True  # Invalid samples raise an error instead of being skipped.
    supports_graph_capture = True  # A CUDA graph, which replays no Python, can capture it.
    supports_fast_path = False  # An update is one kernel call, so that kernel's fast path can replace it.
    fast_path_dispatcher: Dispatcher | None = None  # that kernel's, if its fast paths may be tried first
    initial_fast_path: FastPath | None = None  # the latest that is valid for a new accumulator
    takes_values = False  # A batch is one array of values, not predictions and a target.
    keywords: frozenset[str] = frozenset()  # the keywords of `update` that its nested means take
    member_names: frozenset[str] = frozenset()  # of nested collections' members, at any depth
    target_dispatcher: Dispatcher | None = None  # any dispatcher that reads its target
    user_accumulators: Sequence[Any] = ()  # nested user-defined accumulators, which settings cannot describe

    @abstractmethod
    def create_store(self) -> Store:
        """Return an empty store."""

    @abstractmethod
    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        """Add operations that count the unpadded rows to `transaction`. Return the row count, including padding."""

    @abstractmethod
    def compute_result(self, state: State) -> R:
        """Compute the result from `state`, a summary of the store."""

    def make_batch(self, preds: Any, target: Any, *, weight: Any = None) -> Batch:
        """Build a `Batch` from the arguments of `update`."""
        return Batch(preds, target, weight)

    def try_fast_update(self, store: Any, batch: Batch, progress: EpochProgress) -> bool:
        """Count `batch` through a matching fast path and advance `progress`, or return False."""
        return self.fast_path_dispatcher is not None and self.fast_path_dispatcher.try_fast_update(
            store, batch, progress
        )

    def prepare_batch(self, batch: Batch) -> Batch:
        """Run the preprocessing that needs the entire batch, before a wrapper splits its rows."""
        return batch

    def get_invalid_counts(self, state: State) -> list[float]:
        """Return the invalid-sample count of each category in `state`, or an empty list unless `strict`."""
        return get_invalid_counts(state[0].counts).tolist() if self.strict else []

    def get_warning(self, result: Any) -> str | None:
        """Return a warning about `result`, which the accumulator emits once, or None."""
        return None


def combine_invalid_counts(
    invalid_counts: Iterable[list[float]], combine: Callable[[Iterable[float]], float]
) -> list[float]:
    """Reduce the `invalid_counts` of several definitions with `combine`, to one count for each category."""
    return [combine(counts) for counts in zip(*filter(None, invalid_counts), strict=True)]


_SCALAR_TYPES = frozenset([int, float, str, bool, type(None)])
_definitions_by_settings: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()


def get_or_create_definition(factory: Callable[..., M], *arguments: Any) -> M:
    """Return `factory(*arguments)`, or a cached definition with equal settings, whose plans are then reused."""
    backend = os.environ.get("STREAMMETRICS_BACKEND", "")  # Plans belong to one back end.
    key = []
    for argument in arguments:
        if type(argument) in _SCALAR_TYPES:
            key.append(argument)
        elif type(argument) in (list, tuple) and _SCALAR_TYPES.issuperset(map(type, argument)):
            key.append(tuple(argument))
        else:
            return _intern_by_settings(factory, backend, *arguments)
    return _intern_by_arguments(factory, backend, *key)  # type: ignore[no-any-return]


def _intern_by_settings(factory: Callable[..., M], backend: str, *arguments: Any) -> M:
    definition = factory(*arguments)
    return _definitions_by_settings.setdefault((definition.settings.json_text, backend), definition)  # type: ignore[no-any-return]


_intern_by_arguments = lru_cache(maxsize=64, typed=True)(_intern_by_settings)
