"""Paired comparison of two models on the same samples."""

from typing import Any, TypeVar

from streammetrics.core.accumulator import Accumulator
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.definitions.curves import CurvesDefinition
from streammetrics.definitions.paired import PairedClassifierDefinition
from streammetrics.definitions.paired_cases import PairedClassifierCasesDefinition, PairedSpanCasesDefinition
from streammetrics.definitions.paired_curves import PairedCurvesDefinition
from streammetrics.definitions.per_case import ClassifierPerCaseDefinition, SpanPerCaseDefinition
from streammetrics.results.paired import Difference as Difference
from streammetrics.results.paired import ModelResult
from streammetrics.results.paired import PairedResult as PairedResult

R = TypeVar("R", bound=ModelResult, covariant=True)

PAIRED_DEFINITION_CLASSES: dict[type, Any] = {
    ClassifierDefinition: PairedClassifierDefinition,
    CurvesDefinition: PairedCurvesDefinition,
    ClassifierPerCaseDefinition: PairedClassifierCasesDefinition,
    SpanPerCaseDefinition: PairedSpanCasesDefinition,
}


class Paired(Accumulator[PairedResult[R]]):
    """Counts two models on the same samples, to give the difference between them an interval and a p-value.

    A sample that is invalid for one model is excluded for both.

    Args:
        accumulator: A `Binary`, `Multiclass` or `Multilabel`, one of their curves, or a `PerCase`. Its settings are
            taken, and its counts are not. Its `max_bytes` applies to each model, and a batch that would exceed it is
            rejected: paired curves are never binned.

    >>> import streammetrics as sm
    >>> paired = Paired(sm.Binary())
    >>> paired.update([1, 0, 0, 0], [1, 1, 1, 0], [1, 1, 1, 1])
    >>> paired.compute().difference("recall").value
    0.5
    >>> paired = Paired(sm.BinaryCurves())
    >>> paired.update([0.2, 0.45, 0.6, 0.65], [0.1, 0.7, 0.3, 0.9], [0, 1, 0, 1])
    >>> paired.compute().difference("auroc").value
    0.25
    """

    def __init__(self, accumulator: Accumulator[R]) -> None:
        definition = getattr(accumulator, "_definition", None)
        for inner_class, paired_class in PAIRED_DEFINITION_CLASSES.items():
            if isinstance(definition, inner_class):
                self._init_wrapper(paired_class(definition), accumulator)
                return
        if definition and definition.settings.values["kind"] == "Multilabel":
            raise ValueError('Paired takes a Multilabel only without top_k and with targets="indicators".')
        raise ValueError(
            "Paired wraps a Binary, Multiclass or Multilabel, one of their curves, or a PerCase, not a "
            f"{type(accumulator).__name__}. Grouped and Window go outside it, and Spans goes inside a PerCase."
        )

    def update(self, preds_a: Any, preds_b: Any, target: Any, *, weight: Any = None, ids: Any = None) -> None:  # type: ignore[override]
        """Counts both models' predictions for one batch. Each is read as the wrapped accumulator would read it.

        Args:
            weight: As the wrapped accumulator takes it. Only `PerCase` can give a `difference` with weights.
            ids: The case of each row, as `PerCase` takes it. Other accumulators take none.

        Raises:
            ValueError: If the batch is invalid or would exceed `max_bytes`. The state is unchanged.
        """
        self._submit_update((preds_a, preds_b, target), {"weight": weight, "ids": ids})
