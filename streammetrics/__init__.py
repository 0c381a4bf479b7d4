"""Streaming classification metrics: count once, read anything."""

from typing import TYPE_CHECKING, NoReturn

from streammetrics import plot
from streammetrics.calibration import BinaryCalibration, MulticlassCalibration
from streammetrics.classification import Binary, Multiclass, Multilabel
from streammetrics.collection import Collection
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.loaders.evaluation_sampler import EvaluationBatchSampler
from streammetrics.curves import BinaryCurves, CurvesResult, MulticlassCurves, MultilabelCurves
from streammetrics.grouped import Grouped
from streammetrics.inputs.errors import InvalidSamplesError
from streammetrics.paired import Paired
from streammetrics.per_case import PerCase
from streammetrics.results import legacy_modules as _legacy_modules  # noqa: F401  (old pickles need its modules)
from streammetrics.results.calibration import CalibrationResult
from streammetrics.results.classification import BinaryResult, MultilabelResult, Result
from streammetrics.results.collection import CollectionResult
from streammetrics.results.grouped import GroupedResult
from streammetrics.results.mean import MeanResult
from streammetrics.results.paired import Difference, PairedResult
from streammetrics.results.per_case import PerCaseResult
from streammetrics.results.spans import SpanResult
from streammetrics.spans import Spans
from streammetrics.sums import Mean, Sums
from streammetrics.window import Window

__version__ = "0.2.0"
__all__ = [
    "Accumulator",
    "Binary",
    "BinaryCalibration",
    "BinaryCurves",
    "BinaryResult",
    "CalibrationResult",
    "Collection",
    "CollectionResult",
    "CurvesResult",
    "Difference",
    "EvaluationBatchSampler",
    "Grouped",
    "GroupedResult",
    "InvalidSamplesError",
    "Mean",
    "MeanResult",
    "Multiclass",
    "MulticlassCalibration",
    "MulticlassCurves",
    "Multilabel",
    "MultilabelCurves",
    "MultilabelResult",
    "Paired",
    "PairedResult",
    "PerCase",
    "PerCaseResult",
    "Result",
    "SpanResult",
    "Spans",
    "Sums",
    "Window",
    "plot",
]


def _raise_missing_attribute(name: str) -> NoReturn:
    suffixes = ("Accuracy", "Precision", "Recall", "Score", "Matrix", "AUROC", "Metric", "Collection", "functional")
    hint = " Use Binary, Multiclass or Multilabel, whose result has every score, or streammetrics.compat."
    raise AttributeError(f"module 'streammetrics' has no attribute {name!r}.{hint if name.endswith(suffixes) else ''}")


if not TYPE_CHECKING:  # or type checkers would accept any name
    __getattr__ = _raise_missing_attribute
