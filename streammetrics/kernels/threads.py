"""Fork safety: a forked child inherits only one of its parent's threads."""

import ctypes
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

# OpenMP's threads do not survive a fork, and a child that waits for them hangs.
IS_FORKED = ctypes.c_int64(
    multiprocessing.parent_process() is not None and multiprocessing.get_start_method(allow_none=True) == "fork"
)
# Held while a back end is imported or a kernel is compiled. A child could not finish either, so a fork blocks on it.
LOAD_LOCK = threading.RLock()


def _record_fork() -> None:
    IS_FORKED.value = True
    LOAD_LOCK.release()


if sys.platform != "win32":
    os.register_at_fork(before=LOAD_LOCK.acquire, after_in_parent=LOAD_LOCK.release, after_in_child=_record_fork)


@cache
def import_module_once(name: str) -> Any:
    """Import and return the module `name`. Only the first call acquires the lock."""
    with LOAD_LOCK:
        return importlib.import_module(name)


def make_fork_safe(function: Callable[P, T]) -> Callable[P, T]:
    """Wrap `function` so that, in a forked child, the kernels and torch use one thread during the call."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> T:
        if not IS_FORKED or (thread_count := torch.get_num_threads()) == 1:
            return function(*args, **kwargs)
        torch.set_num_threads(1)
        try:
            return function(*args, **kwargs)
        finally:
            torch.set_num_threads(thread_count)

    return call_function
