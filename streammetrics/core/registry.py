"""A weak registry of accumulators by ID, for the custom operator and the fork handlers."""

import itertools
import os
import sys
import threading
import weakref
from typing import Any

from streammetrics.kernels import threads as threads  # Imported first, so a fork takes its lock last, as update does.

ACCUMULATOR_REGISTRY: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_id_counter = itertools.count()
_fork_state = threading.local()


def register_accumulator(accumulator: object) -> int:
    accumulator_id = next(_id_counter)
    ACCUMULATOR_REGISTRY[accumulator_id] = accumulator
    return accumulator_id


def _acquire_all_locks() -> None:
    """Run before a fork, or the child could inherit a partial update and a lock that is never released."""
    _fork_state.locks = []
    for reference in ACCUMULATOR_REGISTRY.valuerefs():
        if accumulator := reference():
            accumulator._lock.acquire()
            _fork_state.locks.append(accumulator._lock)


def _release_all_locks() -> None:
    while _fork_state.locks:
        _fork_state.locks.pop().release()


if sys.platform != "win32":
    os.register_at_fork(
        before=_acquire_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks
    )
