"""The definition of a span: a maximal run of tags that join. `Grammar` specifies which tags join."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streammetrics.kernels.spec import Array, CountSpec, Labels

# The columns of `Grammar.table`. Two tags join if the first's OUTGOING_LINK equals the second's INCOMING_LINK.
ENTITY_TYPE, OUTGOING_LINK, INCOMING_LINK, CAN_START, CAN_END = range(5)
SPECIAL_TYPE = -2  # the entity type of a token such as "[PAD]"; as a target, token accuracy excludes it
NO_ENTITY = (-1, -1, -2, 0, 0)


@dataclass(frozen=True, eq=False)
class Grammar:
    table: Array  # (tags, 5)
    type_count: int

    def add_no_answer_tag(self) -> "Grammar":
        """Return a grammar with an extra non-entity tag, which represents a missing prediction."""
        return Grammar(np.vstack([self.table, NO_ENTITY]), self.type_count)

    @cached_property
    def spec(self) -> CountSpec:
        """The counters: tp, fn and fp for each type, then three token counts.

        Those are all tokens, correct tokens, and tokens from a format-1 state, which did not count correct ones.
        """
        return CountSpec(Labels(self.type_count), Labels(self.type_count), matrix=False, extra_counter_count=3)
