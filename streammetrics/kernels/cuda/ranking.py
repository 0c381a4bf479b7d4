"""The Triton kernels for the areas of unweighted curves. Only the positives are sorted.

Each negative is then searched for among its column's positives. All sums are integers, so they repeat exactly.
"""

# Triton reads annotations as argument types, so only constants can have them.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from streammetrics.kernels import ranking
from streammetrics.kernels.cuda.compiling import to_constexpr
from streammetrics.kernels.cuda.counting import add_atomically
from streammetrics.kernels.cuda.launching import make_plain_call
from streammetrics.kernels.cuda.plans import MAX_PROGRAMS

AP_NUMERATOR, AP_DENOMINATOR = tl.constexpr(ranking.AP_NUMERATOR), tl.constexpr(ranking.AP_DENOMINATOR)
ROC_NUMERATOR, ROC_DENOMINATOR = tl.constexpr(ranking.ROC_NUMERATOR), tl.constexpr(ranking.ROC_DENOMINATOR)
POSITIVES, NEGATIVES, USED_SLOTS = (tl.constexpr(ranking.POSITIVES + row) for row in range(3))
TABLE_ROW_COUNT = USED_SLOTS.value + 1
SCORES_PER_TILE, MAX_TILE_COLUMNS, POSITIVES_PER_CHUNK = 1024, 64, tl.constexpr(512)
# A counter holds the negative count in its low 32 bits, and the tie count in its high 32 bits.
TIE_INCREMENT = tl.constexpr(2**32)
MAX_EXACT_INTEGER = tl.constexpr(2**53)  # in float64
# Above this, it is faster to synchronize for the positive count and sort only the positives.
MAX_SCORES_TO_SORT_ALL = 2**18


class Tile(NamedTuple):
    row_count: int
    column_count: int


def sum_areas(scores: Tensor, truth: Tensor, weight: Tensor | None, max_fpr: float, may_wait: bool) -> Tensor:
    """Like the portable implementation, but synchronizes once for a large table if `may_wait` is true."""
    (row_count, column_count), device = scores.shape, scores.device
    if weight is not None or max_fpr < 1 or row_count >= 2**31:
        return ranking.sum_areas(scores, truth, weight, max_fpr, may_wait)

    def launch_kernel(kernel: Any, program_count: int, *arguments: Any) -> None:
        function, *all_arguments = make_plain_call(kernel, program_count, device, *arguments)
        function(*all_arguments)

    tile_width = min(1 << (column_count - 1).bit_length(), MAX_TILE_COLUMNS)
    tile = Tile(SCORES_PER_TILE // tile_width, tile_width)
    tile_count = math.ceil(row_count / tile.row_count) * math.ceil(column_count / tile_width)
    input_arguments, constants = (scores.contiguous(), truth.contiguous(), row_count, column_count), to_constexpr(tile)
    table, capacity = torch.zeros(TABLE_ROW_COUNT, column_count, dtype=torch.int64, device=device), row_count
    if may_wait and scores.numel() > MAX_SCORES_TO_SORT_ALL:
        launch_kernel(collect_positives, tile_count, *input_arguments, table, None, 0, constants)
        capacity = max(int(table[USED_SLOTS.value].max()), 1)
        table.zero_()
    positives = scores.new_full((column_count, capacity), math.inf)
    launch_kernel(collect_positives, tile_count, *input_arguments, table, positives, capacity, constants)
    positives, counters = positives.sort().values, table.new_zeros(column_count * capacity)
    launch_kernel(rank_negatives, tile_count, *input_arguments, table, positives, capacity, counters, constants)
    chunk_count = column_count * math.ceil(capacity / POSITIVES_PER_CHUNK.value)
    launch_kernel(
        sum_steps, min(chunk_count, MAX_PROGRAMS), table, positives, capacity, counters.cumsum_(0), column_count
    )
    return table[: ranking.AREA_ROW_COUNT]


@triton.jit
def _load_tile(scores, truth, row_count, column_count, tile_index, tile):
    """Return the scores, labels and column indices of tile `tile_index`. Out-of-bounds labels are -1."""
    tiles_per_row = tl.cdiv(column_count, tile.column_count)
    rows = tile_index // tiles_per_row * tile.row_count + tl.arange(0, tile.row_count)[:, None]
    columns = tile_index % tiles_per_row * tile.column_count + tl.arange(0, tile.column_count)[None, :]
    offsets, mask = rows * column_count + columns, (rows < row_count) & (columns < column_count)
    return tl.load(scores + offsets, mask, 0), tl.load(truth + offsets, mask, -1), columns


@triton.jit
def collect_positives(scores, truth, row_count, column_count, table, positives, capacity, tile):
    """Counts each column's positives, and copies their scores in any order to its row of `positives`, if given."""
    tile_index = tl.program_id(0).to(tl.int64)
    while tile_index < tl.cdiv(row_count, tile.row_count) * tl.cdiv(column_count, tile.column_count):
        values, labels, columns = _load_tile(scores, truth, row_count, column_count, tile_index, tile)
        is_positive = (labels == 1).to(tl.int32)
        counts = tl.sum(is_positive, 0)[None, :].to(tl.int64)
        first_slot = tl.atomic_add(table + USED_SLOTS * column_count + columns, counts, counts > 0, sem="relaxed")
        if positives is not None:
            tl.store(positives + columns * capacity + first_slot + tl.cumsum(is_positive, 0) - 1, values, labels == 1)
        tile_index += tl.num_programs(0)


@triton.jit
def _search_sorted(sorted_values, length, values, mask, INCLUSIVE: tl.constexpr):
    """How many of the `length` sorted values are below each value, or with `INCLUSIVE`, at most equal to it."""
    index, remaining = tl.zeros(values.shape, tl.int32), length.to(tl.int32) + 1
    while remaining > 1:
        half_length = remaining // 2
        probe = tl.load(sorted_values + index + (half_length - 1), mask, 0)
        index += tl.where(probe <= values if INCLUSIVE else probe < values, half_length, 0)
        remaining -= half_length
    return index


@triton.jit
def rank_negatives(scores, truth, row_count, column_count, table, positives, capacity, counters, tile):
    """Count each negative at the index of the last sorted positive whose score is at most the negative's."""
    tile_index = tl.program_id(0).to(tl.int64)
    while tile_index < tl.cdiv(row_count, tile.row_count) * tl.cdiv(column_count, tile.column_count):
        values, labels, columns = _load_tile(scores, truth, row_count, column_count, tile_index, tile)
        add_atomically(table, NEGATIVES * column_count + columns, tl.sum((labels == 0).to(tl.int32), 0)[None, :])
        positive_count = tl.load(table + USED_SLOTS * column_count + columns, columns < column_count, 0)
        column_positives = positives + columns * capacity
        reaches_any = (
            (labels == 0) & (positive_count > 0) & (values >= tl.load(column_positives, positive_count > 0, 0))
        )
        last_index = (
            tl.minimum(_search_sorted(column_positives, capacity, values, reaches_any, True), positive_count) - 1
        )
        increments = tl.where(tl.load(column_positives + last_index, reaches_any, 0) == values, TIE_INCREMENT + 1, 1)
        add_atomically(counters, columns * capacity + last_index, tl.where(reaches_any, increments, 0))
        tile_index += tl.num_programs(0)


@triton.jit
def sum_steps(table, positives, capacity, cumulative, column_count):
    """Adds each run of equal positives to its column's areas. `cumulative` has the running sum of all the counters."""
    chunks_in_column, chunk_index = tl.cdiv(capacity, POSITIVES_PER_CHUNK), tl.program_id(0).to(tl.int64)
    while chunk_index < column_count * chunks_in_column:
        column, chunk_start = chunk_index // chunks_in_column, chunk_index % chunks_in_column * POSITIVES_PER_CHUNK
        positive_count, column_sums = tl.load(table + USED_SLOTS * column_count + column), table + column
        if chunk_start < positive_count:
            index, column_positives = chunk_start + tl.arange(0, POSITIVES_PER_CHUNK), positives + column * capacity
            values = tl.load(column_positives + index, index < positive_count, 0)
            next_values = tl.load(column_positives + index + 1, index + 1 < positive_count, float("nan"))
            is_last = (index < positive_count) & (next_values != values)
            run_start = _search_sorted(column_positives, positive_count, values, is_last, False)
            run_length, tp = tl.where(is_last, index + 1 - run_start, 0), (positive_count - run_start).to(tl.float64)

            offset = column * capacity + index
            previous_sum = tl.load(cumulative + offset - 1, is_last & (offset > 0), 0)
            tie_count = (tl.load(cumulative + offset, is_last, 0) - previous_sum) >> 32
            fp = (tl.load(cumulative + (column + 1) * capacity - 1) - previous_sum) & (TIE_INCREMENT - 1)
            precision = tl.where(is_last, tp, 0) / tl.where(is_last, tp + fp.to(tl.float64), 1)
            unit_count = MAX_EXACT_INTEGER // positive_count  # in a precision of 1
            # A tie subtracts 1 of the 2.
            pair_count = 2 * positive_count * tl.load(column_sums + NEGATIVES * column_count)
            ap = tl.sum(run_length.to(tl.float64) * precision) * unit_count.to(tl.float64) + 0.5
            add_atomically(column_sums, AP_NUMERATOR * column_count, ap.to(tl.int64))
            roc = tl.where(chunk_start == 0, pair_count, 0) - tl.sum(run_length * (2 * fp - tie_count))
            add_atomically(column_sums, ROC_NUMERATOR * column_count, roc)
            tl.store(column_sums + AP_DENOMINATOR * column_count, positive_count * unit_count, chunk_start == 0)
            tl.store(column_sums + ROC_DENOMINATOR * column_count, pair_count, chunk_start == 0)
            tl.store(column_sums + POSITIVES * column_count, positive_count, chunk_start == 0)
        chunk_index += tl.num_programs(0)
