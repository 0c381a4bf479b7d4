"""Plots of scores over all thresholds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.classes import Name
from streammetrics.kernels.spec import Array
from streammetrics.plot import drawing
from streammetrics.results import formulas
from streammetrics.results.classification import LabelSelection
from streammetrics.results.curves import CurvesResult
from streammetrics.results.report import format_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_AXIS_PIXELS = 2000  # Downsampled lines are pixel-accurate on axes up to this size.
COLOR_CYCLE_LENGTH = 10  # the length of Matplotlib's default color cycle
LABELED_WORST_COUNT = 5
MAX_INSIDE_LEGEND_CHARACTERS = 200  # A larger legend would cover the curves.
LEGEND_ROW_INCHES = 0.18
GUIDE_GID, CURVE_GID = "streammetrics guide", "streammetrics curve"


def _downsample_line(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the points at which a line enters or leaves a pixel. `x` is sorted, and `y` is in [0, 1]."""
    is_finite = np.isfinite(x)
    x, y = x[is_finite], y[is_finite]
    if len(x) <= 2:
        return x, y
    x_range = x[-1] - x[0] or 1
    pixel_x, pixel_y = np.rint((x - x[0]) / x_range * MAX_AXIS_PIXELS), np.rint(y * MAX_AXIS_PIXELS)
    changes_pixel = (pixel_x[1:] != pixel_x[:-1]) | (pixel_y[1:] != pixel_y[:-1])
    keep_mask = np.r_[True, changes_pixel] | np.r_[changes_pixel, True]
    return x[keep_mask], y[keep_mask]


def _get_next_line_style(ax: Axes) -> str:
    """Return the next curve's line style, which changes each time that the color cycle repeats."""
    styles = ["-", "--", "-."]
    curve_count = sum(line.get_gid() == CURVE_GID for line in ax.lines)
    return styles[curve_count // COLOR_CYCLE_LENGTH % len(styles)]


def _has_guides(ax: Axes) -> bool:
    return any(line.get_gid() == GUIDE_GID for line in ax.lines)


def _draw_guide(ax: Axes, x: Any, y: Any) -> None:
    ax.plot(x, y, ":", color="0.6", linewidth=0.8, gid=GUIDE_GID)


class _CurveSelection(NamedTuple):
    """The columns of a result to draw, and their legend labels."""

    legend_labels: dict[int, str]  # by column index
    unlabeled_columns: list[int]
    undefined_count: int  # the number of columns with no curve
    model_name: str | None

    @classmethod
    def from_result(
        cls, result: CurvesResult, labels: LabelSelection, areas: Any, score_name: str, model_name: str | None
    ) -> _CurveSelection:
        areas, selected_columns = np.atleast_1d(areas), result._select_columns(labels)
        defined_columns = [column for column in selected_columns if not np.isnan(areas[column])]
        labeled_columns = (
            defined_columns
            if len(defined_columns) <= COLOR_CYCLE_LENGTH
            else sorted(defined_columns, key=areas.__getitem__)[:LABELED_WORST_COUNT]
        )
        legend_labels = {}
        for column in labeled_columns:
            area_text = f"({score_name} {areas[column]:.3f})"
            if result._schema.columns or model_name is None:
                legend_labels[column] = drawing.format_legend_label(
                    model_name, f"{format_name(result._column_names[column])} {area_text}"
                )
            else:
                legend_labels[column] = drawing.format_legend_label(None, f"{format_name(model_name)} {area_text}")
        return cls(
            legend_labels,
            [column for column in defined_columns if column not in legend_labels],
            len(selected_columns) - len(defined_columns),
            model_name,
        )

    @property
    def figure_size(self) -> tuple[float, float]:
        """The figure size in inches, with space for a large legend below the axes."""
        entries = self.legend_labels.values()
        has_outside_legend = self.unlabeled_columns or sum(map(len, entries)) > MAX_INSIDE_LEGEND_CHARACTERS
        return (6, 5.3 + LEGEND_ROW_INCHES * len(entries)) if has_outside_legend else (6, 5)

    def get_line_style(self, ax: Axes, column: int) -> dict[str, Any]:
        if column in self.legend_labels:
            return {
                "label": self.legend_labels[column],
                "linestyle": _get_next_line_style(ax),
                "gid": CURVE_GID,
                "zorder": 3,
            }
        return {"color": "0.6", "linewidth": 0.4, "alpha": min(1, 6 / len(self.unlabeled_columns) ** 0.5)}

    def draw_legend(self, ax: Axes, location: str) -> None:
        if self.unlabeled_columns:
            ax.plot(
                [],
                [],
                color="0.6",
                label=drawing.format_legend_label(self.model_name, f"{len(self.unlabeled_columns):,} more, none worse"),
            )
        if self.undefined_count:
            ax.plot(
                [],
                [],
                " ",
                color="none",
                label=drawing.format_legend_label(self.model_name, f"{self.undefined_count:,} with no curve"),
            )
        _draw_legend(ax, location, is_crowded=bool(self.unlabeled_columns))


def _draw_legend(ax: Axes, location: str, is_crowded: bool) -> None:
    from matplotlib.transforms import ScaledTranslation

    character_count = sum(map(len, ax.get_legend_handles_labels()[1]))
    # Only constrained layout reserves space for a legend outside the axes.
    if (is_crowded or character_count > MAX_INSIDE_LEGEND_CHARACTERS) and ax.figure.get_constrained_layout():
        legend_transform = ax.transAxes + ScaledTranslation(0, -0.45, ax.figure.dpi_scale_trans)
        drawing.draw_legend(
            ax, loc="upper center", bbox_to_anchor=(0.5, 0), bbox_transform=legend_transform, frameon=False
        )
    else:
        drawing.draw_legend(ax, loc=location)


def pr_curve(
    result: CurvesResult, labels: LabelSelection = None, *, name: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws precision against recall, over lines of equal F1, with a dot at the best F1.

    Past ten classes, the five worst are named and the rest are grey. A class with no positives has no curve.

    Args:
        result: What `BinaryCurves`, `MulticlassCurves` or `MultilabelCurves` computed.
        labels: The classes to draw; all of them by default.
        name: The model's name in the legend, to tell several apart on one axes.
        ax: The axes to draw on and return; a new figure's by default.
    """
    lines = _CurveSelection.from_result(result, labels, result.average_precision(None), "AP", name)
    ax = drawing.prepare_axes(
        ax, lines.figure_size, xlabel="recall", ylabel="precision", xlim=(-0.01, 1.01), ylim=(0, 1.02)
    )
    if not _has_guides(ax):
        _draw_f1_contours(ax)
    for column in [*lines.unlabeled_columns, *lines.legend_labels]:
        counts = result._compute_host_steps(column).compute_counts()
        recall, precision = (
            formulas.compute_recall(counts).compute_quotient(),
            formulas.compute_precision(counts).compute_quotient(),
        )
        points = _downsample_line(np.r_[0, recall], np.r_[precision[0], precision])
        [line] = ax.step(*points, where="pre", **lines.get_line_style(ax, column))
        if column in lines.legend_labels:
            best_index = formulas.compute_f1(counts).compute_quotient().argmax()
            ax.plot(
                recall[best_index],
                precision[best_index],
                "o",
                color=line.get_color(),
                markeredgecolor="white",
                zorder=4,
            )
    lines.draw_legend(ax, "upper right" if lines.unlabeled_columns else "best")  # loc="best" is slow with many lines.
    return ax


def _draw_f1_contours(ax: Axes) -> None:
    for f1 in (0.2, 0.4, 0.6, 0.8):
        min_score = f1 / (2 - f1)  # Either score has this value when the other is 1.
        recall = np.linspace(min_score, 1, 200)
        _draw_guide(ax, recall, f1 * recall / (2 * recall - f1))
        ax.annotate(
            f"F1 {f1}", (1.01, min_score), (2, 0), textcoords="offset points", color="0.4", size="x-small", va="center"
        )


def roc_curve(
    result: CurvesResult, labels: LabelSelection = None, *, name: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draws the true positive rate against the false positive rate, over the diagonal of chance.

    Past ten classes, the five worst are named and the rest are grey. A class needs positives and negatives.

    Args:
        result: What `BinaryCurves`, `MulticlassCurves` or `MultilabelCurves` computed.
        labels: The classes to draw; all of them by default.
        name: The model's name in the legend, to tell several apart on one axes.
        ax: The axes to draw on and return; a new figure's by default.
    """
    lines = _CurveSelection.from_result(result, labels, result.auroc(None), "AUROC", name)
    ax = drawing.prepare_axes(
        ax,
        lines.figure_size,
        xlabel="false positive rate",
        ylabel="true positive rate",
        xlim=(-0.01, 1),
        ylim=(0, 1.02),
    )
    if not _has_guides(ax):
        _draw_guide(ax, [0, 1], [0, 1])
    for column in [*lines.unlabeled_columns, *lines.legend_labels]:
        ax.plot(
            *_downsample_line(*result._compute_host_steps(column).compute_rates()), **lines.get_line_style(ax, column)
        )
    lines.draw_legend(ax, "lower right")
    return ax


def thresholds(
    result: CurvesResult,
    label: Name | None = None,
    *,
    beta: float = 1.0,
    name: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the precision, recall and F-beta of one class against the threshold, and marks the best F-beta.

    Args:
        result: What `BinaryCurves`, `MulticlassCurves` or `MultilabelCurves` computed.
        label: The class to draw. A binary problem needs none.
        beta: How many times as important as precision recall is.
        name: The model's name in the legend, to tell several apart on one axes.
        ax: The axes to draw on and return; a new figure's by default.
    """
    if result._schema.columns and label is None:
        raise ValueError(f"This plot shows one class. Pass label=, from {result._schema.classes}.")
    beta = checks.check_number("beta", beta, 0)
    steps = result._map_columns(label, result._compute_host_steps)
    counts, step_thresholds = steps.compute_counts(), result._compute_thresholds(steps)
    fbeta_values = formulas.compute_fbeta(counts, beta).compute_quotient()
    series = {
        "precision": formulas.compute_precision(counts).compute_quotient(),
        "recall": formulas.compute_recall(counts).compute_quotient(),
        f"F{beta:g}": fbeta_values,
    }
    ax = drawing.prepare_axes(ax, (6, 5), xlabel="threshold", ylim=(0, 1.02))
    has_another_model = any(line.get_gid() == CURVE_GID for line in ax.lines)
    for score, values in series.items():
        points = _downsample_line(step_thresholds[::-1], values[::-1])
        ax.step(
            *points,
            where="pre",
            label=drawing.format_legend_label(name, score),
            linestyle=_get_next_line_style(ax),
            gid=CURVE_GID,
        )
    if steps.positive_counts.any() and np.isfinite(best_threshold := step_thresholds[np.nanargmax(fbeta_values)]):
        color = ax.lines[-1].get_color()
        ax.axvline(
            best_threshold,
            linestyle=":",
            color=color,
            label=drawing.format_legend_label(name, f"best, at {best_threshold:.4g}"),
        )
    _draw_legend(ax, "best", is_crowded=has_another_model)
    return ax
