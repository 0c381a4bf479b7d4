"""For the `lightning` package: log any accumulator, and keep validation under DDP exact."""

from typing import TYPE_CHECKING

from lightning.pytorch import Callback

from streammetrics.integrations.lightning_hooks import PaddingHooks, import_adapter

if TYPE_CHECKING:
    from streammetrics.compat.as_metric_collection import AsMetricCollection
    from streammetrics.compat.base import AsMetric
else:
    __getattr__ = import_adapter

__all__ = ["AsMetric", "AsMetricCollection", "DropPadding"]


class DropPadding(PaddingHooks, Callback):
    """Keeps the rows that Lightning repeats, to even out the ranks, from the metrics of validation and testing.

    It also counts tensor-parallel replicas once, and makes checkpoints hold the total of each persistent metric and
    of each accumulator on the module. Every `Trainer` has one by default, and one that you pass replaces it.

    Args:
        enabled: With False, repeated rows are counted. Replicas and checkpoints are handled in any case.

    >>> callbacks = [DropPadding(enabled=False)]
    """
