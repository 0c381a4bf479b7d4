"""Measures the coverage of 95% intervals: `python -m benchmarks.coverage [--trials N] [WORD_PATTERN ...]`.

Each setting is a population whose scores are known exactly. Count tables are sampled from it directly. Samples whose
score is undefined have no interval, and are excluded. Each WORD filters the settings by name.

Each score is measured at each size. The minimum of so many estimates is biased low, so that configuration is measured
again on ten times as many new samples.
"""

import argparse
import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np

from streammetrics.inputs.classes import Classes
from streammetrics.kernels.counter_view import CounterView
from streammetrics.kernels.spec import HEADER_SIZE, CountSpec, Labels
from streammetrics.results.classification import BinaryResult, MultilabelResult, Result, Schema
from streammetrics.results.paired import PairedResult
from streammetrics.results.per_case import PerCaseResult
from streammetrics.results.spans import SpanResult

EMPTY_HEADER = np.zeros(HEADER_SIZE, np.int64)


def make_result(matrix):
    class_count, width = matrix.shape
    schema = Schema(
        Classes(class_count, min_count=2),
        CountSpec(Labels(class_count), Labels(class_count), unanswered=width > class_count),
    )
    return (BinaryResult if class_count == 2 else Result)(schema, EMPTY_HEADER, matrix.ravel())


def make_paired_result(joint):
    """Return a `PairedResult` from `joint`, which is indexed by (true class, a's prediction, b's prediction)."""
    truth, predicted_a, predicted_b = np.nonzero(joint)
    outcomes = np.zeros((2, 2), joint.dtype)
    np.add.at(
        outcomes, (1 * (truth != predicted_a), 1 * (truth != predicted_b)), joint[truth, predicted_a, predicted_b]
    )
    return PairedResult(make_result(joint.sum(2)), make_result(joint.sum(1)), outcomes, joint[None])


def compute_prediction_probabilities(class_priors, recalls):
    """Return P(prediction | true class). Errors are distributed over the other classes by `class_priors`."""
    error_probabilities = np.tile(class_priors, (len(class_priors), 1)) * (1 - np.eye(len(class_priors)))
    recalls = np.broadcast_to(recalls, len(class_priors))
    return np.diag(recalls) + (1 - recalls)[:, None] * error_probabilities / error_probabilities.sum(1, keepdims=True)


def make_population(class_priors, recalls, recalls_of_b=None, copy_probability=0.7):
    """Return the joint distribution. A second model copies the first with `copy_probability`, or is independent."""
    class_priors = np.asarray(class_priors) / np.sum(class_priors)
    matrix = class_priors[:, None] * compute_prediction_probabilities(class_priors, recalls)
    if recalls_of_b is None:
        return matrix
    return matrix[..., None] * (
        copy_probability * np.eye(len(class_priors))
        + (1 - copy_probability) * compute_prediction_probabilities(class_priors, recalls_of_b)[:, None]
    )


def make_zipf_priors(class_count):
    return 1 / np.arange(1, class_count + 1)


def add_unanswered_column(matrix, fraction):
    return np.hstack([(1 - fraction) * matrix, fraction * matrix.sum(1, keepdims=True)])


class CoverageResult(NamedTuple):
    coverage: float
    width: float
    trials: int  # those in which the score was defined


def measure_coverage(probabilities, row_count, score, arguments, trials, resamples=1000):
    """Measure coverage, and assert that each interval contains its estimate, has positive width and is in range."""
    is_paired, rng = probabilities.ndim == 3, np.random.default_rng([row_count, trials])
    if is_paired:
        population_result = make_paired_result(probabilities)
        truth = getattr(population_result.b, score)(**arguments) - getattr(population_result.a, score)(**arguments)
    else:
        truth = getattr(make_result(probabilities), score)(**arguments)
    lower_bound = Result.declared_scores()[score].min_value
    lower_bound, upper_bound = (lower_bound - 1, 1 - lower_bound) if is_paired else (lower_bound, 1)
    intervals = []
    for seed in range(trials):
        table = rng.multinomial(row_count, probabilities.ravel()).reshape(probabilities.shape)
        if is_paired:
            value, low, high, _ = make_paired_result(table).difference(
                score, seed=seed, resamples=resamples, **arguments
            )
        else:
            result = make_result(table)
            value = getattr(result, score)(**arguments)
            low, high = result.interval(score, seed=seed, resamples=resamples, **arguments)
        if not math.isnan(low):
            assert lower_bound <= low <= value <= high <= upper_bound and low < high, (table, value, low, high)
            intervals.append((low, high))
    return summarize_coverage(intervals, truth)


def summarize_coverage(intervals, truth):
    low, high = np.reshape(intervals, (-1, 2)).T
    covered = (low - 1e-12 <= truth) & (truth <= high + 1e-12)
    return (
        CoverageResult(covered.mean(), (high - low).mean(), len(intervals))
        if intervals
        else CoverageResult(math.nan, math.nan, 0)
    )


OVERALL_SCORES = [(name, {}) for name in ("accuracy", "mcc", "kappa", "balanced_accuracy")]
BASIC_SCORES = [(name, {}) for name in ("precision", "recall", "f1")]
BINARY_SCORES = [*BASIC_SCORES, *OVERALL_SCORES, ("specificity", {}), ("f1", {"average": "macro"})]
MULTICLASS_SCORES = [
    *BASIC_SCORES,
    *OVERALL_SCORES,
    ("f1", {"average": "weighted"}),
    ("f1", {"average": "micro", "labels": [1, 2]}),
    ("f1", {"labels": [1, 2]}),
    ("recall", {"labels": [2]}),
]
ORDINAL_SCORES = [*MULTICLASS_SCORES, ("kappa", {"weights": "quadratic"}), ("specificity", {})]
MANY_CLASS_SCORES = [*BASIC_SCORES, ("mcc", {}), ("f1", {"average": "weighted"})]
PAIRED_SCORES = [*BASIC_SCORES, ("accuracy", {}), ("mcc", {})]
ROW_COUNTS = [20, 100, 500, 100_000]
DECREASING_RECALLS = np.linspace(0.95, 0.4, 100)

# Each setting has a population, its numbers of rows, and its scores.
SETTINGS = {
    "binary, 80% right": (make_population([1, 1], 0.8), ROW_COUNTS, BINARY_SCORES),
    "binary, 99% right": (make_population([1, 1], 0.99), ROW_COUNTS, BINARY_SCORES),
    "binary, 1% positive": (make_population([99, 1], [0.995, 0.7]), ROW_COUNTS, BINARY_SCORES),
    "binary, 10% unanswered": (add_unanswered_column(make_population([3, 1], 0.9), 0.1), [20, 500], BINARY_SCORES),
    "3 classes, one rare": (make_population([80, 19, 1], [0.99, 0.9, 0.5]), ROW_COUNTS, ORDINAL_SCORES),
    "3 classes, one never found": (make_population([90, 9, 1], [0.999, 0.97, 0]), [100, 800], ORDINAL_SCORES),
    "3 classes, 10% unanswered": (
        add_unanswered_column(make_population([1, 1, 1], 0.9), 0.1),
        [20, 500],
        ORDINAL_SCORES,
    ),
    "10 classes, 70% right": (make_population(np.ones(10), 0.7), ROW_COUNTS, ORDINAL_SCORES),
    "10 classes, 99% right": (make_population(np.ones(10), 0.99), ROW_COUNTS, ORDINAL_SCORES),
    "10 classes, long tail": (
        make_population(make_zipf_priors(10) ** 2, DECREASING_RECALLS[::10]),
        ROW_COUNTS,
        ORDINAL_SCORES,
    ),
    "100 classes, 30% right": (make_population(np.ones(100), 0.3), [20, 100, 500, 2000], MANY_CLASS_SCORES),
    "100 classes, 80% right": (make_population(np.ones(100), 0.8), ROW_COUNTS, MANY_CLASS_SCORES),
    "100 classes, 99% right": (make_population(np.ones(100), 0.99), [20, 100, 500, 2000], MANY_CLASS_SCORES),
    "100 classes, long tail": (
        make_population(make_zipf_priors(100), DECREASING_RECALLS),
        [20, 100, 500, 2000],
        MANY_CLASS_SCORES,
    ),
    "paired binary": (make_population([1, 1], 0.8, 0.95), ROW_COUNTS, PAIRED_SCORES),
    "paired binary, 99% right": (make_population([1, 1], 0.97, 0.99), ROW_COUNTS, PAIRED_SCORES),
    "paired binary, 1% positive": (make_population([99, 1], [0.995, 0.6], [0.999, 0.9]), ROW_COUNTS, PAIRED_SCORES),
    "paired 10 classes, long tail": (
        make_population(make_zipf_priors(10), DECREASING_RECALLS[::10], 0.9),
        ROW_COUNTS,
        PAIRED_SCORES,
    ),
    "paired 100 classes": (make_population(np.ones(100), 0.6, 0.9, copy_probability=0.3), [100, 500], [("f1", {})]),
}


def make_per_case_result(result_class, spec, bodies):
    schema = Schema(Classes(spec.columns or spec.target.size, min_count=1), spec)
    return PerCaseResult(result_class(schema, EMPTY_HEADER, bodies.sum(0)), schema, bodies, range(len(bodies)))


def sample_tp_and_fp(rng, sizes, failure_rate):
    """Most cases detect about 90% of each object with few false positives. Failed cases miss it entirely."""
    failed = rng.random((len(sizes), 1)) < failure_rate
    tp = rng.binomial(sizes, rng.beta(18, 2, sizes.shape) * ~failed)
    return tp, rng.poisson(sizes * np.where(failed, 0.5, rng.beta(1, 12, sizes.shape)))


def sample_lesions(rng, case_count, failure_rate=0.03):
    """Binary masks, whose objects differ a hundredfold in size."""
    sizes = rng.lognormal(6, 1.2, (case_count, 1)).astype(int) + 1
    tp, fp = sample_tp_and_fp(rng, sizes, failure_rate)
    return make_per_case_result(
        BinaryResult, CountSpec(Labels(2), Labels(2)), np.hstack([10**7 - sizes - fp, fp, sizes - tp, tp])
    )


def sample_organs(rng, case_count):
    """A background and three organs, the last of which is in one case of five."""
    sizes = rng.lognormal([9, 7, 5], 0.5, (case_count, 3)).astype(int) * (rng.random((case_count, 3)) < [1, 1, 0.2])
    tp, fp = sample_tp_and_fp(rng, sizes, failure_rate=0.05)
    spec = CountSpec(Labels(4), Labels(4), matrix=False)
    counters = CounterView(spec, np.zeros((case_count, spec.body_size), np.int64))
    counters.margins.tp[:] = np.c_[10**6 - (sizes + fp).sum(1), tp]
    counters.margins.fn[:] = np.c_[fp.sum(1), sizes - tp]
    counters.margins.fp[:] = np.c_[(sizes - tp).sum(1), fp]
    return make_per_case_result(Result, spec, counters.body)


def sample_sentences(rng, case_count):
    """Spans of four types. The spans of a sentence tend to be right or wrong together."""
    span_counts, accuracy = rng.poisson([1, 0.6, 0.3, 0.05], (case_count, 4)), rng.beta(2, 0.3, (case_count, 1))
    spec = CountSpec(Labels(4), Labels(4), matrix=False, extra_counter_count=3)
    counters = CounterView(spec, np.zeros((case_count, spec.body_size), np.int64))
    counters.margins.tp[:] = rng.binomial(span_counts, accuracy)
    counters.margins.fn[:] = span_counts - counters.margins.tp
    counters.margins.fp[:] = rng.poisson((1 - accuracy) * [0.8, 0.5, 0.2, 0.05])
    counters.extra_counters[:, 0] = 10 + 2 * span_counts.sum(1)
    counters.extra_counters[:, 1] = counters.extra_counters[:, 0] - counters.margins.fn.sum(1)
    return make_per_case_result(SpanResult, spec, counters.body)


def sample_multilabel_rows(rng, case_count):
    """Ten labels with a long tail. The labels of a row tend to be right or wrong together."""
    truth, accuracy = rng.random((case_count, 10)) < 0.6 * make_zipf_priors(10), rng.beta(3, 0.5, (case_count, 1))
    predicted = truth ^ (rng.random((case_count, 10)) < (1 - accuracy) * np.where(truth, 1, 0.2))
    spec = CountSpec(Labels(2), Labels(2), columns=10)
    counters = CounterView(spec, np.zeros((case_count, spec.body_size), np.int64))
    counters.matrix[:] = np.eye(4)[2 * truth + predicted].reshape(case_count, 10, 2, 2)
    counters.exact_match_counts[:] = np.eye(2)[1 * (truth == predicted).all(1)]
    return make_per_case_result(MultilabelResult, spec, counters.body)


def measure_case_coverage(sample_cases, case_count, score, arguments, trials, resamples=1000):
    """Measure coverage against the score of 200,000 cases. "pooled f1" names the F1 of `result.pooled`."""
    rng, name = np.random.default_rng([case_count, trials]), score.removeprefix("pooled ")

    def sample_result(case_count):
        return sample_cases(rng, case_count) if name == score else sample_cases(rng, case_count).pooled

    truth, intervals = getattr(sample_result(200_000), name)(**arguments), []
    for seed in range(trials):
        result = sample_result(case_count)
        low, high = result.interval(name, seed=seed, resamples=resamples, **arguments)
        if not math.isnan(low):
            assert 0 <= low <= getattr(result, name)(**arguments) <= high <= 1 and low < high
            intervals.append((low, high))
    return summarize_coverage(intervals, truth)


DICE_SCORES = [("f1", {}), ("pooled f1", {}), ("pooled recall", {}), ("pooled accuracy", {})]
FOREGROUND_SCORES = [(score, {"labels": labels}) for score in ("f1", "pooled f1") for labels in ([1, 2, 3], [3])]
SETTINGS |= {
    "cases: lesions": (sample_lesions, [30, 300], DICE_SCORES),
    "cases: lesions, no failures": (partial(sample_lesions, failure_rate=0), [30, 300], DICE_SCORES),
    "cases: organs": (sample_organs, [30, 300], [*DICE_SCORES, *FOREGROUND_SCORES]),
    "cases: sentences": (sample_sentences, [30, 300], [*DICE_SCORES, ("pooled f1", {"average": "macro"})]),
    "cases: multilabel rows": (sample_multilabel_rows, [30, 300], [*DICE_SCORES, ("pooled f1", {"average": "micro"})]),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--trials", type=int, default=100)
    options = parser.parse_args()
    print("| Setting | Rows or cases | Mean | Weakest, measured again | Which |\n|---|--:|--:|--:|---|")
    for name, (source, sizes, scores) in SETTINGS.items():
        if not all(word in name for word in options.words):
            continue
        measure_setting = measure_case_coverage if callable(source) else measure_coverage
        configurations = list(itertools.product(sizes, scores))
        coverages = [measure_setting(source, size, *score, options.trials).coverage for size, score in configurations]
        size, (score, arguments) = configurations[np.nanargmin(coverages)]
        min_coverage = measure_setting(source, size, score, arguments, 10 * options.trials).coverage
        formatted = f"{np.nanmean(coverages):.1%} | {min_coverage:.1%} | {score} {arguments or ''} at {size:,}"
        print(f"| {name} | {sizes[0]} to {sizes[-1]:,} | {formatted} |", flush=True)


if __name__ == "__main__":
    main()
