"""The curves of many groups, computed from one table of rows that is sorted by group."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch

from streammetrics.kernels.counter_view import get_invalid_counts
from streammetrics.kernels.spec import WEIGHTED_FLAG, Array
from streammetrics.results.classification import LabelSelection
from streammetrics.results.curves import CurvesResult

MAX_SMALL_GROUP_SCORES = 1024  # Above this, sorting a group is faster than `count_steps`.
MAX_SCORES_PER_CHUNK = 2**16  # Groups are processed in chunks of about this size, which fit the CPU cache.
MIN_ROWS_PER_THREAD = 2**17
INITIAL_DISTINCT_CAPACITY = 2**12


def factorize_ids(ids: Array) -> tuple[Array, Array]:
    """Return the distinct int64 `ids` in first-seen order, and each row's index among them."""
    from streammetrics.results import group_kernels

    codes: Array = np.empty(len(ids), get_index_dtype(len(ids)))
    capacity = INITIAL_DISTINCT_CAPACITY
    while True:
        slots, distinct_ids = np.full(4 * capacity, -1, codes.dtype), np.empty(2 * capacity, np.int64)
        if (distinct_count := group_kernels.assign_codes(ids, slots, distinct_ids, codes)) >= 0:
            return distinct_ids[:distinct_count], codes
        capacity *= 4


def sort_rows_by_group(tables: Sequence[Array], codes: Array, sorted_codes: Array) -> tuple[tuple[Array, ...], Array]:
    """Sort `tables` so that their rows' `codes`, which are overwritten, are in the order `sorted_codes`.

    Returns the sorted tables, and the offsets that delimit the rows of each code.
    """
    from streammetrics.results import group_kernels

    next_indices = np.zeros(len(sorted_codes), codes.dtype)
    group_kernels.count_codes(codes, next_indices)
    offsets = np.r_[0, next_indices[sorted_codes].cumsum(dtype=np.int64)]
    next_indices[sorted_codes] = offsets[:-1]
    group_kernels.assign_sorted_indices(codes, next_indices)
    sorted_tables = tuple(np.empty(table.shape, table.dtype) for table in tables)

    def scatter_rows(table_index: int) -> None:
        table, sorted_table = tables[table_index], sorted_tables[table_index]
        if table.shape[1] == 1:
            group_kernels.scatter_values(table.ravel(), codes, sorted_table.ravel())
        elif table.shape[1]:
            sorted_table[codes] = table

    _run_tasks(scatter_rows, len(tables), len(codes))
    return sorted_tables, offsets


def _run_tasks(run_task: Callable[[int], None], task_count: int, row_count: int) -> None:
    """Call `run_task` with each task index, on as many threads as torch uses. The kernels release the GIL."""
    thread_count = min(torch.get_num_threads(), task_count, row_count // MIN_ROWS_PER_THREAD)
    if thread_count > 1 and threading.main_thread().is_alive():  # No thread can start during interpreter shutdown.
        with ThreadPoolExecutor(thread_count) as executor:
            list(executor.map(run_task, range(task_count)))
    else:
        list(map(run_task, range(task_count)))


def get_index_dtype(row_count: int) -> type:
    return np.int32 if row_count < 2**31 else np.int64


class CurvesByGroup(Sequence[CurvesResult]):
    """Each group's result, which is created on access. `offsets` delimits the groups in the rows of `overall`."""

    def __init__(self, overall: CurvesResult, offsets: Array) -> None:
        self.overall, self.offsets, self.header = overall, offsets, overall._header.copy()
        get_invalid_counts(self.header)[:] = 0  # Only `overall` counts invalid samples.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, group_index: int) -> CurvesResult:  # type: ignore[override]
        return self._select_rows(self.offsets[group_index], self.offsets[group_index + 1])

    def _select_rows(self, start: int, end: int) -> CurvesResult:
        tables = tuple(table[start:end] for table in self.overall._stored_rows)
        return CurvesResult(self.overall._schema, self.header, self.overall._body, tables)

    @cached_property
    def stacked(self) -> CurvesResult:
        """A result whose `n`, `auroc` and `average_precision` have a leading axis of groups."""
        return _StackedCurvesResult(self)

    def compute_areas(self, columns: list[int], max_fpr: float) -> tuple[Array, Array]:
        """Return each group's `Steps.compute_areas` of the pooled `columns` along a last axis, and its positives."""
        areas, support, offsets = np.empty((2, 3, len(self))), np.empty(len(self)), self.offsets
        is_large = np.diff(offsets) * len(columns) > MAX_SMALL_GROUP_SCORES
        # A large group is a chunk by itself.
        is_chunk_start = is_large | np.r_[True, is_large[:-1]][: len(self)]
        is_chunk_start[1:] |= np.diff(offsets[:-1] * len(columns) // MAX_SCORES_PER_CHUNK) > 0
        chunk_starts = [*np.flatnonzero(is_chunk_start).tolist(), len(self)]

        def compute_chunk_areas(chunk_index: int) -> None:
            first_group, end_group = chunk_starts[chunk_index : chunk_index + 2]
            chunk, groups = self._select_rows(offsets[first_group], offsets[end_group]), slice(first_group, end_group)
            if is_large[first_group]:
                steps = chunk._compute_host_steps(*columns)
                areas[..., first_group] = steps.compute_areas(bool(self.header[WEIGHTED_FLAG]), max_fpr)
                support[first_group] = steps.positive_counts.sum()
            else:
                sample_offsets = (offsets[first_group : end_group + 1] - offsets[first_group]) * len(columns)
                areas[..., groups], support[groups] = _compute_small_group_areas(
                    *chunk._pool_rows(columns), sample_offsets, max_fpr
                )

        _run_tasks(compute_chunk_areas, len(chunk_starts) - 1, offsets[-1])
        return areas, support


def _compute_small_group_areas(
    scores: Array, truth: Array, weights: Array | None, offsets: Array, max_fpr: float
) -> tuple[Array, Array]:
    from streammetrics.results import group_kernels, ranking

    is_weighted, group_count = weights is not None, len(offsets) - 1
    positive_counts, negative_counts = np.zeros((2, len(scores)), np.float64 if is_weighted else np.int32)
    end_offsets, areas = np.empty(group_count, np.int64), np.empty((2, 3, group_count))
    scratch_length = MAX_SMALL_GROUP_SCORES + group_kernels.BLOCK_SIZE
    weights = None if weights is None else np.where(truth >= 0, weights, 0)  # An excluded sample's may be NaN.
    group_kernels.count_steps(
        np.ascontiguousarray(scores),
        np.ascontiguousarray(truth),
        weights,
        offsets,
        np.empty(scratch_length, scores.dtype),
        np.empty(scratch_length, np.int32),
        positive_counts,
        negative_counts,
        end_offsets,
    )
    ranking.compute_areas(positive_counts, negative_counts, end_offsets, None, is_weighted, max_fpr, areas)
    positive_weights = truth == 1 if weights is None else np.where(truth == 1, weights, 0)
    return areas, np.add.reduceat(positive_weights, offsets[:-1], dtype=positive_counts.dtype)


class _StackedCurvesResult(CurvesResult):
    """Adds an axis of groups to the areas, so that `CurvesResult` parses the arguments and averages the classes."""

    _groups: CurvesByGroup

    def __init__(self, groups: CurvesByGroup) -> None:
        overall = groups.overall
        super().__init__(overall._schema, groups.header, overall._body, overall._stored_rows)
        self._set_attributes(_groups=CurvesByGroup(overall, groups.offsets))  # avoids a reference cycle

    @cached_property
    def n(self) -> Any:
        (_, truth, weight), groups = self._stored_rows, self._groups
        if not weight.shape[1] and truth.min(initial=0) >= 0:
            return np.diff(groups.offsets)
        row_weights = np.where(truth >= 0, weight, 0).max(1) if weight.shape[1] else (truth >= 0).any(1)
        return np.add.reduceat(row_weights, groups.offsets[:-1])

    def _compute_column_areas(self, max_fpr: float) -> tuple[Array, Array]:
        columns = (self._groups.compute_areas([column], max_fpr) for column in range(self._column_count))
        areas, support = zip(*columns, strict=True)
        return np.stack(areas, -1), np.stack(support, -1)

    def _compute_pooled_areas(self, labels: LabelSelection, max_fpr: float) -> Array:
        return self._groups.compute_areas(self._select_pooled_columns(labels), max_fpr)[0]
