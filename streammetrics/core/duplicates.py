"""A significance test that separates ranks given the same data from ranks whose counts are equal by chance."""

import math
from typing import Any

import numpy as np

from streammetrics.core.definition import MetricDefinition
from streammetrics.core.state import State, StoreSnapshot, compute_checksum
from streammetrics.kernels.counter_view import CounterView, get_body
from streammetrics.kernels.devices import to_host_array
from streammetrics.kernels.spec import Array
from streammetrics.results.formulas import Counts

SAME_DATA_MESSAGE = (
    "Ranks {ranks} hold exactly the same counts, so the total seems to count each sample {rank_count} times, which "
    "makes intervals too narrow. If the batches were gathered, as by gather_for_metrics, or every rank read all the "
    "data, call compute(sync=False). Under tensor parallelism, call set_process_group with the data-parallel ranks."
)
FINGERPRINT_MANTISSA_BITS = 30  # The order of a GPU's atomic additions changes the last bits of a float64 sum.
MAX_SIGNIFICANCE = 1000.0
MAX_CHECKED_ROWS, MAX_CHECKED_DEVICE_ROWS = 4096, 64
MIN_DISTINCT_VALUES = 16  # Different data does not give this many distinct values that all match.
# Significance levels. Equal class sizes on every rank are additional evidence, unless the classes are balanced.
SIGNIFICANCE_LEVEL, BALANCED_SIGNIFICANCE_LEVEL = 1e-2, 1e-3


def compute_fingerprint(state: State) -> int:
    """Return a positive checksum of `state`, or 0 if it is empty."""
    if not any(get_body(snapshot.counts).any() or (snapshot.tables and len(snapshot.tables[0])) for snapshot in state):
        return 0
    arrays = (array for snapshot in state for array in (_round_floats(snapshot.counts), *_get_first_rows(snapshot)))
    return 1 + compute_checksum(arrays, sum(snapshot.layout.row_count for snapshot in state) % 2**32)


def _round_floats(counts: Array) -> Array:
    if counts.dtype.kind != "f":
        return counts
    mantissas, exponents = np.frexp(counts)
    rounded: Array = np.ldexp(np.rint(mantissas * 2**FINGERPRINT_MANTISSA_BITS), exponents)
    return rounded


def _get_first_rows(snapshot: StoreSnapshot) -> list[Array]:
    """Return the first rows of each table, and fewer if they must be copied from a device."""
    return [
        table[:MAX_CHECKED_ROWS] if isinstance(table, np.ndarray) else to_host_array(table[:MAX_CHECKED_DEVICE_ROWS])
        for table in snapshot.tables
    ]


def compute_significance(definition: MetricDefinition[Any], state: State) -> float:
    """Return log P(a rank with different data has this `state`), divided by the log of the significance level.

    Above 1, equal counts on two ranks are significant. The values of independent comparisons add.
    """
    score_tables = [table for snapshot in state for table in _get_first_rows(snapshot) if table.dtype.kind == "f"]
    if any(len(np.unique(table)) >= MIN_DISTINCT_VALUES for table in score_tables):
        return MAX_SIGNIFICANCE
    if (counts := _get_class_counts(definition, state)) is None:
        return MAX_SIGNIFICANCE * any(
            len(np.unique(get_body(snapshot.counts))) >= MIN_DISTINCT_VALUES for snapshot in state
        )

    # A class's TP is binomial, and two samples of it are equal with probability about 1 / sqrt(4 pi variance).
    # A class with recall 0 or 1 has no variance, so perfect and constant models give no evidence.
    true_positives, false_negatives = (np.ravel(class_counts).astype(float) for class_counts in counts)
    support = true_positives + false_negatives
    variance = true_positives * false_negatives / np.maximum(support, 1)
    log_probability = -float(np.log(np.maximum(4 * math.pi * variance, 1)).sum()) / 2
    is_balanced = len(np.unique(support[support > 0])) == 1
    return log_probability / math.log(BALANCED_SIGNIFICANCE_LEVEL if is_balanced else SIGNIFICANCE_LEVEL)


def is_duplicate_data_likely(significance: float, equal_rank_count: int, world_size: int) -> bool:
    """Whether `equal_rank_count` equal ranks are significant, corrected for the number of such subsets."""
    correction = math.log(math.comb(world_size, equal_rank_count)) / -math.log(SIGNIFICANCE_LEVEL)
    return significance * (equal_rank_count - 1) > 1 + correction


def _get_class_counts(definition: MetricDefinition[Any], state: State) -> tuple[Any, Any] | None:
    """Return each class's TP and FN, or None if `definition` has none. A negative class counts as a class."""
    result = definition.compute_result(state)
    for attribute_name in ("overall", "a", "pooled"):  # of Grouped, Paired and PerCase results
        result = getattr(result, attribute_name, result)
    counters = getattr(result, "_counters", result)  # A compat definition returns the counters themselves.
    if not isinstance(counters, CounterView):
        return None
    counts = Counts.from_matrix(counters.matrix) if counters.spec.matrix else Counts.from_counters(counters)
    return counts.tp, counts.fn
