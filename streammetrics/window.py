"""Scores of the latest batches."""

from typing import Any, TypeVar

from streammetrics.core.accumulator import Accumulator, get_definition
from streammetrics.core.stores import CounterStore
from streammetrics.definitions.curves import CurvesDefinition
from streammetrics.definitions.queued_curves import CurvesWindowDefinition
from streammetrics.definitions.wrappers import CounterWindowDefinition, WindowDefinition

R = TypeVar("R", covariant=True)


class Window(Accumulator[R]):
    """Counts as another accumulator would, over the latest batches only, as for a live training curve.

    Windows that are merged, or totalled over ranks, line up from the newest batch back.

    Args:
        accumulator: Any accumulator. Its settings are taken, and its counts are not.
        batches: The number of updates in the window.

    >>> import streammetrics as sm
    >>> recent = Window(sm.Binary(), batches=2)
    >>> for prediction in (0, 0, 0, 1):
    ...     recent.update([prediction], [1])
    >>> recent.compute().accuracy()
    0.5
    """

    def __init__(self, accumulator: Accumulator[R], batches: int) -> None:
        inner_definition: Any = get_definition(accumulator, "Window")
        definition_class: Any = (
            CurvesWindowDefinition if isinstance(inner_definition, CurvesDefinition) else WindowDefinition
        )
        if inner_definition.supports_fast_path and isinstance(inner_definition.create_store(), CounterStore):
            definition_class = CounterWindowDefinition
        self._init_wrapper(definition_class(inner_definition, batches), accumulator)

    def update(self, *arguments: Any, **keywords: Any) -> None:
        """Counts a batch, given as the wrapped accumulator takes it, and evicts the oldest if the window is full."""
        self._update_wrapped(arguments, keywords)
