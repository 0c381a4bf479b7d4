"""Precision@k and recall@k: the layout of their sums over rows, which end a body of counters, and their means."""

from typing import NamedTuple

import numpy as np

from streammetrics.kernels.counter_view import Values
from streammetrics.kernels.devices import convert_dtype
from streammetrics.kernels.label_lists import RankedRows
from streammetrics.results.formulas import Ratio, get_array_namespace
from streammetrics.results.per_sample import FIXED_POINT_SCALE

SCORE_NAMES = ("precision_at", "recall_at")


def get_counter_count(top_k: tuple[int, ...]) -> int:
    return 3 * len(top_k) + 2 if top_k else 0


def sum_ranked_rows(rows: RankedRows) -> Values:
    """Return the increments of the counters, as an array or a tensor like those of `rows`.

    For each k they hold the hit count, and the recall as two fixed-point integers, which makes its sum independent of
    row order. The counts of all rows and of rows with a label follow.
    """
    hit_counts, label_counts = rows.hit_counts, rows.label_counts[:, None]
    scaled_hits, divisors = hit_counts * FIXED_POINT_SCALE, label_counts.clip(1)
    recall_parts = scaled_hits // divisors, scaled_hits % divisors * FIXED_POINT_SCALE // divisors
    row_terms = hit_counts, *recall_parts, label_counts >= 0, label_counts > 0
    table = get_array_namespace(hit_counts).concatenate([convert_dtype(term, "int64") for term in row_terms], 1)
    return np.dot(rows.weights, table) if isinstance(table, np.ndarray) else (table * rows.weights[:, None]).sum(0)


class TopKRatios(NamedTuple):
    """The sum of the rows' scores and the row count, for one k."""

    precision: Ratio
    recall: Ratio

    @classmethod
    def from_body(cls, body: Values, top_k: tuple[int, ...], k: int) -> "TopKRatios":
        if isinstance(k, bool) or k not in top_k:
            raise ValueError(
                f"k is {k!r}, but the counted values are top_k={list(top_k)}. Use Multilabel(..., top_k=[{k!r}])."
            )
        sums, k_index = body[..., -get_counter_count(top_k) :], top_k.index(k)
        hit_count, high_part, low_part = (sums[..., part * len(top_k) + k_index] for part in range(3))
        recall_sum = (high_part + low_part / FIXED_POINT_SCALE) / FIXED_POINT_SCALE
        return cls(Ratio(hit_count / k, sums[..., -2]), Ratio(recall_sum, sums[..., -1]))
