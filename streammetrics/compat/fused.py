"""Counts a batch for several metrics in one compiled call. On a GPU, that call can also score the batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import cycle
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from torch import Tensor

from streammetrics.compat.score_type import MAX_INSIDE_TO_OUTSIDE_RATIO
from streammetrics.compat.tables import TableDefinition
from streammetrics.core.fast_paths import run_fast_paths
from streammetrics.kernels.spec import Averaging, LinearScore
from streammetrics.kernels.threads import import_module_once

if TYPE_CHECKING:
    from streammetrics.compat.counted import CountedMetric

MAX_SCORES_TO_RECOUNT = 2**13  # Up to this size, recounting for each metric on the CPU is faster than sharing.
MAX_COUNTERS_TO_SCORE = 2**16  # One program of the kernel reads them all.
MAX_METRICS, MAX_CACHED_STEPS = 16, 32
_GET_SCORE_KEY = methodcaller("_get_score_key")
INVALID_COUNT_SCORE = LinearScore((MAX_INSIDE_TO_OUTSIDE_RATIO, 0, 0, 0), (0,) * 4, 0.0, Averaging.INVALID_COUNT, 0)


def try_fused_update(
    metrics: Sequence[CountedMetric], accumulators: list[Any], preds: Any, target: Any, with_scores: bool
) -> Sequence[Tensor] | None:
    """Update `metrics`, whose `accumulators` (one each, not shared) have one definition and one target encoding.

    Return the batch's scores if `with_scores`, or None if nothing was counted. It may empty `accumulators`.
    """
    local_state = accumulators[0]._local_states[0]
    fast_paths = local_state.definition.fast_paths.get(local_state.one_hot)
    if not fast_paths or len(metrics) > MAX_METRICS:
        return None
    if not fast_paths[0].on_host:
        step = _get_or_create_step(local_state.definition, fast_paths, metrics if with_scores else (), len(metrics))
        values = step and _run_with_locks(step, iter(step.metric_templates), preds, target, accumulators, [])
    elif with_scores or type(preds) is not Tensor or preds.numel() > MAX_SCORES_TO_RECOUNT:
        return None
    else:
        values = () if _run_with_locks(None, cycle(fast_paths), preds, target, accumulators, []) else None
    if values is not None:
        for metric in metrics:
            metric.__dict__["_update_count"] += 1
    return values  # type: ignore[no-any-return]


def try_fused_score(metric: CountedMetric, preds: Any, target: Any, validate: bool) -> Tensor | None:
    """Score a GPU batch without accumulating it. If `validate`, synchronize, and return None for invalid samples."""
    definition: Any = metric.accumulators[0]._definition
    fast_paths = definition.fast_paths.get(None)
    if not fast_paths or fast_paths[0].on_host or definition.spec.columns == 1:
        return None
    step = _get_or_create_step(definition, fast_paths, [metric], 0, [INVALID_COUNT_SCORE] * validate)
    values = step and step.run_batch(preds, target, [])
    return None if not values or (validate and values[1].item()) else values[0]


def _get_or_create_step(
    definition: TableDefinition,
    fast_paths: Any,
    scored_metrics: Sequence[CountedMetric],
    metric_count: int,
    extra_scores: Sequence[LinearScore] = (),
) -> Any:
    key = fast_paths, metric_count, len(extra_scores), *map(_GET_SCORE_KEY, scored_metrics)
    step = definition.fused_steps.get(key)
    if step is None and None not in key and fast_paths[0].is_current():
        if scored_metrics and (definition.spec.unanswered or definition.spec.size > MAX_COUNTERS_TO_SCORE):
            return None
        if len(definition.fused_steps) >= MAX_CACHED_STEPS:
            definition.fused_steps.clear()
        scores = [metric._describe_score(definition.spec.scored_class_count) for metric in scored_metrics]
        step = definition.fused_steps[key] = import_module_once("streammetrics.kernels.cuda.fast_steps").FusedStep(
            definition.spec, fast_paths, metric_count, [*scores, *extra_scores]
        )
    return step


def _run_with_locks(
    step: Any,
    fast_paths: Iterator[Any],
    preds: Any,
    target: Any,
    remaining_accumulators: list[Any],
    updates: list[tuple[Any, ...]],
) -> Any:
    """Lock each accumulator, then update them all: through the GPU's `step`, or on the host if `step` is None."""
    accumulator = remaining_accumulators.pop(0)
    with accumulator._lock:
        local_state = accumulator._local_states[0]
        fast_path = (
            (next(fast_paths), next(fast_paths)) if local_state.definition.detects_score_type else next(fast_paths)
        )
        updates.append((local_state, fast_path, preds, target, None, None))
        if remaining_accumulators:
            return _run_with_locks(step, fast_paths, preds, target, remaining_accumulators, updates)
        return run_fast_paths(updates, True, step and partial(step.run_batch, preds, target))
