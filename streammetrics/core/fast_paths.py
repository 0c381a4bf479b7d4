"""Runs the fast paths of several stores in one compiled call, which updates all of them or none."""

from collections.abc import Callable, Iterable
from typing import Any


def run_fast_paths(
    updates: Iterable[tuple[Any, ...]],
    validate_once: bool = False,
    run_requests: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Return the row count, or 0 if a fast path is None or declines its inputs. The caller holds the locks.

    Args:
        updates: Tuples of (local_state, fast_path, preds, target, weight, groups). For a `CompositeStore` of two
            stores, `fast_path` is a pair, and only the first advances the progress and rejects invalid samples.
        validate_once: Whether all updates share one definition and the same inputs, so that only the first validates.
        run_requests: Replaces the native entry. It takes the list of requests, and its value is returned.
    """
    requests: list[Any] = []
    for local_state, fast_path, preds, target, weight, groups in updates:
        strict = local_state.definition.strict and not (validate_once and requests)
        if type(fast_path) is tuple:
            requests += (
                fast_path[0],
                preds,
                target,
                weight,
                groups,
                local_state.progress,
                local_state.store.stores[0],
                strict,
            )
            requests += fast_path[1], preds, target, weight, groups, 0, local_state.store.stores[1], False
        else:
            requests += fast_path, preds, target, weight, groups, local_state.progress, local_state.store, strict
    return run_requests(requests) if run_requests else 0 if requests[0] is None else requests[0].run_requests(*requests)
