"""Benchmarks `Paired` curves against DeLong's test in NumPy, and simulates the coverage of `difference`.

`python -m benchmarks.paired` runs the full simulation, which takes several minutes.
"""

import itertools
import math
from functools import partial
from statistics import NormalDist

import numpy as np

import streammetrics as sm
from benchmarks.timing import check_agreement, format_microseconds, format_ratio, print_table, time_interleaved

POPULATION_POSITIVE_COUNT, POPULATION_CASE_COUNT = 200_000, 200_000
MIN_COVERAGE, MAX_FALSE_POSITIVE_RATE = 0.92, 0.07


def compute_fast_delong(scores_a, scores_b, target):
    """Return the AUROC difference and its standard error, from midranks, with one sort for each model."""
    is_positive, placements = target == 1, []
    positive_count, negative_count = is_positive.sum(), len(target) - is_positive.sum()
    for scores in (scores_a, scores_b):
        order = np.argsort(scores)
        sorted_scores, sorted_is_positive = scores[order], is_positive[order]
        tie_indices = np.r_[0, np.cumsum(sorted_scores[1:] != sorted_scores[:-1])]
        positives = np.bincount(tie_indices, sorted_is_positive)
        negatives = np.bincount(tie_indices) - positives
        placements.append(np.empty(len(scores)))
        placements[-1][order] = np.where(
            sorted_is_positive,
            ((negatives.cumsum() - negatives / 2) / negative_count)[tie_indices],
            (1 - (positives.cumsum() - positives / 2) / positive_count)[tie_indices],
        )
    differences = placements[1] - placements[0]
    positive_differences, negative_differences = differences[is_positive], differences[~is_positive]
    variance = positive_differences.var(ddof=1) / positive_count + negative_differences.var(ddof=1) / negative_count
    return positive_differences.mean(), math.sqrt(variance)


def draw_correlated_noise(rng, shape, correlation):
    noise_a, independent_noise = rng.standard_normal((2, *shape))
    return noise_a, correlation * noise_a + math.sqrt(1 - correlation**2) * independent_noise


def draw_scores(rng, positive_count, aurocs, correlation, negative_ratio, label_count=0, positive_scale=1.0):
    """Return both models' binormal scores and the target. `positive_count` is the expected count of each label."""
    shape = (round(positive_count * (1 + negative_ratio)), *[label_count] * bool(label_count))
    target = rng.random(shape) < 1 / (1 + negative_ratio)
    shifts = (NormalDist().inv_cdf(auroc) * math.hypot(1, positive_scale) for auroc in aurocs)
    scores = (
        np.where(target, positive_scale * noise + shift, noise).astype(np.float32)
        for noise, shift in zip(draw_correlated_noise(rng, shape, correlation), shifts, strict=True)
    )
    return *scores, target


def draw_masks(rng, case_count, qualities, correlation, failure_rate=0.0, empty_rate=0.0):
    """Return both models' masks of 40 pixels and the target. A model finds nothing in `failure_rate` of the cases."""
    sizes = rng.integers(4, 20, (case_count, 1)) * (rng.random((case_count, 1)) >= empty_rate)
    target = np.arange(40) < sizes
    case_noise, pixel_noise = (draw_correlated_noise(rng, (case_count, width), correlation) for width in (1, 40))
    masks = (
        (target ^ (case_noise[model] / 2 + pixel_noise[model] > quality))
        & (rng.random((case_count, 1)) >= failure_rate)
        for model, quality in enumerate(qualities)
    )
    return *masks, target


def compute_paired_result(paired, batch):
    paired.update(*batch)
    return paired.compute(reset=True)


def simulate_setting(rng, paired, draw_batch, population_size, sizes, queries, is_null, trial_count):
    """Yield (query name, size, coverage, fraction of p < 0.05). `queries` has the arguments of `difference`."""
    true_values = dict.fromkeys(queries, 0.0)
    if not is_null:
        population = compute_paired_result(paired, draw_batch(rng, population_size))
        true_values = {name: population.difference(**query | {"resamples": 1}).value for name, query in queries.items()}
    for size in sizes:
        outcomes = {name: [] for name in queries}
        for seed in range(trial_count):
            result = compute_paired_result(paired, draw_batch(rng, size))
            for name, query in queries.items():
                _, low, high, p_value = result.difference(**query, seed=seed)
                outcomes[name].append((low <= true_values[name] <= high, p_value < 0.05))
        for name in queries:
            yield name, size, *np.mean(outcomes[name], 0)


def iterate_settings():
    """Yield (accumulator, `draw_batch`, population size, sample sizes, queries, whether the models are equal)."""
    binary_queries = {"AUROC": {"score": "auroc"}, "AP": {"score": "average_precision"}}
    auroc_pairs = [(0.6, 0.6), (0.8, 0.8), (0.95, 0.95), (0.6, 0.7), (0.8, 0.85), (0.9, 0.95), (0.7, 0.95)]
    for aurocs, correlation, negative_ratio in itertools.product(auroc_pairs, (0, 0.9), (1, 5, 30)):
        draw_batch = partial(draw_scores, aurocs=aurocs, correlation=correlation, negative_ratio=negative_ratio)
        population_size = POPULATION_POSITIVE_COUNT // (3 if negative_ratio > 5 else 1)
        yield (
            sm.BinaryCurves(scores="raw"),
            draw_batch,
            population_size,
            (20, 100),
            binary_queries,
            aurocs[0] == aurocs[1],
        )
    averaged_queries = {
        f"{average} {name}": query | {"average": average}
        for average in ("macro", "weighted", "micro")
        for name, query in binary_queries.items()
    }
    for aurocs, correlation in itertools.product([(0.9, 0.9), (0.8, 0.85), (0.7, 0.95)], (0.3, 0.9)):
        draw_batch = partial(draw_scores, aurocs=aurocs, correlation=correlation, negative_ratio=9, positive_scale=2)
        partial_queries = {"AUROC, max_fpr=0.2": {"score": "auroc", "max_fpr": 0.2}}
        yield (
            sm.BinaryCurves(scores="raw"),
            draw_batch,
            POPULATION_POSITIVE_COUNT,
            (20, 100),
            binary_queries | partial_queries,
            aurocs[0] == aurocs[1],
        )
        draw_batch = partial(draw_batch, label_count=5, positive_scale=1)
        yield (
            sm.MultilabelCurves(5, scores="raw"),
            draw_batch,
            POPULATION_POSITIVE_COUNT // 4,
            (20, 100),
            averaged_queries,
            aurocs[0] == aurocs[1],
        )
    for qualities, correlation, (failure_rate, empty_rate) in itertools.product(
        [(1.5, 1.5), (1.5, 1.8), (1.0, 2.5)], (0.3, 0.95), [(0, 0), (0.03, 0.2)]
    ):
        draw_batch = partial(
            draw_masks, qualities=qualities, correlation=correlation, failure_rate=failure_rate, empty_rate=empty_rate
        )
        queries = {"Dice per case": {"score": "f1"}}
        yield (
            sm.PerCase(sm.Binary()),
            draw_batch,
            POPULATION_CASE_COUNT,
            (20, 100),
            queries,
            qualities[0] == qualities[1],
        )


def print_coverage(rng, trial_count):
    coverages, false_positive_rates = {}, {}
    for accumulator, *arguments, is_null in iterate_settings():
        for name, _, coverage, rejection_rate in simulate_setting(
            rng, sm.Paired(accumulator), *arguments, is_null, trial_count
        ):
            coverages.setdefault(name, []).append(coverage)
            false_positive_rates.setdefault(name, []).extend([rejection_rate] * is_null)
    rows = [
        [name, len(values), *(f"{value:.1%}" for value in (np.mean(values), min(values), np.mean(rates), max(rates)))]
        for (name, values), rates in zip(coverages.items(), false_positive_rates.values(), strict=True)
    ]
    header = ["score", "settings", "mean coverage", "min coverage", "mean p < 0.05", "max p < 0.05"]
    print_table(f"95% intervals, and p-values of equal models, in {trial_count:,} trials of each setting", header, rows)
    if (
        min(map(min, coverages.values())) < MIN_COVERAGE
        or max(map(max, false_positive_rates.values())) > MAX_FALSE_POSITIVE_RATE
    ):
        raise SystemExit(
            f"Coverage is below {MIN_COVERAGE}, or p < 0.05 is more frequent than {MAX_FALSE_POSITIVE_RATE}."
        )


def main(device, rng):
    paired, rows = sm.Paired(sm.BinaryCurves(scores="raw")), []
    for positive_count in (int(rng.integers(low, 2 * low)) for low in (100, 10_000, 150_000)):
        batch = draw_scores(rng, positive_count, (0.8, 0.85), 0.6, 4)

        def compute_own_bound():
            return compute_paired_result(paired, batch).difference("auroc").low

        def compute_delong_bound():
            value, standard_error = compute_fast_delong(*batch)
            return value - NormalDist().inv_cdf(0.975) * standard_error

        name = f"paired AUROC with its interval, {len(batch[2]):,} rows"
        check_agreement(name, {"ours": compute_own_bound(), "DeLong": compute_delong_bound()}, 0.5 / positive_count)
        timings = time_interleaved({"ours": compute_own_bound, "DeLong": compute_delong_bound})
        ratio = format_ratio(timings["DeLong"] / timings["ours"])
        rows.append([name, format_microseconds(timings["ours"]), "fast DeLong in NumPy", ratio])
    print_table("Paired curves, on the CPU", ["job", "ours, µs", "peer", "ratio"], rows)


if __name__ == "__main__":
    print_coverage(np.random.default_rng(0), 1000)
