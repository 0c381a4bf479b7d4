"""Plots of results. Each takes `ax=` and returns the axes. They need the `plot` extra."""

from streammetrics.plot.calibration import reliability
from streammetrics.plot.classes import confusion_matrix, per_class
from streammetrics.plot.curves import pr_curve, roc_curve, thresholds

__all__ = ["confusion_matrix", "per_class", "pr_curve", "reliability", "roc_curve", "thresholds"]
