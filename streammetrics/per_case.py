"""Scores of each image, patient or sentence."""

from typing import Any, TypeVar

from streammetrics.core.accumulator import Accumulator, get_definition
from streammetrics.definitions.per_case import MAX_BYTES, make_per_case_definition
from streammetrics.results.classification import ClassScores
from streammetrics.results.per_case import PerCaseResult

R = TypeVar("R", bound=ClassScores, covariant=True)


class PerCase(Accumulator[PerCaseResult[R]]):
    """Keeps each row's counts, to score every case on its own: Dice per patient, or F1 per sentence.

    A row is one item along the first axis, or of a list of masks that differ in size. Rows with the same id are
    one case. The result has means over the cases, `table()`, `worst()`, intervals that resample whole cases, and
    the ordinary result as `pooled`.

    Args:
        accumulator: A `Binary`, `Multiclass`, `Multilabel` or `Spans`. Its settings are taken, and its counts are not.
        max_bytes: The maximum memory for the rows that this process counts. A batch that would exceed it is rejected.

    >>> import streammetrics as sm
    >>> dice = PerCase(sm.Multiclass(["background", "liver"]))
    >>> dice.update([[0, 1, 1, 0], [1, 1, 1, 1]], [[0, 1, 1, 0], [0, 0, 0, 1]], ids=["ada", "bo"])
    >>> result = dice.compute()
    >>> result.f1(labels=["liver"]), result.worst(1, labels=["liver"])
    (0.7, [('bo', 0.4)])
    """

    def __init__(self, accumulator: Accumulator[R], *, max_bytes: int = MAX_BYTES) -> None:
        self._init_wrapper(make_per_case_definition(get_definition(accumulator, "PerCase"), max_bytes), accumulator)

    def update(self, preds: Any, target: Any, *, weight: Any = None, ids: Any = None) -> None:
        """Counts a batch, given as the wrapped accumulator takes it. It does not wait for a GPU.

        Args:
            weight: One for the batch or for each row weights a case in the means, and a case of several rows takes
                their maximum. One for each sample weights the samples within their case.
            ids: An integer or a string for each row, or one for the whole batch. Rows with the same id, in any batch
                or on any rank, are one case. Without ids, each row is a case identified by its index.

        Raises:
            ValueError: If the batch is invalid or would exceed `max_bytes`. The state is unchanged.
        """
        self._submit_update((preds, target), {"weight": weight, "ids": ids})
