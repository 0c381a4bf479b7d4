"""A drop-in replacement for torchmetrics: `import streammetrics.compat as torchmetrics`.

The names in `__all__`, and the function of each such class, run on streammetrics' kernels. Every other name and
module is torchmetrics' own. docs/torchmetrics.md lists what differs.

>>> import torch
>>> accuracy = Accuracy(task="multiclass", num_classes=3)
>>> accuracy(torch.tensor([2, 1, 0, 1]), torch.tensor([2, 1, 0, 0]))
tensor(0.7500)
"""

import torchmetrics

from streammetrics.compat import classification, module_aliases
from streammetrics.compat import functional as functional
from streammetrics.compat.aggregation import MeanMetric
from streammetrics.compat.base import AsMetric
from streammetrics.compat.classification import *  # noqa: F403
from streammetrics.compat.collection import MetricCollection

__all__ = ["AsMetric", "MeanMetric", "MetricCollection"]
__all__ += classification.__all__

module_aliases.register_replacement(torchmetrics.MeanMetric, MeanMetric)
module_aliases.register_replacement(torchmetrics.MetricCollection, MetricCollection)
module_aliases.install_aliases()
__getattr__ = module_aliases.make_fallback_getattr("torchmetrics")
