"""For the `pytorch_lightning` package: log any accumulator, and keep validation under DDP exact."""

from pytorch_lightning import Callback

from streammetrics.compat.base import AsMetric
from streammetrics.integrations.lightning_hooks import PaddingHooks

__all__ = ["AsMetric", "DropPadding"]


class DropPadding(PaddingHooks, Callback):
    """Keeps the rows that Lightning repeats, to even out the ranks, from the metrics of validation and testing.

    Every `Trainer` has one by default. One that you pass takes its place, and also makes checkpoints hold the
    total of each persistent metric, and not rank 0's share.

    Args:
        enabled: With False, repeated rows are counted.

    >>> callbacks = [DropPadding(enabled=False)]
    """
