"""Precision-recall and ROC curves: exact while the scores fit in memory, and bounded after."""

from streammetrics.curves.accumulators import BinaryCurves, MulticlassCurves, MultilabelCurves
from streammetrics.results.curves import CurvesResult

__all__ = ["BinaryCurves", "CurvesResult", "MulticlassCurves", "MultilabelCurves"]
