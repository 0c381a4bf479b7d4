"""The functions of `streammetrics.plot`."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text

import streammetrics as sm
from tests.helpers import assert_close
from tests.result_factories import SPECIAL_CHARACTER_NAMES, make_multiclass_results, update_and_compute

pytestmark = pytest.mark.filterwarnings("ignore:The scores were binned")

LONG_NAMES = [f"Chronic obstructive pulmonary disease {index:02}" for index in range(10)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def get_displayed_strings(texts):
    return [text.get_text().replace(r"\$", "$").strip() for text in texts]


def get_legend_entries(ax):
    return get_displayed_strings(ax.get_legend().get_texts())


def get_labeled_lines(ax):
    return ax.get_legend_handles_labels()[0]


def assert_legible(ax, texts):
    """Assert that `texts` are at least 4.5 pt, do not overlap, and lie inside the figure."""
    ax.figure.canvas.draw()
    boxes, figure_box = [text.get_window_extent() for text in texts], ax.figure.bbox.padded(1)
    assert all(text.get_fontsize() >= 4.5 for text in texts)
    assert not any(first_box.overlaps(second_box) for first_box, second_box in combinations(boxes, 2))
    assert all(figure_box.contains(*box.min) and figure_box.contains(*box.max) for box in boxes)


@pytest.mark.parametrize("classes", [2, 100, SPECIAL_CHARACTER_NAMES])
def test_plots_use_ax_argument(classes):
    count_result, curves_result = make_multiclass_results(classes)
    plots = [
        (sm.plot.pr_curve, curves_result),
        (sm.plot.roc_curve, curves_result),
        (sm.plot.confusion_matrix, count_result),
        (sm.plot.per_class, count_result),
    ]
    for plot_function, result in plots:
        ax = pyplot.subplots()[1]
        assert plot_function(result, ax=ax) is ax
        ax.figure.canvas.draw()
        rendered_text = " ".join(get_displayed_strings(ax.findobj(Text)))
        assert classes is not SPECIAL_CHARACTER_NAMES or all(
            name in rendered_text for name in SPECIAL_CHARACTER_NAMES[:4]
        )
    ax = sm.plot.thresholds(curves_result, curves_result.classes[1])
    assert ax.lines[-1].get_xdata()[0] == curves_result.best_threshold()[1]


def test_empty_results_can_be_plotted():
    for plot_function in (sm.plot.pr_curve, sm.plot.roc_curve, sm.plot.thresholds):
        assert plot_function(sm.BinaryCurves().compute()).get_xlabel()
    assert sm.plot.confusion_matrix(sm.Binary().compute()).get_ylabel() == "true"


@pytest.mark.parametrize(
    ("row_count", "positive_rate", "max_bytes", "weighted"),
    [
        (2_000_000, 0.001, 2**28, False),
        (2_000_000, 0.001, 2**20, False),
        (200_000, 0.001, 2**28, True),
        (200_000, 0.5, 2**28, False),
        (200_000, 0.5, 2**12, True),
        (9, 0.5, 2**28, False),
    ],
)
def test_downsampled_curves_are_within_tolerance(row_count, positive_rate, max_bytes, weighted):
    rng = np.random.default_rng(0)
    y_true = rng.random(row_count) < positive_rate
    scores, weight = (
        (rng.normal(size=row_count) + 3 * y_true).astype(np.float32),
        rng.lognormal(0, 2, row_count) if weighted else None,
    )
    result = update_and_compute(sm.BinaryCurves(scores="raw", max_bytes=max_bytes), scores, y_true, weight=weight)
    true_pr, true_roc = result.pr_curve(), result.roc_curve()

    [line] = get_labeled_lines(sm.plot.pr_curve(result))
    drawn_recall, y_true = line.get_path().vertices.T
    assert_close(np.diff(drawn_recall) @ y_true[1:], result.average_precision(), 0.001)
    assert len(line.get_xdata()) < 40_000

    [line] = get_labeled_lines(sm.plot.roc_curve(result))
    fpr, tpr = line.get_data()
    curve_parameter = true_roc.fpr + true_roc.tpr  # Strictly increasing, even where one rate is constant.
    assert_close(np.interp(curve_parameter, fpr + tpr, tpr), true_roc.tpr, 0.0005)

    thresholds, recall = get_labeled_lines(sm.plot.thresholds(result))[1].get_data()
    assert_close(recall[np.searchsorted(thresholds, true_pr.thresholds)], true_pr.recall, 0.0005)


@pytest.mark.parametrize("plot_function", [sm.plot.pr_curve, sm.plot.roc_curve, sm.plot.thresholds])
def test_two_results_can_share_axes(plot_function):
    old_result, new_result = (
        update_and_compute(sm.BinaryCurves(), [0.2, 0.4, 0.6], y_true) for y_true in ([1, 0, 1], [0, 1, 1])
    )
    ax = pyplot.subplots()[1]
    ax.plot([0, 1], [0.5, 0.5], label="chance")
    entries_per_plot = len(get_legend_entries(plot_function(old_result)))
    assert len(get_legend_entries(plot_function(new_result, ax=plot_function(old_result)))) == 2 * entries_per_plot
    plot_function(new_result, name=r"$\new{$", ax=plot_function(old_result, name="_old", ax=ax))
    assert [entry[:4] for entry in get_legend_entries(ax)] == [
        "chan",
        *["_old"] * entries_per_plot,
        *[r"$\ne"] * entries_per_plot,
    ]
    ax.legend(loc="upper left")
    ax.figure.canvas.draw()
    assert len(get_legend_entries(ax)) == 1 + 2 * entries_per_plot


def test_named_curves_have_distinct_styles():
    curves_result = make_multiclass_results(8)[1]
    lines = get_labeled_lines(sm.plot.roc_curve(curves_result, name="b", ax=sm.plot.roc_curve(curves_result, name="a")))
    assert len({(line.get_color(), line.get_linestyle()) for line in lines}) == 16


def test_long_class_names_do_not_overlap():
    count_result, curves_result = make_multiclass_results(LONG_NAMES)
    ax = sm.plot.confusion_matrix(count_result)
    assert len(ax.texts) == 100 and get_displayed_strings(ax.get_yticklabels()) == LONG_NAMES
    assert_legible(ax, [*ax.texts, *ax.get_xticklabels(), *ax.get_yticklabels(), ax.xaxis.label, ax.yaxis.label])
    ax = sm.plot.per_class(count_result)
    assert_legible(ax, ax.get_yticklabels())
    ax = sm.plot.pr_curve(curves_result)
    assert_legible(ax, [*ax.get_legend().get_texts(), ax.xaxis.label])
    assert not ax.get_legend().get_window_extent().overlaps(ax.bbox)


@pytest.mark.parametrize("size_inches", [None, 2, 6])
@pytest.mark.parametrize("weight", [1, 1234567, 1e160])
def test_matrix_annotations_do_not_overlap(size_inches, weight):
    matrix_indices = np.arange(64)
    result = update_and_compute(sm.Multiclass(8), matrix_indices % 8, matrix_indices // 8, weight=weight)
    ax = sm.plot.confusion_matrix(result, ax=size_inches and pyplot.subplots(figsize=(size_inches, size_inches))[1])
    ax.figure.canvas.draw()
    visible_texts = [text for text in ax.texts if text.get_fontsize() > 1]
    assert size_inches == 2 or len(visible_texts) == 64
    assert_legible(ax, visible_texts)


def test_truncated_plots_report_omitted_class_count():
    y_true = np.repeat(np.arange(999), 2)
    preds = np.where(y_true == 700, 300, y_true)
    count_result = update_and_compute(sm.Multiclass(1000, confusion_matrix=True), preds, y_true)
    ax = sm.plot.confusion_matrix(count_result)
    assert ax.get_title() == "The 30 most confused of 1,000 classes"
    assert get_displayed_strings(ax.get_yticklabels())[-3:] == ["300", "700", "(970 more)"]
    assert_legible(ax, [*ax.get_xticklabels(), *ax.get_yticklabels(), ax.title])
    ax = sm.plot.per_class(count_result)
    assert ax.get_xlabel() == "The 30 worst of 1,000 classes" and get_displayed_strings(ax.get_yticklabels())[:2] == [
        "700",
        "300",
    ]
    assert_legible(ax, [*ax.get_yticklabels(), *ax.texts])
    entries = get_legend_entries(
        sm.plot.pr_curve(update_and_compute(sm.MulticlassCurves(1000), np.eye(1000, dtype=np.float32)[preds], y_true))
    )
    assert entries[0] == "700 (AP 0.001)" and entries[5:] == ["994 more, none worse", "1 with no curve"]


def test_label_subset_matrix_aggregates_other_classes():
    result = update_and_compute(sm.Multiclass(list("abcd")), list("abcdca"), list("aaaacd"))
    ax = sm.plot.confusion_matrix(result, "true", labels=["c", "a"])
    assert get_displayed_strings(ax.get_xticklabels()) == ["c", "a", "(2 more)"]
    assert_close(ax.images[0].get_array().filled(-1), [[1, 0, 0], [0.25, 0.25, 0.5], [0, 1, -1]])


def test_matrix_has_unanswered_column():
    ax = sm.plot.confusion_matrix(
        update_and_compute(sm.Binary(on_invalid="wrong"), [0.1, 0.9, np.nan], [0, 1, 1]), "true"
    )
    assert get_displayed_strings(ax.get_xticklabels())[-1] == "(no answer)"
    assert_close(ax.images[0].get_array().data, [[1, 0, 0], [0, 0.5, 0.5]])


def test_threshold_plot_with_infinite_scores_or_no_positives():
    infinite_result = update_and_compute(sm.BinaryCurves(scores="raw"), [-np.inf, 0, 1, 2, np.inf], [0, 0, 1, 0, 1])
    assert get_labeled_lines(sm.plot.thresholds(infinite_result))[0].get_xdata().tolist() == [0, 1, 2]
    assert get_legend_entries(sm.plot.thresholds(update_and_compute(sm.BinaryCurves(), [0.1, 0.2], [0, 0]))) == [
        "precision",
        "recall",
        "F1",
    ]
