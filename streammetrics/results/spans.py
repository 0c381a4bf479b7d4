"""The scores of entity spans."""

from typing import Any

from streammetrics.results.base import declare_score
from streammetrics.results.classification import ClassScores
from streammetrics.results.formulas import Ratio


class SpanResult(ClassScores):
    """What `Spans.compute()` returns. The classes are the entity types, and the default average is micro.

    `n` and `support` count true spans. Only `accuracy()` counts tokens.

    >>> import streammetrics as sm
    >>> spans = sm.Spans(["O", "B-PER", "I-PER"])
    >>> spans.update([["B-PER", "O", "O", "B-PER"]], [["B-PER", "I-PER", "O", "B-PER"]])
    >>> result = spans.compute()
    >>> result.classes, result.n, result.f1()
    (['PER'], 2, 0.5)
    """

    _default_average = "micro"

    @declare_score(higher_is_better=True)
    def accuracy(self) -> float:
        """The fraction of tokens whose tag is correct, "O" included, so it is usually far above F1.

        Special tokens such as "[PAD]" in the target are left out.
        It is NaN if some of the tokens come from a state that was saved before correct tokens were counted.
        """
        return self._finalize_scalar_score(self._compute_accuracy_ratio().compute_quotient())

    def _compute_accuracy_ratio(self) -> Ratio:
        # The extra counters are: all tokens, correct tokens, and tokens whose correctness is unknown.
        extra_counters = self._counters.extra_counters
        token_count = extra_counters[..., 0]
        if extra_counters.shape[-1] == 1:
            return Ratio(0 * token_count, 0 * token_count)
        return Ratio(extra_counters[..., 1], token_count * (extra_counters[..., 2] == 0))

    @property
    def _accuracy_support(self) -> Any:
        return self._counters.extra_counters[0].item()

    def _compute_overall_scores(self) -> dict[str, float]:
        return {"accuracy": self.accuracy()}
