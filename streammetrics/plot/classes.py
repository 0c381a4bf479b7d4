"""Plots with a row for each class."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal
from unicodedata import east_asian_width

import numpy as np

from streammetrics.inputs import checks
from streammetrics.kernels.spec import Array
from streammetrics.plot import drawing
from streammetrics.results import formulas
from streammetrics.results.classification import (
    SUMMARY_SCORE_NAMES,
    ClassScores,
    LabelSelection,
    MultilabelResult,
    Result,
)
from streammetrics.results.report import format_count, format_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

MAX_ROWS = 100
MAX_TRUNCATED_ROWS = 30  # When some classes must be left out anyway, fewer are easier to read.
MAX_ANNOTATED_ROWS = 20
MIN_ROW_POINTS = 6
CHARACTER_INCHES, DIGIT_INCHES, MIN_ROW_INCHES = 0.075, 0.09, 0.14
POINTS_PER_INCH = 72


def _select_class_indices(result: ClassScores, labels: LabelSelection) -> Array:
    classes = result._schema.classes
    return np.arange(len(classes)) if labels is None else np.array(classes.select_indices(labels))


def _get_max_text_width(names: Iterable[str]) -> int:
    """Return the maximum width of `names` in characters. East Asian wide characters count as two."""
    return max(sum(2 if east_asian_width(character) == "W" else 1 for character in name) for name in names)


def _get_axes_size(ax: Axes) -> Array:
    """Return the width and height of `ax` in points."""
    bounding_box = ax.get_window_extent()
    return np.array([pixels * POINTS_PER_INCH / ax.figure.dpi for pixels in (bounding_box.width, bounding_box.height)])


def _compute_matrix_size(ax: Axes, max_name_width: int) -> float:
    """Return the side in points of the square that fits in `ax` beside the color bar and tick labels."""
    side_points = float((_get_axes_size(ax) * (0.8, 1)).min())
    if ax.figure.get_constrained_layout():  # Constrained layout shrinks the axes to fit the tick labels.
        return max(side_points - CHARACTER_INCHES * POINTS_PER_INCH * max_name_width, side_points / 4)
    return side_points


def _choose_row_count(requested_count: int, available_points: float) -> int:
    """Return how many of `requested_count` classes to show, so that their labels fit `available_points`."""
    max_count = max(2, int(min(MAX_ROWS, available_points / MIN_ROW_POINTS)))
    return requested_count if requested_count <= max_count else min(max_count, MAX_TRUNCATED_ROWS)


def _set_tick_labels(axis: Axis, names: Sequence[str], available_points: float, rotation: float = 0) -> None:
    font_size = min(9, 0.8 * available_points / len(names))
    axis.set_ticks(range(len(names)), names, size=font_size, rotation=rotation, parse_math=False, usetex=False)


def _select_most_confused(matrix: Array, class_indices: Array, class_count: int) -> Array:
    """Return the `class_count` classes in the most frequent errors, in the order of `class_indices`."""
    error_counts = matrix[np.ix_(class_indices, class_indices)]
    np.fill_diagonal(error_counts, 0)
    pairs = np.argwhere(error_counts)
    sorted_pairs = pairs[np.argsort(-error_counts[error_counts != 0], kind="stable")]
    ranked_indices = dict.fromkeys([*sorted_pairs.ravel().tolist(), *range(len(class_indices))])
    return class_indices[sorted(list(ranked_indices)[:class_count])]


def _collapse_hidden_classes(counts: Array, shown_indices: Array) -> Array:
    """Return the rows and columns of `shown_indices`, then one that sums all other classes, if there are any.

    A last column of unanswered samples stays last.
    """
    hidden_indices = np.setdiff1d(np.arange(len(counts)), shown_indices)
    rows = (
        np.vstack([counts[shown_indices], counts[hidden_indices].sum(0)])
        if len(hidden_indices)
        else counts[shown_indices]
    )
    hidden_columns = [rows[:, hidden_indices].sum(1)] if len(hidden_indices) else []
    return np.column_stack([rows[:, shown_indices], *hidden_columns, rows[:, len(counts) :]])


def _format_cell_texts(matrix: Array, is_normalized: bool) -> dict[tuple[int, ...], str]:
    texts = {}
    for index, value in np.ndenumerate(matrix):
        if not np.isnan(value):
            text = f"{value:.2f}" if is_normalized else format_count(value)
            texts[index] = text if len(text) < len("100,000,000") else f"{value:.3g}"
    return texts


def confusion_matrix(
    result: Result,
    normalize: Literal["true", "pred", "all"] | None = None,
    *,
    labels: LabelSelection = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a heat map with truth in rows and predictions in columns, and numbers for up to 20 classes.

    Past 100 classes, or more than the axes have room to name, it shows the most confused and says so.
    Classes that are not shown share a last row and column, so no error of a shown class is hidden.

    Args:
        result: What `Binary` or `Multiclass` computed.
        normalize: Shows shares of each row ("true"), of each column ("pred") or of "all", in place of counts.
        labels: The classes to show, in order; all of them by default.
        ax: The axes to draw on and return; a new figure's by default.
    """
    from streammetrics.plot.cell_text import CellText

    if isinstance(result, MultilabelResult):
        raise ValueError("A multilabel result has a matrix for each label. Use plot.per_class(result).")
    checks.check_choice("normalize", normalize, None, "true", "pred", "all")
    counts, classes, class_indices = (
        result._require_matrix("This plot"),
        result.classes,
        _select_class_indices(result, labels),
    )
    available_points = (
        np.inf
        if ax is None
        else _compute_matrix_size(
            ax, _get_max_text_width(format_name(classes[class_index]) for class_index in class_indices)
        )
    )
    row_count = _choose_row_count(len(class_indices), available_points)
    shown_indices = _select_most_confused(counts, class_indices, row_count)
    matrix = formulas.normalize_matrix(_collapse_hidden_classes(counts, shown_indices), normalize).astype(float)
    names = [format_name(classes[class_index]) for class_index in shown_indices]
    if row_count < len(classes):
        matrix[row_count, row_count] = np.nan  # It would mix the hidden classes' correct and wrong predictions.
        names.append(f"({len(classes) - row_count:,} more)")
    column_names = [*names, "(no answer)"][: matrix.shape[1]]

    texts = _format_cell_texts(matrix, normalize is not None) if row_count <= MAX_ANNOTATED_ROWS else {}
    max_text_length, max_name_width = max(map(len, texts.values()), default=0), _get_max_text_width(column_names)
    side_inches = np.clip(
        len(column_names) * max(DIGIT_INCHES * (max_text_length + 1), MIN_ROW_INCHES), 3 if texts else 6, 14
    )
    margin_inches = CHARACTER_INCHES * max_name_width + 0.7
    available_points = side_inches * POINTS_PER_INCH if ax is None else available_points
    fits_horizontally = CHARACTER_INCHES * (max_name_width + 2) * len(column_names) < available_points / POINTS_PER_INCH
    ax = drawing.prepare_axes(
        ax,
        (side_inches + margin_inches + 1, side_inches + (0.8 if fits_horizontally else margin_inches)),
        xlabel="predicted",
        ylabel="true",
    )
    if row_count < len(class_indices):
        ax.set_title(f"The {row_count} most confused of {len(class_indices):,} classes", size="medium")
    ax.figure.colorbar(ax.imshow(matrix, cmap="Blues", vmin=0, interpolation="nearest"), ax=ax, shrink=0.8)
    _set_tick_labels(ax.xaxis, column_names, available_points, rotation=0 if fits_horizontally else 90)
    _set_tick_labels(ax.yaxis, names, available_points)
    is_dark = matrix > 0.6 * np.nanmax(matrix)
    for (row, column), text in texts.items():
        ax.add_artist(CellText(column, row, text, "white" if is_dark[row, column] else "black", max_text_length))
    return ax


def per_class(result: ClassScores, labels: LabelSelection = None, *, ax: Axes | None = None) -> Axes:
    """Draws bars of each class's precision, recall and F1.

    Past 30 classes it shows F1 alone, from the worst up. Past 100, or more than the axes have room to name,
    it shows the worst and says so.

    Args:
        result: What a classifier or `Spans` computed.
        labels: The classes to show, in order; all of them by default.
        ax: The axes to draw on and return; a new figure's by default.
    """
    classes, class_indices = result.classes, _select_class_indices(result, labels)
    row_count = _choose_row_count(len(class_indices), np.inf if ax is None else _get_axes_size(ax)[1])
    scores: Sequence[str] = SUMMARY_SCORE_NAMES
    shown_indices = class_indices
    if len(class_indices) > min(row_count, MAX_TRUNCATED_ROWS):
        f1 = result.f1(None, zero_division=np.nan)  # A class that was never seen sorts last.
        scores, shown_indices = ["f1"], class_indices[np.argsort(f1[class_indices], kind="stable")[:row_count]]
    names = [format_name(classes[class_index]) for class_index in shown_indices]
    figure_size = (
        5.5 + CHARACTER_INCHES * _get_max_text_width(names),
        max(2.5, 1 + MIN_ROW_INCHES * len(scores) * row_count),
    )
    ax = drawing.prepare_axes(ax, figure_size, xlim=(0, 1), ylim=(row_count - 0.5, -0.5), axisbelow=True)
    if row_count < len(class_indices):
        ax.set_xlabel(f"The {row_count} worst of {len(class_indices):,} classes")
    bar_height = 0.8 / len(scores)
    for score_index, score in enumerate(scores):
        bar_positions = np.arange(row_count) - 0.4 + (score_index + 0.5) * bar_height
        bars = ax.barh(bar_positions, getattr(result, score)(None)[shown_indices], bar_height, label=score)
        if len(scores) == 1:  # The worst bars may be too short to see.
            ax.bar_label(bars, fmt="%.2f", padding=2, size=MIN_ROW_POINTS)
    _set_tick_labels(ax.yaxis, names, _get_axes_size(ax)[1])
    ax.grid(axis="x", color="0.9")
    drawing.draw_legend(ax, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    return ax
