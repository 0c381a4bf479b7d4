"""Scores for each slice of the data."""

from typing import Any, TypeVar

from streammetrics.core.accumulator import Accumulator, get_definition
from streammetrics.core.definition import MetricDefinition
from streammetrics.definitions.counts import ClassifierDefinition
from streammetrics.definitions.curves import CurvesDefinition
from streammetrics.definitions.discovered_counts import DiscoveredCountsDefinition
from streammetrics.definitions.discovered_curves import DiscoveredCurvesDefinition
from streammetrics.definitions.discovered_groups import DiscoveredGroupsDefinition
from streammetrics.definitions.queued_curves import GroupedCurvesDefinition
from streammetrics.definitions.wrappers import FusedGroups, PartitionedGroups
from streammetrics.inputs import checks
from streammetrics.inputs.classes import ClassDeclaration, Classes
from streammetrics.results.grouped import GroupedResult as GroupedResult

R = TypeVar("R", covariant=True)


class Grouped(Accumulator[GroupedResult[R]]):
    """Counts as another accumulator would, for each group: AUROC by user, or F1 by language.

    Its result maps each group to its own result, and has `overall`, `worst()`, `mean()` and `gap()`.

    Args:
        accumulator: Any accumulator. Its settings are taken, and its counts are not.
        groups: A count, a list of names, or a list of integers. By default the groups are discovered from the data:
            text, or any 64-bit integer. The result then lists them in sorted order. Curves store the scores of all
            discovered groups within one `max_bytes`, and other accumulators take as many groups as fit in 2 GiB. An
            update above either limit raises a ValueError, and changes nothing.

    >>> import streammetrics as sm
    >>> by_language = Grouped(sm.Binary(), ["en", "fr"])
    >>> by_language.update([1, 1, 0, 1], [1, 1, 1, 1], groups=["en", "en", "fr", "fr"])
    >>> by_language.compute().worst("recall")
    ('fr', 0.5)
    >>> by_user = Grouped(sm.BinaryCurves())
    >>> by_user.update([0.1, 0.9, 0.6, 0.4], [0, 1, 0, 1], groups=[907, 907, 31, 31])
    >>> list(by_user.compute()), by_user.compute().mean("auroc", weighted=True)
    ([31, 907], 0.5)
    """

    def __init__(self, accumulator: Accumulator[R], groups: ClassDeclaration | None = None) -> None:
        group_names = None if groups is None else Classes(groups, min_count=1, argument="groups")
        self._init_wrapper(_create_grouped_definition(get_definition(accumulator, "Grouped"), group_names), accumulator)

    def update(self, *arguments: Any, groups: Any = None, **keywords: Any) -> None:
        """Counts a batch, given as the wrapped accumulator takes it.

        Args:
            groups: One group for the batch, or one for each row. `Binary`, `Multiclass` and `Multilabel` also take
                one for each sample. Groups on a GPU cause a synchronization, except for curves, and for those three
                with declared groups.
        """
        keywords["groups"] = groups
        self._update_wrapped(arguments, keywords)


def _create_grouped_definition(inner_definition: MetricDefinition[R], groups: Classes | None) -> MetricDefinition[Any]:
    if "Grouped" in inner_definition.settings.kinds:
        raise ValueError("Grouped cannot wrap another Grouped. Declare one group for each combination of the two.")
    if groups is None:
        if isinstance(inner_definition, CurvesDefinition):
            return DiscoveredCurvesDefinition(inner_definition)
        if isinstance(inner_definition, ClassifierDefinition):
            return DiscoveredCountsDefinition(inner_definition)
        return DiscoveredGroupsDefinition(inner_definition)
    definition_class: Any = (
        GroupedCurvesDefinition if isinstance(inner_definition, CurvesDefinition) else PartitionedGroups
    )
    definition = (
        FusedGroups(inner_definition, groups)
        if isinstance(inner_definition, ClassifierDefinition)
        else definition_class(inner_definition, groups)
    )
    checks.check_state_size(definition.counter_count, "Use fewer groups, or confusion_matrix=False.")
    return definition
