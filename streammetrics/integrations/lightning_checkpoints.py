"""Stores the total of a Lightning module's accumulators in its checkpoint, and restores it."""

import pickle
import sys
import warnings
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from streammetrics.core import distributed
from streammetrics.core.accumulator import Accumulator
from streammetrics.integrations.object_search import find_instances

CHECKPOINT_KEY = "streammetrics"
SKIPPED_ATTRIBUTES = frozenset(["_trainer", "trainer", "_fabric"])  # These reference the entire object graph.
EXCEPTION_TIMEOUT = timedelta(seconds=30)


class SavedAccumulator(NamedTuple):
    accumulator: Accumulator[Any]
    metric: Any = None  # the persistent compat metric that holds it


def find_saved_accumulators(module: Any) -> dict[str, SavedAccumulator]:
    """Return the native accumulators of `module`, and those of its persistent metrics, by attribute path."""
    compat = sys.modules.get("streammetrics.compat.base")  # Without it, there is no compat metric to find.
    target_types: Any = (Accumulator, compat.Adapter) if compat else Accumulator
    saved_accumulators = {}
    for raw_path, value in find_instances(target_types, {"": module}, SKIPPED_ATTRIBUTES):
        path = raw_path.replace("._orig_mod", "").removeprefix(".")  # A run may resume with or without torch.compile.
        if isinstance(value, Accumulator):
            saved_accumulators[path] = SavedAccumulator(value)
        elif value._saved and value.sync_on_compute:
            for index, accumulator in enumerate(value.accumulators):
                saved_accumulators[f"{path}.accumulators[{index}]"] = SavedAccumulator(accumulator, value)
    return saved_accumulators


def save_totals(module: Any, checkpoint: dict[str, Any], sync: bool) -> None:
    """With `sync`, every rank enters the same collectives, whatever its own module and `checkpoint` hold."""
    saved_accumulators, totals = find_saved_accumulators(module), {}
    if sync:
        saved_accumulators = _create_missing_accumulators(saved_accumulators) | saved_accumulators
    for path, (accumulator, metric) in sorted(saved_accumulators.items()):
        try:
            totals[path] = accumulator._encode_total(sync, getattr(metric, "process_group", None))
        except ValueError as error:  # It is raised on every rank, and must not prevent saving the weights.
            warnings.warn(f"The checkpoint has no total of {path}. {error}", stacklevel=2)
    if totals:
        checkpoint[CHECKPOINT_KEY] = totals
    # `load_from_checkpoint` reads only the state_dict, which some strategies fill on rank 0 alone.
    total_by_accumulator = {saved_accumulators[path].accumulator: total for path, total in totals.items()}
    metric_ids = {id(metric) for _, metric in saved_accumulators.values() if metric is not None}
    for name, metric in module.named_modules(remove_duplicate=False):
        key = f"{name}.accumulators"
        if id(metric) in metric_ids and key in checkpoint.get("state_dict", ()):
            states = [total_by_accumulator.get(accumulator) for accumulator in metric.accumulators]
            if all(states):
                checkpoint["state_dict"][key] = metric._pack_states(states)


def _create_missing_accumulators(saved_accumulators: Mapping[str, SavedAccumulator]) -> dict[str, SavedAccumulator]:
    """Return an empty copy of each accumulator that some rank lacks, unless it has its own process group."""
    paths = {
        path
        for path, (accumulator, metric) in saved_accumulators.items()
        if accumulator._get_process_group(getattr(metric, "process_group", None)) is None
    }
    paths_by_rank = _gather_objects(paths)
    if not (missing_paths := set.union(*paths_by_rank) - set.intersection(*paths_by_rank)):
        return {}
    import cloudpickle  # type: ignore[import-untyped]

    copies = {
        path: cloudpickle.dumps(saved_accumulators[path].accumulator._create_empty_copy())
        for path in paths & missing_paths
    }
    return {
        path: SavedAccumulator(pickle.loads(data))
        for rank_copies in _gather_objects(copies)
        for path, data in rank_copies.items()
    }


def _gather_objects(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def wait_for_all_ranks(key: str) -> bool:
    """Whether every rank calls this within the timeout. It uses no collective, since some ranks may be inside one."""
    try:
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        keys = [f"{CHECKPOINT_KEY}/{key}/{rank}" for rank in range(dist.get_world_size())]
        store.set(keys[dist.get_rank()], "")
        try:
            store.wait(keys, EXCEPTION_TIMEOUT)
        except RuntimeError:
            store.delete_key(keys[dist.get_rank()])  # A late rank must also time out.
            raise
    except (AttributeError, RuntimeError):
        return False
    return True


def load_totals(module: Any, checkpoint: Mapping[str, Any], is_resuming: bool) -> None:
    """Native accumulators are training state, like an optimizer's, so only `fit()` restores them."""
    totals = checkpoint.get(CHECKPOINT_KEY, {})
    saved_accumulators = find_saved_accumulators(module) if totals else {}
    for path, state in totals.items():
        accumulator, metric = saved_accumulators.get(path, (None, None))
        try:
            if accumulator is not None and (is_resuming or metric is not None):
                accumulator.load_state_dict(state)
            elif is_resuming and not (distributed.is_initialized() and dist.get_rank()):
                warnings.warn(f"The counts of {path} are not restored. Create it in __init__ or setup.", stacklevel=2)
        except ValueError as error:
            warnings.warn(f"The counts of {path} are not restored. {error}", stacklevel=2)
