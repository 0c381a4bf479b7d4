"""The base class of all accumulators."""

from __future__ import annotations

import copy
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, NoReturn, TypeVar

from torch.compiler import is_dynamo_compiling

from streammetrics.core import checkpoint, custom_op, distributed, migrations, registry
from streammetrics.core.definition import MetricDefinition
from streammetrics.core.loaders import find_shard_layout
from streammetrics.core.local_state import LocalState
from streammetrics.core.padding import OVERRUN_MESSAGE, UNDETECTED_PADDING_MESSAGE
from streammetrics.core.settings import ACCUMULATOR_CLASSES, is_accumulator_settings
from streammetrics.core.state import LoadedTotal, LocalSnapshot, compute_checksum, flatten_state
from streammetrics.core.topology import Group, find_loader_rank_info, to_process_group
from streammetrics.inputs import checks, errors
from streammetrics.inputs.batch import Batch
from streammetrics.inputs.options import StoredIndex
from streammetrics.kernels.spec import OVERRUN_FLAG
from streammetrics.kernels.threads import make_fork_safe
from streammetrics.kernels.transaction import Transaction

R = TypeVar("R", covariant=True)
A = TypeVar("A", bound="Accumulator[Any]")
FAST_PATH_KEYWORDS = {"weight", "groups"}
INTERNAL_ATTRIBUTES = {"_handle", "_local_states", "_lock", "_definition", "_members", "_has_warned"}


class Accumulator(Generic[R]):
    """The base class of metrics that count batches with `update()` and return a result from `compute()`.

    Accumulators are plain objects, like optimisers: they are not modules, and have no device. They add with `+`,
    pickle, and can be shared by threads. Every change is atomic, even under KeyboardInterrupt. To write your
    own, subclass `Sums`.

    >>> import streammetrics as sm
    >>> monday, tuesday = sm.Binary(), sm.Binary()
    >>> monday.update([0.9, 0.2], [1, 1])
    >>> tuesday.update([0.7, 0.6], [1, 1])
    >>> (monday + tuesday).compute().recall()
    0.75
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("streammetrics."):
            ACCUMULATOR_CLASSES[cls.__name__] = cls

    def __init__(self, definition: MetricDefinition[R], local_states: list[LocalState] | None = None) -> None:
        self._definition = definition
        self._local_states = local_states or [LocalState(definition)]  # A collection passes its members'.
        self._has_warned = False
        self._lock = threading.RLock()  # Reentrant, since a signal handler may run while its thread holds it.
        self._handle = custom_op.create_handle(registry.register_accumulator(self))

    def _init_wrapper(self, definition: MetricDefinition[R], inner_accumulator: Accumulator[Any]) -> None:
        """Initialize a wrapper with the shard layout and topology of `inner_accumulator`."""
        Accumulator.__init__(self, definition)
        self._local_states[0].progress = inner_accumulator._local_states[0].progress.create_restarted_copy()
        self._local_states[0].topology = inner_accumulator._local_states[0].topology

    def _set_lock(self, lock: Any) -> None:
        """Replace the lock, so that the members of a collection share one."""
        self._lock = lock

    def update(self, preds: Any, target: Any, *, weight: Any = None) -> None:
        """Counts a batch. It runs no collective, and does not synchronize with a GPU.

        Args:
            preds: The model's scores or labels: a tensor on any device, an array, a list, a column or a table.
            target: The true labels, in any of those forms.
            weight: One number for the batch, for each row or for each sample. A weight of 2 counts it twice.

        Raises:
            ValueError: If the shapes do not match or, on the CPU, a sample is invalid. The state is unchanged.
        """
        if not self._try_fast_update(preds, target, weight):
            self._submit_update((preds, target), {"weight": weight})

    def _try_fast_update(self, preds: Any, target: Any = None, weight: Any = None, groups: Any = None) -> bool:
        """Run the cached fast path, and return False if there is none or it declines the inputs.

        Python overhead dominates for small batches, so this builds its request without the loop of `run_fast_paths`.
        """
        if is_dynamo_compiling() or not (fast_path := (local_state := self._local_states[0]).fast_path):
            return False
        with self._lock:
            run_requests, strict = fast_path.run_requests, local_state.definition.strict
            return (
                run_requests(
                    fast_path.address, preds, target, weight, groups, local_state.progress, local_state.store, strict
                )
                > 0
            )

    def _update_wrapped(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        """Implement `update` for a wrapper, which accepts the arguments of the wrapped accumulator."""
        is_supported = 0 < len(arguments) <= 2 and keywords.keys() <= FAST_PATH_KEYWORDS
        if not (is_supported and self._try_fast_update(*arguments, **keywords)):
            self._submit_update(arguments, keywords)

    def _submit_update(self, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> None:
        if is_dynamo_compiling():
            custom_op.call_update_op(self._handle, arguments, keywords)
        else:
            self._update_eagerly(arguments, keywords, True)

    @make_fork_safe
    def _update_eagerly(self, arguments: Sequence[Any], keywords: Mapping[str, Any], can_raise: bool) -> None:
        batch = self._definition.make_batch(*arguments, **keywords)
        batch.context.can_raise = can_raise
        with self._lock:
            if not (self._definition.supports_fast_path and self._local_states[0].try_fast_update(batch)):
                self._update_local_states(batch, transaction := Transaction())
                transaction.commit()

    def _update_local_states(self, batch: Batch, transaction: Transaction) -> None:
        self._local_states[0].update_store(batch, transaction)

    @make_fork_safe
    def compute(self, *, sync: bool = True, group: Group = None, reset: bool = False) -> R:
        """The scores of everything counted. Under torch.distributed every rank must call it, and gets the total.

        Args:
            sync: With False, it uses only this process's counts, and no other rank need call it.
            group: The `ProcessGroup` or one-dimensional `DeviceMesh` to total over. By default it is that of
                `set_process_group`, or else all ranks.
            reset: Whether to reset the counts afterwards, as at the end of an epoch.

        Raises:
            InvalidSamplesError: If samples were invalid on a GPU or under torch.compile, where `update()` cannot raise.
        """
        with self._lock:
            state = [snapshot for total in self._compute_totals(sync, group, summary=True) for snapshot in total.local]
            if any(local_state.progress.may_include_padding for local_state in self._local_states):
                warnings.warn(UNDETECTED_PADDING_MESSAGE.format(name=self), stacklevel=3)
            if reset:
                self.reset()
        if any(snapshot.counts[OVERRUN_FLAG] for snapshot in state):
            raise ValueError(OVERRUN_MESSAGE)
        result = self._definition.compute_result(state)
        if any(invalid_counts := self._definition.get_invalid_counts(state)):
            raise errors.make_deferred_error(
                invalid_counts, result, has_means=bool(self._definition.keywords - {"ids"})
            )
        if not self._has_warned and (warning := self._definition.get_warning(result)):
            self._has_warned = True
            warnings.warn(warning, stacklevel=3)
        return result

    def _compute_totals(self, sync: bool, group: Group, summary: bool) -> list[LocalSnapshot]:
        """Return one snapshot for each local state, whose `local` field is the total, including loaded totals."""
        snapshots = [local_state.take_snapshot(summary) for local_state in self._local_states]
        if (
            sync
            and distributed.is_initialized()
            and distributed.has_multiple_ranks(group := self._get_process_group(group))
        ):
            return distributed.synchronize_snapshots(self._local_states, snapshots, self._definition.settings, group)
        return [
            snapshot._replace(local=snapshot.compute_total(), loaded_totals=()) if snapshot.loaded_totals else snapshot
            for snapshot in snapshots
        ]

    def _get_process_group(self, group: Group = None) -> Any:
        if group is not None:
            return to_process_group(group)
        groups = {local_state.topology.process_group for local_state in self._local_states} - {None}
        if len(groups) > 1:
            raise ValueError(
                f"The members have {len(groups)} different process groups, but must share one. "
                "Call set_process_group on the Collection."
            )
        return next(iter(groups), None)

    def set_process_group(self, group: Group) -> None:
        """Sets the ranks that `compute()` and `state_dict()` total over. It survives `reset()`, but not pickling.

        Args:
            group: A `ProcessGroup` or a one-dimensional `DeviceMesh`, whose ranks count different samples. Under
                tensor parallelism, that is the data-parallel dimension. None restores the default, which is all ranks.
        """
        self._update_topology(process_group=to_process_group(group))

    def _update_topology(self, **fields: Any) -> None:
        for local_state in self._local_states:
            local_state.topology = local_state.topology._replace(**fields)

    def reset(self) -> None:
        """Clears all counts. The settings, `drop_padding` and `set_process_group` persist."""
        with self._lock:
            transaction = Transaction()
            for local_state in self._local_states:
                local_state.reset_state(transaction)
            transaction.commit()

    def drop_padding(self, sampler: object) -> None:
        """Excludes the rows that a loader repeats to pad the ranks to equal length. It persists across `reset()`.

        Give `update()` each batch once, with its rows in order, and reset between epochs. `EvaluationBatchSampler`
        repeats no rows, and has no such rules. With any loader, ranks that read the same shard and have equal counts,
        as under tensor parallelism, then count once.

        Args:
            sampler: A `DataLoader`, also one from Accelerate or Fabric, whose rows may then be kept whole or
                flattened. Or a sampler, whose rows must be kept whole.

        Raises:
            ValueError: On several ranks, if it is not one loader or sampler, or its padding cannot be determined.
        """
        shard = find_shard_layout(sampler)
        with self._lock:
            transaction = Transaction()
            for local_state in self._local_states:
                transaction.add_assignment(local_state, "progress", local_state.progress.copy_with_shard(shard))
            transaction.commit()
            self._update_topology(shard=find_loader_rank_info(sampler))

    @make_fork_safe
    def merge(self: A, other: A) -> A:
        """Adds the counts of `other`, which must have the same settings, to this accumulator, and returns it."""
        if not isinstance(other, Accumulator):
            raise TypeError(f"other must be an accumulator to be merged, but got a {type(other).__name__}.")
        if difference := self._definition.settings.describe_difference(other._definition.settings):
            raise ValueError(f"These accumulators cannot be merged: {difference}.")
        with other._lock:
            snapshots = [local_state.take_snapshot() for local_state in other._local_states]
        with self._lock:
            transaction = Transaction()
            for local_state, snapshot in zip(self._local_states, snapshots, strict=True):
                local_state.merge_snapshot(snapshot, transaction)
            transaction.commit()
        return self

    def __add__(self: A, other: A) -> A:
        return copy.copy(self).merge(other) if isinstance(other, Accumulator) else NotImplemented

    def __radd__(self: A, other: int) -> A:
        return copy.copy(self) if isinstance(other, int) and other == 0 else NotImplemented  # for sum()

    @make_fork_safe
    def state_dict(self, *, sync: bool = True, group: Group = None) -> dict[str, Any]:
        """The counts as tensors and plain values, for a checkpoint. Under torch.distributed every rank must call it.

        Args:
            sync: By default it gives the total over the ranks, which counts once however many of them load it.
                With False it gives only this process's counts, and no other rank need call it.
            group: The `ProcessGroup` or one-dimensional `DeviceMesh` to total over. By default it is that of
                `set_process_group`, or else all ranks.
        """
        if not sync:
            with self._lock:
                return self._encode_snapshots([local_state.take_snapshot() for local_state in self._local_states])
        total = self._encode_total(True, group)
        return total if self._get_process_group(group) is None else checkpoint.embed_checksum(total)

    @make_fork_safe
    def _encode_total(self, sync: bool, group: Group) -> dict[str, Any]:
        """Encode a total that counts once, however many ranks load it. Without `sync`, it has only local counts."""
        with self._lock:
            return self._encode_snapshots(
                [_to_loaded_total(total) for total in self._compute_totals(sync, group, summary=False)]
            )

    def _encode_snapshots(self, snapshots: list[LocalSnapshot]) -> dict[str, Any]:
        return checkpoint.encode_state_dict(self._definition.settings, snapshots[0])

    def _decode_snapshots(self, state_dict: Mapping[str, Any]) -> list[LocalSnapshot]:
        return [checkpoint.decode_state_dict(state_dict, self._definition)]

    @make_fork_safe
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replaces the counts with those from `state_dict()`, on any number of ranks.

        Raises:
            ValueError: If the state has other settings or a newer format, or is damaged. Nothing changes.
        """
        snapshots = self._decode_snapshots(state)
        with self._lock:
            transaction = Transaction()
            for local_state, snapshot in zip(self._local_states, snapshots, strict=True):
                local_state.load_snapshot(snapshot, transaction)
            transaction.commit()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return checkpoint.convert_tensors_to_arrays(self.state_dict(sync=False)) | {
                "process": [local_state.get_process_state() for local_state in self._local_states],
                "definitions": [
                    accumulator._create_empty_copy()
                    for accumulator in self._definition.user_accumulators
                    if accumulator is not self
                ],
                "extras": self._get_extra_attributes(),
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        checkpoint.check_format(state)
        state = migrations.migrate_format_1_pickle(state) if state["format"] == 1 else state
        self.__dict__.update(state["extras"])
        with checks.allow_any_size():
            self._init_from_settings(migrations.migrate_settings(state["settings"]), iter(state["definitions"]))
        self.load_state_dict(state)
        for local_state, process_state in zip(self._local_states, state["process"], strict=True):
            local_state.restore_process(**process_state)

    def _init_from_settings(self, settings: dict[str, Any], user_accumulators: Iterator[Accumulator[Any]]) -> None:
        """Call the constructor of `settings["kind"]`, bypassing any override in a subclass."""
        arguments = {
            name: _to_constructor_argument(name, value, user_accumulators)
            for name, value in settings.items()
            if name != "kind"
        }
        ACCUMULATOR_CLASSES[settings["kind"]].__init__(self, **arguments)

    def __copy__(self: A) -> A:
        clone = self._create_empty_copy().merge(self)
        for source, destination in zip(self._local_states, clone._local_states, strict=True):
            destination.progress, destination.label_ndim = copy.copy(source.progress), source.label_ndim
        return clone

    def __deepcopy__(self: A, memo: dict[int, Any]) -> A:
        """Copy through the pickle state, and also preserve the topology, including the process group."""
        clone: A = object.__new__(type(self))
        memo[id(self)] = clone
        clone.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        for source, destination in zip(self._local_states, clone._local_states, strict=True):
            destination.topology = source.topology
        return clone

    def _get_extra_attributes(self) -> dict[str, Any]:
        """Return the attributes that a user or a subclass has added."""
        return {name: value for name, value in self.__dict__.items() if name not in INTERNAL_ATTRIBUTES}

    def _create_empty_copy(self: A) -> A:
        clone = object.__new__(type(self))
        clone.__dict__.update(self._get_extra_attributes())
        Accumulator.__init__(clone, self._definition)
        clone._local_states[0].topology = self._local_states[0].topology
        return clone

    def __repr__(self) -> str:
        return str(self._definition.settings)

    # torchmetrics' calling conventions raise an error that names the replacement.

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError("An accumulator is not callable. Use update(preds, target), then compute().")

    @property
    def to(self) -> NoReturn:
        """Not needed: an accumulator counts on whichever device each batch is on."""
        raise AttributeError("An accumulator needs no to(), cuda() or cpu(): it follows the device of each batch.")

    cuda = cpu = to


def _to_loaded_total(total: LocalSnapshot) -> LocalSnapshot:
    """Wrap `total` in a `LoadedTotal` whose ID derives from its checksum, so that ranks can deduplicate it."""
    state = [snapshot.to_host() for snapshot in total.local]
    total_id = (total.state_id + (compute_checksum(flatten_state(state)) << 24)) % 2**62
    return total._replace(local=[], loaded_totals=[LoadedTotal(state, total_id, 0)])


def _to_constructor_argument(name: str, value: Any, user_accumulators: Iterator[Accumulator[Any]]) -> Any:
    """Convert the stored setting `value` to a constructor argument."""
    if not isinstance(value, dict):
        return StoredIndex(value) if name == "ignore_index" and isinstance(value, int) else value
    if not is_accumulator_settings(value):
        return {key: _to_constructor_argument("", item, user_accumulators) for key, item in value.items()}
    if value["kind"] == "Sums":
        return next(user_accumulators)
    inner_accumulator = object.__new__(ACCUMULATOR_CLASSES[value["kind"]])
    inner_accumulator._init_from_settings(value, user_accumulators)
    return inner_accumulator


def get_definition(accumulator: Accumulator[R], wrapper_name: str) -> MetricDefinition[R]:
    if not isinstance(accumulator, Accumulator):
        raise ValueError(f"{wrapper_name} takes an accumulator, such as Multiclass(10), and not {accumulator!r}.")
    return accumulator._definition
