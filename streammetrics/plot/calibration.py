"""The reliability diagram: confidence against accuracy."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streammetrics.plot import drawing
from streammetrics.results.calibration import CalibrationResult

if TYPE_CHECKING:
    from matplotlib.axes import Axes

DIAGONAL_GID = "streammetrics diagonal"
MIN_MARKER_AREA, TOTAL_MARKER_AREA = 6, 900  # areas in square points


def reliability(result: CalibrationResult, *, name: str | None = None, ax: Axes | None = None) -> Axes:
    """Draws each bin's frequency against its confidence. A calibrated model lies on the diagonal.

    A dot's area grows with its fraction of the samples, so a small dot far from the diagonal matters little.

    Args:
        result: What `BinaryCalibration` or `MulticlassCalibration` computed.
        name: The model's name in the legend, to tell several apart on one axes.
        ax: The axes to draw on and return; a new figure's by default.
    """
    if not isinstance(result, CalibrationResult):
        raise ValueError(
            f"This plot takes what BinaryCalibration or MulticlassCalibration computed, not a {type(result).__name__}."
        )
    x_label, y_label = ("predicted probability", "share of positives") if result._binary else ("confidence", "accuracy")
    ax = drawing.prepare_axes(ax, (5.5, 5), xlabel=x_label, ylabel=y_label, xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    if not any(line.get_gid() == DIAGONAL_GID for line in ax.lines):
        ax.plot([0, 1], [0, 1], ":", color="0.6", linewidth=0.8, gid=DIAGONAL_GID)
    bins = result.reliability()
    label = drawing.format_legend_label(name, f"ECE {result.ece():.3f}" if result.n else "no samples")
    [line] = ax.plot(bins.confidence, bins.frequency, linewidth=1, label=label)
    marker_areas = MIN_MARKER_AREA + TOTAL_MARKER_AREA * bins.support / (result.n or 1)
    ax.scatter(
        bins.confidence, bins.frequency, marker_areas, color=line.get_color(), alpha=0.7, linewidths=0, clip_on=False
    )
    drawing.draw_legend(ax, loc="upper left")
    return ax
