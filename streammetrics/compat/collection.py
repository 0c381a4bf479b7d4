"""torchmetrics' `MetricCollection`, with less overhead per batch."""

from collections.abc import Iterable
from typing import Any

import torch
import torchmetrics
from torch.compiler import is_dynamo_compiling

from streammetrics.compat.base import Adapter
from streammetrics.compat.counted import CountedMetric
from streammetrics.compat.fused import try_fused_update
from streammetrics.compat.signatures import SignatureCopyingMetric
from streammetrics.compat.tables import BatchCache
from streammetrics.compat.torchmetrics_internals import HAS_KNOWN_INTERNALS


class MetricCollection(torchmetrics.MetricCollection):
    """Several metrics that are given the same batches. Those with equal settings count each batch once.

    Each metric still has counts of its own, so it can be updated, logged or reset by itself.

    Args:
        metrics: A metric, or a list or dict of them. They may be compat, torchmetrics or custom metrics.
        additional_metrics: Further metrics, if `metrics` is a metric or a list.
        prefix: Prepended to each name in the results.
        postfix: Appended to each name in the results.
        compute_groups: As in torchmetrics. A list is ignored if any metric is a compat metric: those need no groups.

    >>> from streammetrics.compat import BinaryPrecision, BinaryRecall
    >>> both = MetricCollection([BinaryPrecision(), BinaryRecall()])
    >>> both(torch.tensor([0.9, 0.2]), torch.tensor([1, 1]))
    {'BinaryPrecision': tensor(1.), 'BinaryRecall': tensor(0.5000)}
    """

    def _init_compute_groups(self) -> None:
        super()._init_compute_groups()
        if getattr(self, "_groups_checked", False) and any(isinstance(metric, Adapter) for metric in self.children()):
            self._enable_compute_groups, self._groups, self._groups_checked = False, {}, False

    def drop_padding(self, sampler: object) -> None:
        """Exclude the rows that a distributed `sampler`, or a loader with one, repeats. Requires compat metrics."""
        for metric in self._list_adapters("drop_padding"):
            metric.drop_padding(sampler)

    def set_process_group(self, group: Any) -> None:
        """Set the `ProcessGroup` or one-dimensional `DeviceMesh` to reduce over. Requires compat metrics."""
        for metric in self._list_adapters("set_process_group"):
            metric.set_process_group(group)

    def _list_adapters(self, method_name: str) -> list[Any]:
        metrics = dict(self.named_children())
        if foreign_names := [name for name, metric in metrics.items() if not isinstance(metric, Adapter)]:
            raise ValueError(f"{foreign_names[0]} has no {method_name}. Call it on the other metrics one by one.")
        return list(metrics.values())

    def _group_by_definition(self, with_scores: bool) -> Iterable[tuple[list[Any], list[Any]]] | None:
        """Return (metrics, first accumulators) for each definition and target encoding.

        Return None unless all are compat metrics that override neither `update` nor `compute`. If `with_scores`, all
        must also be `CountedMetric`s without hooks, and those that a kernel can score form separate groups.
        """
        if not HAS_KNOWN_INTERNALS:
            return None
        groups: dict[Any, tuple[list[Any], list[Any]]] = {}
        metrics: Any = self._modules
        for metric in metrics.values():
            # An `isinstance` of an abstract class, or a few attributes of a module, cost as much as a small batch.
            metric_class, attributes = type(metric), metric.__dict__
            if (
                CountedMetric if with_scores else SignatureCopyingMetric
            ) not in metric_class.__mro__ or metric_class._has_overrides:
                return None
            if with_scores and (attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]):
                return None
            accumulator = (
                metric._get_owned_accumulators() if "_borrowed" in attributes else attributes["accumulators"]
            )[0]
            local_state = accumulator._local_states[0]
            key = local_state.definition, local_state.one_hot, with_scores and metric._get_score_key() is None
            group = groups.get(key) or groups.setdefault(key, ([], []))
            group[0].append(metric)
            group[1].append(accumulator)
        return groups.values()

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Update every metric. Each receives all positional arguments, and the keywords that it accepts."""
        if kwargs or len(args) != 2 or is_dynamo_compiling() or not (groups := self._group_by_definition(False)):
            super().update(*args, **kwargs)
            return
        preds, target = args
        for metrics, accumulators in groups:
            if len(metrics) == 1 or CountedMetric not in type(metrics[0]).__mro__:
                for metric in metrics:
                    metric.update(preds, target)
            elif try_fused_update(metrics, accumulators, preds, target, False) is None:
                batch_cache: BatchCache = {}
                for metric in metrics:
                    metric._forward_batch(preds, target, batch_cache, with_value=False)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Accumulate a batch as `update` does, and return each metric's value for that batch alone."""
        if kwargs or len(args) != 2 or is_dynamo_compiling() or not (groups := self._group_by_definition(True)):
            return super().forward(*args, **kwargs)
        (preds, target), batch_cache = args, BatchCache()
        for metrics, accumulators in groups:
            values = try_fused_update(metrics, accumulators, preds, target, True)
            for index, metric in enumerate(metrics):
                metric.__dict__["_forward_cache"] = (
                    values[index] if values else metric._forward_batch(preds, target, batch_cache)
                )
        prefix, postfix = self.prefix or "", self.postfix or ""
        return {prefix + name + postfix: metric.__dict__["_forward_cache"] for name, metric in self._modules.items()}
