"""Selects a step of a curve, and converts it to a threshold in the unit of the declared scores."""

import math
from typing import NamedTuple

import numpy as np

from streammetrics.inputs import checks
from streammetrics.inputs.options import to_score_unit
from streammetrics.kernels.spec import Array
from streammetrics.results import formulas
from streammetrics.results.formulas import Counts
from streammetrics.results.steps import Steps


class ThresholdCriterion(NamedTuple):
    """The objective and constraints of `best_threshold`."""

    beta: float
    min_scores: dict[str, float]  # the minimum precision, recall or specificity, where one was given

    @classmethod
    def from_arguments(cls, beta: float, **minimums: float | None) -> "ThresholdCriterion":
        constraints = {
            name: checks.check_number(f"min_{name}", minimum, 0, 1)
            for name, minimum in minimums.items()
            if minimum is not None
        }
        return cls(checks.check_number("beta", beta, 0), constraints)

    def find_best_step(self, counts: Counts, class_suffix: str) -> int | None:
        """Return the index of the best feasible step, or None if a score is undefined.

        `class_suffix` names the class in error messages.
        """
        if not counts.tp.any() or ("specificity" in self.min_scores and not counts.fp.any()):
            return None
        constrained_scores = {
            name: getattr(formulas, f"compute_{name}")(counts).compute_quotient() for name in self.min_scores
        }
        xp = formulas.get_array_namespace(counts.tp)
        is_feasible = xp.ones_like(counts.tp, dtype=bool)
        for name, values in constrained_scores.items():
            is_feasible &= values >= self.min_scores[name]
        if not is_feasible.any():
            requested = " and ".join(f"min_{name}={minimum}" for name, minimum in self.min_scores.items())
            best_score_messages = [
                f"The best {name} is {values.max():.4g}."
                for name, values in constrained_scores.items()
                if name != "recall"
            ]
            raise ValueError(f"No threshold{class_suffix} reaches {requested}. {' '.join(best_score_messages)}")

        constrains_only_recall = set(self.min_scores) == {"recall"}
        if constrains_only_recall:
            ratio = formulas.compute_precision(counts)
        elif self.min_scores and "recall" not in self.min_scores:
            ratio = formulas.compute_recall(counts)
        else:
            ratio = formulas.compute_fbeta(counts, self.beta)
        objective = xp.where(is_feasible, ratio.compute_quotient(0.0), -1)
        tied_indices = xp.where(objective == objective.max())[0]
        # Among ties in precision, the last step has the highest recall. Otherwise the first has the lowest fp.
        return int(tied_indices[-1] if constrains_only_recall else tied_indices[0])


def compute_score_gaps(steps: Steps, scores: str, has_float64_bins: bool) -> tuple[Array, Array]:
    """Return each step's minimum score and the next lower step's maximum score, which is NaN for the last step."""
    max_scores = steps.max_scores
    if has_float64_bins and scores in {"logits", "log_softmax"}:
        # Bins are adjacent, and a probability represents their float64 edge only to within its rounding error.
        rounding_error = np.minimum(2e-15 * (1 + abs(max_scores) + np.exp(max_scores.clip(max=20))), 1e-9)
        max_scores = np.maximum(max_scores - rounding_error, steps.min_scores)
    next_scores = np.full_like(max_scores, math.nan)
    next_scores[:-1] = max_scores[1:]
    return steps.min_scores, next_scores


def find_separating_thresholds(min_scores: Array, next_scores: Array, scores: str) -> Array:
    """Return thresholds that accept `min_scores` and reject `next_scores`, or NaN where none exists.

    They are probabilities unless `scores` is "raw".
    """
    low, high = next_scores.astype(np.float64), min_scores.astype(np.float64)
    if scores == "raw":
        return high
    thresholds = np.full(len(high), math.nan)
    with np.errstate(all="ignore"):
        # The round trip through a probability can move a score out of its gap, so try several candidates.
        midpoint = np.where(low > -math.inf, (low + high) / 2, high - 1)
        # The user's sigmoid or softmax also rounds, so for logits the midpoint of the gap is the safest.
        preferred_candidates = (high, midpoint) if scores == "probabilities" else (midpoint, high)
        for candidate in (*preferred_candidates, high - 1, low + 1, np.full_like(high, -math.inf)):
            threshold = _to_probabilities(candidate, scores).clip(0, 1)
            score_threshold = to_score_unit(threshold, scores).astype(min_scores.dtype)
            separates = (score_threshold <= min_scores) & ~(score_threshold <= next_scores)
            separates &= scores != "logits" or (threshold > 0) & (threshold < 1)
            thresholds = np.where(np.isnan(thresholds) & separates, threshold, thresholds)
            if not np.isnan(thresholds).any():
                break
    return thresholds


def _to_probabilities(values: Array, scores: str) -> Array:
    if scores == "logits":
        return np.asarray(1 / (1 + np.exp(-values)))
    return np.exp(values) if scores == "log_softmax" else values
