"""Entity-level scores for sequence tagging."""

from collections.abc import Iterable
from typing import Literal

from streammetrics.core.accumulator import Accumulator
from streammetrics.core.definition import get_or_create_definition
from streammetrics.definitions.spans import SpanDefinition
from streammetrics.inputs.options import OnInvalid
from streammetrics.results.spans import SpanResult


class Spans(Accumulator[SpanResult]):
    """Precision, recall and F1 of entities. A span is right when its start, end and type all are.

    `preds` and `target` are (sentences, tokens) ids or lists of tags, and `preds` may be (sentences, tokens, tags)
    logits. A `weight` is one for each sentence.

    Args:
        tags: The tags in the order of their ids, such as "O", "B-PER" and "I-PER", or an `id2label` mapping.
        scheme: By default a stray "I-" opens a span, as in conlleval. With a scheme, only well-formed spans count.
        ignore_index: A target that marks padding or sub-words. A span continues across them.
        on_invalid: The invalid-token policy. "raise" is an error, "wrong" takes an unknown predicted tag to be no
            entity, and "skip" leaves the token out.

    >>> spans = Spans(["O", "B-PER", "I-PER"])
    >>> spans.update([["B-PER", "I-PER", "O"], ["B-PER", "O"]], [["B-PER", "I-PER", "O"], ["B-PER", "I-PER"]])
    >>> spans.compute().f1()
    0.5
    """

    def __init__(
        self,
        tags: Iterable[str],
        *,
        scheme: Literal["IOB2", "IOBES", "BILOU"] | None = None,
        ignore_index: int | str | None = -100,
        on_invalid: OnInvalid = "raise",
    ) -> None:
        super().__init__(get_or_create_definition(SpanDefinition, tags, scheme, ignore_index, on_invalid))
