"""The hooks of `DropPadding`. They import neither `lightning` nor `pytorch_lightning`, so both can share them."""

import importlib
import inspect
import os
import sys
import warnings
from functools import partial
from typing import Any

from torch.utils.data import DistributedSampler

from streammetrics.core import distributed
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.loaders import UnknownLayoutError, find_shard_layout
from streammetrics.core.loaders.inspection import RankInfo
from streammetrics.core.padding import ShardLayout
from streammetrics.core.registry import ACCUMULATOR_REGISTRY
from streammetrics.core.topology import find_loader_rank_info
from streammetrics.integrations import lightning_checkpoints as checkpoints
from streammetrics.integrations.evaluation import BatchRowCounts, Evaluation
from streammetrics.integrations.lightning_loaders import EvaluationLoaders
from streammetrics.integrations.object_search import find_instances

NO_LOADERS = EvaluationLoaders([], [])


def import_adapter(name: str) -> Any:
    """A module's `__getattr__`. Every `Trainer` loads the entry point, which must not depend on compat or Numba."""
    if name not in ("AsMetric", "AsMetricCollection"):
        raise AttributeError(f"streammetrics' Lightning integration has no attribute {name!r}.")
    return getattr(importlib.import_module("streammetrics.compat.as_metric_collection"), name)


class PaddingHooks:
    def __init__(self, enabled: bool = True) -> None:
        self.enabled, self._is_default = enabled, False
        self._evaluation: Evaluation | None = None
        self._shards: list[ShardLayout | None] = []
        self._loaders = NO_LOADERS
        self._callback_index = 0  # its original index in `trainer.callbacks`
        self._last_registry_size: int | None = None  # when a search found no metrics
        self._saves_totals: bool | None = None  # whether any rank has counts to save, once the ranks have agreed
        self._has_exception = False

    @classmethod
    def defaults(cls) -> list[Any]:
        """The callbacks that Lightning adds to every trainer, through this package's entry point."""
        if os.environ.get("STREAMMETRICS_DROP_PADDING") == "0":
            return []
        callback = cls()
        callback._is_default = True
        return [callback]

    def _is_active(self, trainer: Any) -> bool:
        """Whether this is the active `DropPadding`. One that the user passes overrides the default."""
        padding_callbacks = [callback for callback in trainer.callbacks if isinstance(callback, PaddingHooks)]
        return min(padding_callbacks, key=lambda callback: callback._is_default, default=None) is self

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._saves_totals, self._has_exception = None, False

    def _prepare_ranks(self, trainer: Any, pl_module: Any) -> None:
        """Run the collective setup in a hook that all ranks call, which is not guaranteed of the checkpoint hook."""
        if self._is_active(trainer) and trainer.world_size > 1:
            if self._saves_totals is None and distributed.is_initialized():
                has_counts = bool(ACCUMULATOR_REGISTRY and checkpoints.find_saved_accumulators(pl_module))
                self._saves_totals = trainer.strategy.reduce_boolean_decision(has_counts, all=False)
            _declare_shard(trainer, pl_module, trainer.train_dataloader if trainer.training else None)

    def _start_evaluation(self, trainer: Any, pl_module: Any) -> None:
        self._stop_tracking(trainer, warn=False)
        self._prepare_ranks(trainer, pl_module)
        if not (self.enabled and self._is_active(trainer)):
            return
        if not ACCUMULATOR_REGISTRY:
            self._last_registry_size = 0
            return
        try:
            self._loaders = EvaluationLoaders.from_trainer(trainer)
        except UnknownLayoutError as error:
            if trainer.world_size > 1 and (metrics := _find_metrics(trainer, pl_module)):
                _warn_about_padding([name for name, _ in metrics], error.reason)
            return
        if not _may_be_sharded(trainer, self._loaders.loaders):
            return
        _declare_shard(trainer, pl_module, next(iter(self._loaders.loaders), None))
        evaluation = Evaluation(partial(_find_metrics, trainer, pl_module))
        if not evaluation.names:
            self._last_registry_size = len(ACCUMULATOR_REGISTRY)
            return
        self._shards = [_find_shard_or_warn(loader, evaluation.names) for loader in self._loaders.loaders]
        if not any(self._shards):
            return
        step = pl_module.test_step if trainer.testing else pl_module.validation_step
        if "dataloader_iter" in inspect.signature(step).parameters:
            _warn_about_padding(evaluation.names, "the step takes dataloader_iter, which hides its batches")
            return
        # Other callbacks may update metrics in any hook, so this one runs first during the evaluation.
        self._evaluation, self._callback_index = evaluation, trainer.callbacks.index(self)
        trainer.callbacks = [self, *(callback for callback in trainer.callbacks if callback is not self)]
        evaluation.start_step([], self._is_padded(0, 0))

    def _start_batch(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        if batch_idx == 0:
            _declare_loader(pl_module, dataloader_idx)
        if self._last_registry_size not in (None, len(ACCUMULATOR_REGISTRY)):  # A metric was created since.
            self._start_evaluation(trainer, pl_module)
        if self._evaluation is None:
            return
        if self._loaders.structure is None:
            counts = BatchRowCounts.from_shard(self._shards[dataloader_idx], batch_idx)
            self._evaluation.start_step([(batch, counts)], self._is_padded(dataloader_idx, batch_idx + 1))
        else:  # An exhausted loader yields None.
            loader_batches = zip(self._loaders.split_batch(batch), self._shards, strict=False)
            batches = [
                (loader_batch, BatchRowCounts.from_shard(shard, batch_idx))
                for loader_batch, shard in loader_batches
                if loader_batch is not None
            ]
            self._evaluation.start_step(batches, False)

    def _is_padded(self, loader_index: int, batch_index: int) -> bool:
        """Whether this batch is padded. Past the loader's batch limit, check the first batch of the next loader."""
        if self._loaders.structure is not None or loader_index == len(self._shards):
            return False
        if batch_index < self._loaders.batch_limits[loader_index]:
            return BatchRowCounts.from_shard(self._shards[loader_index], batch_index).is_padded
        return self._is_padded(loader_index + 1, 0)

    def _end_epoch(self, trainer: Any, pl_module: Any) -> None:
        _declare_loader(pl_module, None)
        self._prepare_ranks(trainer, pl_module)  # for metrics that were made during the epoch
        if self._evaluation:
            self._evaluation.end_last_step(self._shards)

    def _end_evaluation(self, trainer: Any, pl_module: Any) -> None:
        self._stop_tracking(trainer, warn=not trainer.sanity_checking)

    def _stop_tracking(self, trainer: Any, warn: bool) -> None:
        evaluation, self._evaluation, self._loaders = self._evaluation, None, NO_LOADERS
        self._last_registry_size = None
        if evaluation:
            other_callbacks = [callback for callback in trainer.callbacks if callback is not self]
            trainer.callbacks = [
                *other_callbacks[: self._callback_index],
                self,
                *other_callbacks[self._callback_index :],
            ]
            evaluation.end_evaluation(warn)

    on_train_start = on_train_epoch_end = _prepare_ranks
    on_validation_start = on_test_start = _start_evaluation
    on_validation_batch_start = on_test_batch_start = _start_batch
    on_validation_epoch_end = on_test_epoch_end = _end_epoch
    on_validation_end = on_test_end = _end_evaluation

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._has_exception = True
        self._stop_tracking(trainer, warn=False)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_active(trainer):
            return
        if trainer.world_size == 1 or not distributed.is_initialized():
            if ACCUMULATOR_REGISTRY:
                checkpoints.save_totals(pl_module, checkpoint, sync=False)
        elif self._saves_totals:
            if self._has_exception and not checkpoints.wait_for_all_ranks(str(trainer.global_step)):
                warnings.warn("The checkpoint has no totals of metrics, since only some ranks save it.", stacklevel=2)
                return
            _declare_shard(trainer, pl_module, None)
            checkpoints.save_totals(pl_module, checkpoint, sync=True)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._is_active(trainer):
            checkpoints.load_totals(pl_module, checkpoint, is_resuming=trainer.state.fn == "fit")

    def __getstate__(self) -> dict[str, Any]:
        """Omit the evaluation in progress, which a copy of the trainer is not running."""
        return vars(self) | {"_evaluation": None, "_loaders": NO_LOADERS}


def _may_be_sharded(trainer: Any, loaders: list[Any]) -> bool:
    samplers = (getattr(loader, "sampler", None) for loader in loaders)
    return trainer.world_size > 1 or any(isinstance(sampler, DistributedSampler) for sampler in samplers)


def _find_metrics(trainer: Any, pl_module: Any) -> list[tuple[str, Accumulator[Any]]]:
    roots: dict[str, Any] = {}
    for owner in (pl_module, trainer.datamodule, *trainer.callbacks):
        if not isinstance(owner, PaddingHooks):
            name = type(owner).__name__
            roots[f"{name}[{len(roots)}]" if name in roots else name] = owner
    matches = find_instances(Accumulator, roots, checkpoints.SKIPPED_ATTRIBUTES)
    return [(path.partition(".accumulators[")[0], accumulator) for path, accumulator in matches]


def _declare_loader(pl_module: Any, loader_index: int | None) -> None:
    """Tell each `AsMetricCollection` which loader is running, so that it can reject being logged for two."""
    if module := sys.modules.get("streammetrics.compat.as_metric_collection"):
        for metric in pl_module.modules():
            if isinstance(metric, module.AsMetricCollection):
                metric._loader_index = loader_index


def _declare_shard(trainer: Any, pl_module: Any, loader: Any) -> None:
    """Set this rank's shard in each accumulator's topology, for replica detection."""
    if not ACCUMULATOR_REGISTRY:
        return
    arguments = trainer.distributed_sampler_kwargs or {}
    is_from_mesh = arguments.get("num_replicas", trainer.world_size) < trainer.world_size
    shard = RankInfo(arguments["rank"], arguments["num_replicas"]) if is_from_mesh else find_loader_rank_info(loader)
    if shard:
        for _, accumulator in _find_metrics(trainer, pl_module):
            accumulator._update_topology(shard=shard, is_from_mesh=is_from_mesh)


def _find_shard_or_warn(loader: Any, names: list[str]) -> ShardLayout | None:
    if not hasattr(loader, "batch_sampler"):
        return None  # Lightning pads only a DataLoader.
    try:
        return find_shard_layout(loader)
    except UnknownLayoutError as error:
        _warn_about_padding(names, error.reason)
    except Exception as error:  # The callback is on by default, so an unsupported loader must not raise.
        _warn_about_padding(names, f"the loader could not be read ({error!r})")
    return None


def _warn_about_padding(names: list[str], reason: str) -> None:
    warnings.warn(
        f"{', '.join(dict.fromkeys(names))} may count rows that are repeated to even out the ranks: {reason}. "
        "Use sm.EvaluationBatchSampler, which repeats none. "
        "If none is repeated, pass DropPadding(enabled=False) to the Trainer.",
        stacklevel=2,
    )
