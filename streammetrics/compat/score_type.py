"""Decides whether scores of undeclared type are logits or probabilities."""

MAX_INSIDE_TO_OUTSIDE_RATIO = 10  # At this ratio of in-range to out-of-range scores, logits are not proved.


def check_logits_are_proved(outside_count: float, inside_count: float) -> None:
    """Raise if `outside_count` (scores that cannot be probabilities) is positive but small next to `inside_count`."""
    if 0 < MAX_INSIDE_TO_OUTSIDE_RATIO * outside_count <= inside_count:
        raise ValueError(
            f"{outside_count:,.0f} of {outside_count + inside_count:,.0f} scores are not probabilities: they lie "
            "outside 0 to 1, or their row does not sum to 1. That is too few to prove that the scores are logits. "
            'If they are, pass scores="logits". If not, correct those values, and pass scores="probabilities".'
        )
