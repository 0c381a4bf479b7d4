"""Intervals for any score that is computed from sums over independent units, such as rows or cases.

Each replicate of the Bayesian bootstrap gives the units random weights and recomputes the score. The bootstrap alone
covers only observed outcomes, so a model with no errors would get an interval of zero width. Each replicate is
therefore repeated with one pseudo-observation added, such as a false negative or a true positive, and the interval is
the union over them. For a proportion, it lies between the Jeffreys and Clopper-Pearson intervals.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from streammetrics.inputs import checks
from streammetrics.kernels.spec import Array
from streammetrics.results.base import ScoreDeclaration

MAX_ELEMENTS_PER_CHUNK = 2**21
# The weight of a pseudo-observation. Jeffreys' 0.5 gives coverage as low as 88%, and 1 is too conservative.
PSEUDO_COUNT = 0.8
# Above this many distinct units, units are randomly assigned to this many buckets, which are then resampled.
BUCKET_COUNT = 1000


class BootstrapSample(NamedTuple):
    """Independent units, with identical units stored once."""

    bodies: Array  # along axis 0, each distinct unit's contribution to the sums
    counts: Array  # the multiplicity of each distinct unit

    @classmethod
    def from_units(cls, bodies: Array) -> "BootstrapSample":
        """Build from one body per unit."""
        if len(bodies) > BUCKET_COUNT:
            buckets = np.zeros((BUCKET_COUNT, *bodies.shape[1:]))
            unit_indices, bucket_indices, _ = assign_random_buckets(np.ones(len(bodies), np.int64))
            np.add.at(buckets, bucket_indices, bodies[unit_indices])
            bodies = buckets
        return cls(bodies.astype(float), np.ones(len(bodies), np.int64))

    def compute_weighted_sums(self, weights: Array) -> Array:
        """Return the sums over the units, with each row of `weights` replacing `counts`."""
        flat_sums = weights @ self.bodies.reshape(len(self.bodies), -1)
        return flat_sums.reshape(len(weights), *self.bodies.shape[1:])


def assign_random_buckets(counts: Array) -> tuple[Array, Array, Array]:
    """Randomly assign units to `BUCKET_COUNT` buckets. Return (unit indices, bucket indices, counts)."""
    rng = np.random.default_rng(0)
    rare_indices, common_indices = np.flatnonzero(counts <= BUCKET_COUNT), np.flatnonzero(counts > BUCKET_COUNT)
    expanded_indices = np.repeat(rare_indices, counts[rare_indices])
    bucket_counts = rng.multinomial(counts[common_indices], np.full(BUCKET_COUNT, 1 / BUCKET_COUNT))
    unit_indices = np.concatenate([expanded_indices, np.repeat(common_indices, BUCKET_COUNT)])
    bucket_indices = np.concatenate(
        [rng.integers(BUCKET_COUNT, size=len(expanded_indices)), np.tile(np.arange(BUCKET_COUNT), len(common_indices))]
    )
    return unit_indices, bucket_indices, np.concatenate([np.ones_like(expanded_indices), bucket_counts.ravel()])


class ResamplingSettings(NamedTuple):
    """The settings that every `interval` takes."""

    level: float
    seed: int | None
    resamples: int

    @classmethod
    def from_arguments(cls, level: float, seed: int | None, resamples: int) -> "ResamplingSettings":
        level = checks.check_number("level", level, 0, 1, " For 95%, use 0.95.")
        return cls(level, seed, checks.check_integer("resamples", resamples, 1, 10**7))

    def compute_interval(
        self,
        estimate: float,
        compute_scores: Callable[[Array], Array],
        sample: BootstrapSample,
        pseudo_observations: Sequence[Array],
        declaration: ScoreDeclaration,
        unit_count: float = 1.0,
    ) -> tuple[float, float]:
        """Return the interval around `estimate`. `compute_scores` maps stacked sums to scores.

        Each of `pseudo_observations` is one possible increment of the sums, and represents `unit_count` units.
        """
        if math.isnan(estimate):
            return math.nan, math.nan
        rng = np.random.default_rng(self.seed)

        def draw_replicates(replicate_count: int) -> Array:
            sums = sample.compute_weighted_sums(
                rng.standard_gamma(sample.counts, (replicate_count, len(sample.counts)))
            )
            weight = rng.standard_gamma(PSEUDO_COUNT * unit_count, replicate_count) / unit_count
            return np.stack(
                [
                    compute_scores(sums),
                    *(
                        compute_scores(sums + np.multiply.outer(weight, observation))
                        for observation in pseudo_observations
                    ),
                ],
                -1,
            )

        scores = collect_replicates(draw_replicates, self.resamples, max(sample.bodies[0].size, len(sample.counts)))
        lows, highs = compute_percentiles(scores[:, 1:], self.level)
        # A score such as macro F1 is biased in small samples, and its replicates add the same bias again. Subtract the
        # bias from both bounds, and once more from the bound on the side of the true value.
        bias = scores[:, 0].mean() - estimate
        low, high = np.nanmin(lows) - bias - max(bias, 0), np.nanmax(highs) - bias - min(bias, 0)
        return float(min(max(low, declaration.min_value), estimate)), float(
            max(min(high, declaration.max_value), estimate)
        )


def collect_replicates(draw_replicates: Callable[[int], Array], resamples: int, elements_per_replicate: int) -> Array:
    """Concatenate `resamples` replicates from `draw_replicates(count)`, in chunks that limit memory use."""
    chunk_size = max(1, MAX_ELEMENTS_PER_CHUNK // elements_per_replicate)
    return np.concatenate(
        [draw_replicates(min(chunk_size, resamples - start)) for start in range(0, resamples, chunk_size)]
    )


def compute_percentiles(scores: Array, level: float) -> tuple[Any, Any]:
    """Return the central `level` interval of each score, over its non-NaN replicates along axis 0."""
    tail_probability = (1 - level) / 2
    is_undefined = np.isnan(scores)
    is_always_undefined = is_undefined.all(0)
    quantile = np.nanquantile if is_undefined.any() else np.quantile  # np.quantile is several times faster
    low, high = np.where(
        is_always_undefined,
        math.nan,
        quantile(np.where(is_always_undefined, 0, scores), [tail_probability, 1 - tail_probability], axis=0),
    )
    return (low, high) if low.ndim else (float(low), float(high))
