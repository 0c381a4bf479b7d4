"""Named views of a vector of counters."""

from typing import Any, NamedTuple, TypeAlias

from streammetrics.kernels.spec import HEADER_SIZE, INVALID_COUNTER_COUNT, CountSpec

Values: TypeAlias = Any  # an array, a tensor or a NumPy scalar


def get_header(counts: Values) -> Values:
    """Return the invalid-sample counts and the flags, whose indices `spec` defines."""
    return counts[:HEADER_SIZE]


def get_invalid_counts(counts: Values) -> Values:
    """Return the number of excluded samples for each kind of invalid input."""
    return counts[:INVALID_COUNTER_COUNT]


def get_body(counts: Values) -> Values:
    """Return the counters after the header."""
    return counts[HEADER_SIZE:]


class Margins(NamedTuple):
    """The per-class counts that are stored instead of a confusion matrix."""

    tp: Values
    fn: Values
    fp: Values


class TopKHits(NamedTuple):
    """The top-1 errors whose true class is in the top k."""

    by_truth: Values
    by_prediction: Values


class CounterView:
    """Writable views of one body of counters, or of several along leading axes, as an array or a tensor."""

    __slots__ = ("body", "spec")

    def __init__(self, spec: CountSpec, body: Values) -> None:
        self.spec, self.body = spec, body

    @classmethod
    def from_grouped_counts(cls, spec: CountSpec, counts: Values) -> "CounterView":
        """Return a view of the whole vector `counts`, with the groups along a leading axis."""
        return cls(spec, get_body(counts).reshape(-1, spec.body_size))

    @property
    def matrix(self) -> Values:
        """The matrix, with shape (true class, predicted class or bin) after an axis for any columns.

        With `spec.unanswered`, the last predicted class counts the unanswered samples.
        """
        spec, body = self.spec, self.body
        shape = (spec.columns, spec.target.size, spec.width) if spec.columns else (spec.target.size, spec.width)
        return body[..., : spec.table_size].reshape((*body.shape[:-1], *shape))

    @property
    def margins(self) -> Margins:
        """The tp, fn and fp of each class. Requires `spec.matrix` to be False."""
        body, width, class_count = self.body, self.spec.width, self.spec.target.size
        return Margins(
            body[..., :class_count],
            body[..., width : width + class_count],
            body[..., 2 * width : 2 * width + class_count],
        )

    @property
    def unanswered(self) -> Values:
        """The number of samples with no prediction, per column if there are any. Requires `spec.unanswered`."""
        return self.matrix[..., -1].sum(-1) if self.spec.matrix else self.body[..., self.spec.table_size - 1]

    def get_top_k_hits(self, k: int) -> TopKHits:
        spec = self.spec
        start = spec.table_size + 2 * spec.top_k.index(k) * spec.width
        truth_offset, prediction_offset = start, start + spec.width
        class_count = spec.target.size
        return TopKHits(
            self.body[..., truth_offset : truth_offset + class_count],
            self.body[..., prediction_offset : prediction_offset + class_count],
        )

    @property
    def exact_match_counts(self) -> Values:
        """The counts of rows with and without an error. Requires `spec.columns`."""
        return self.body[..., self.spec.table_size : self.spec.table_size + 2]

    @property
    def extra_counters(self) -> Values:
        """The trailing counters, which the counting kernels do not write."""
        return self.body[..., self.spec.body_size - self.spec.extra_counter_count : self.spec.body_size]
