"""A `torchmetrics.Metric` whose state is in accumulators, not in tensors of its own."""

import copy
import io
import math
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.plot import plot_single_or_multi_val

from streammetrics.compat import foreign_states
from streammetrics.compat.torchmetrics_internals import HAS_KNOWN_INTERNALS, RESET_ATTRIBUTES
from streammetrics.core import distributed, duplicates
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.loaders.inspection import get_process_rank_info
from streammetrics.core.topology import Group
from streammetrics.kernels.devices import CPU, to_tensor
from streammetrics.kernels.transaction import Transaction

R = TypeVar("R")
STATE_KEY = "accumulators"
STATE_OVERHEAD_BYTES = 2**14  # for a stored state's settings and framing
SHARED_STATE_KEY = "_loan"
IMMUTABLE_ATTRIBUTES = {
    *("threshold", "top_k", "ignore_index", "multidim_average", "num_classes", "num_labels", "n_bins"),
    *("scores", "max_bytes", "one_hot", "class_dim", "on_invalid"),
}
UNSUPPORTED_ARGUMENTS = {
    "compute_on_cpu": "state follows the input's device and does not grow past a limit",
    "dist_sync_on_step": "forward() never synchronizes ranks; call compute() for a total",
    "dist_sync_fn": "totals go through torch.distributed; choose ranks with process_group",
    "distributed_available_fn": "totals go through torch.distributed; turn them off with sync_on_compute=False",
}


def is_defined_in_streammetrics(definition: Any) -> bool:
    return getattr(definition, "__module__", "").startswith("streammetrics.")


class _TrueWithHint(int):
    """torchmetrics' `Running` swaps registered state, so it must reject compat metrics. Its error prints this value."""

    def __str__(self) -> str:
        return "True. For the latest batches of a streammetrics metric, use streammetrics.Window"


class Adapter(Metric):
    """The base class of compat metrics. Each built-in subclass defines `update`, `compute` and `_forward_batch`."""

    __jit_unused_properties__: ClassVar[list[str]] = [
        *Metric.__jit_unused_properties__,
        "update_called",
        SHARED_STATE_KEY,
    ]
    __hash__ = object.__hash__

    is_differentiable = False
    full_state_update: Any = _TrueWithHint(1)

    _has_overrides = False  # True if a user's subclass overrides `update` or `compute`.
    _borrowed = False  # True if `accumulators` belong to the first metric of the compute group.
    _in_forward = False
    _is_synced, _to_sync = False, True  # defaults, in case torchmetrics renames these attributes

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._has_overrides = not (
            HAS_KNOWN_INTERNALS and is_defined_in_streammetrics(cls.update) and is_defined_in_streammetrics(cls.compute)
        )

    def __init__(self, accumulators: list[Accumulator[Any]], **kwargs: Any) -> None:
        for name, reason in UNSUPPORTED_ARGUMENTS.items():
            if kwargs.get(name):
                raise ValueError(f"{name}={kwargs[name]!r} is not supported: {reason}.")
        super().__init__(**kwargs)
        if not HAS_KNOWN_INTERNALS:
            self.compute_with_cache = False  # A load or a merge could not clear it.
        self.accumulators, self._saved, self._float = accumulators, False, torch.float32
        self._register_shared_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `copy.copy` passes the state without pickling it, so `_PickledByValue` is still wrapped.
        super().__setstate__(
            {
                name: attribute.value if type(attribute) is _PickledByValue else attribute
                for name, attribute in state.items()
            }
        )
        self._register_shared_state()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RESET_ATTRIBUTES:
            self.__dict__[name] = value  # `Module.__setattr__` would search parameters, buffers and children.
        elif name in IMMUTABLE_ATTRIBUTES and name in vars(self):
            raise AttributeError(f"{name} determines the counts, so it cannot be changed. Create a new metric.")
        elif name == SHARED_STATE_KEY:
            self._share_accumulators(getattr(value, "accumulators", self.accumulators))
        else:
            super().__setattr__(name, value)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot `val`, by default the value of `compute()`. Return the figure and its axes."""
        bounds = self.plot_lower_bound, self.plot_upper_bound
        value, name = self.compute() if val is None else val, type(self).__name__
        return plot_single_or_multi_val(value, ax, self.higher_is_better, *bounds, self.plot_legend_name, name)

    # torchmetrics' wrappers cache, copy and synchronise registered state, which only a user's subclass can have.

    def _wrap_update(self, update: Callable[..., Any]) -> Callable[..., Any]:
        return super()._wrap_update(update) if self._has_overrides else update

    def _wrap_compute(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        return super()._wrap_compute(compute) if self._has_overrides else compute

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulate a batch, and return the value of that batch alone. After an exception nothing is counted."""
        forward_batch = self._forward_with_overrides if self._has_overrides else self._forward_batch
        if is_dynamo_compiling():
            forward_batch = torch.compiler.disable(forward_batch)
        value = self.__dict__["_forward_cache"] = forward_batch(*args, **kwargs)
        return value

    def _forward_batch(self, *args: Any, **kwargs: Any) -> Any:
        """Implement `forward` for a class that does not override `update` or `compute`."""
        raise NotImplementedError

    def _forward_with_overrides(self, *args: Any, **kwargs: Any) -> Any:
        """Run torchmetrics' `forward`. Its `reset()` swaps in empty accumulators while it scores the batch."""
        states = {
            name: copy.copy(state) if isinstance(state, list) else state.clone()
            for name, state in self.metric_state.items()
        }
        totals, saved_attributes = self._get_owned_accumulators(), vars(self) | states
        declaring_class = next(
            base_class for base_class in type(self).__mro__ if "full_state_update" in vars(base_class)
        )
        updates_twice, self._in_forward = (
            bool(self.full_state_update) and not is_defined_in_streammetrics(declaring_class),
            True,
        )
        try:
            with self._override_full_state_update(updates_twice):
                value = super().forward(*args, **kwargs)
            if not updates_twice:
                _merge_batch_accumulators(totals, self.accumulators)
            return value
        except BaseException:
            del saved_attributes[SHARED_STATE_KEY]
            vars(self).update(saved_attributes)
            raise
        finally:
            self.accumulators, self._in_forward = totals, False

    @contextmanager
    def _override_full_state_update(self, value: bool) -> Iterator[None]:
        """Temporarily set `full_state_update`, on which torchmetrics' `forward` and `merge_state` branch."""
        attributes = vars(self)
        previous_attributes = {name: attributes[name] for name in attributes.keys() & {"full_state_update"}}
        attributes["full_state_update"] = value
        try:
            yield
        finally:
            del attributes["full_state_update"]
            attributes.update(previous_attributes)

    def _increment_update_count(self) -> None:
        if not (self._has_overrides or is_dynamo_compiling()):  # A Python counter would recompile every step.
            self.__dict__["_update_count"] += 1

    def _compute_total(self, accumulator: Accumulator[R]) -> R:
        sync = self.sync_on_compute and self._to_sync and not self._in_forward
        return accumulator.compute(sync=sync, group=self.process_group)

    def _to_tensor(self, value: Any, device: torch.device | None = None) -> Tensor:
        """Convert `value` to a tensor on `device`, or on its current device if None. Floats get the metric's dtype."""
        if type(value) is np.float64 and self._float is torch.float32 and (device is None or device == CPU):
            return torch.from_numpy(np.array(value, np.float32))  # the common case, at half the cost
        tensor = to_tensor(value)
        return tensor.to(device or tensor.device, self._float if tensor.is_floating_point() else tensor.dtype)

    @property
    def update_called(self) -> bool:
        """Whether anything has been counted or loaded since the last reset."""
        return super().update_called or self.accumulators[0]._local_states[0].progress.row_count > 0

    def reset(self) -> None:
        """Clear all counts."""
        super().reset()
        self._is_synced = False
        if self._in_forward:
            self.accumulators = [_create_batch_accumulator(accumulator) for accumulator in self.accumulators]
            return
        transaction = Transaction()
        for accumulator in self._get_owned_accumulators():
            with accumulator._lock:
                for local_state in accumulator._local_states:
                    local_state.reset_state(transaction)
        transaction.commit()

    def drop_padding(self, sampler: object) -> None:
        """Exclude the rows that a distributed `sampler`, or a loader with one, repeats."""
        for accumulator in self.accumulators:
            accumulator.drop_padding(sampler)

    def set_process_group(self, group: Group) -> None:
        """Set the ranks to reduce over: a `ProcessGroup` or a one-dimensional `DeviceMesh`. It is not pickled."""
        for accumulator in self.accumulators:
            accumulator.set_process_group(group)

    def merge_state(self, incoming_state: Any) -> None:
        """Add the counts of `incoming_state`, a metric with the same class and settings."""
        if not isinstance(incoming_state, type(self)):
            raise ValueError(f"merge_state takes another {type(self).__name__}, not a {type(incoming_state).__name__}.")
        for accumulator, incoming_accumulator in zip(
            self._get_owned_accumulators(), incoming_state.accumulators, strict=True
        ):
            accumulator.merge(incoming_accumulator)
        with self._override_full_state_update(False):
            super().merge_state(incoming_state.metric_state)
        self._computed = None

    def set_dtype(self, dst_type: Any) -> "Adapter":
        """Set the dtype of floating-point results. Counts are exact with any dtype."""
        self._float = torch.empty(0).type(dst_type).dtype
        return self

    # `MetricCollection` updates only the first metric of a compute group and assigns its registered states to the
    # others. `SHARED_STATE_KEY` is a dummy state that carries a reference to `self.accumulators`.

    def _register_shared_state(self) -> None:
        default = torch.full((), math.nan, device=CPU)
        if HAS_KNOWN_INTERNALS:
            self._defaults[SHARED_STATE_KEY], self._persistent[SHARED_STATE_KEY], self._reductions[SHARED_STATE_KEY] = (
                default,
                False,
                _any_one,
            )
        else:
            self.add_state(SHARED_STATE_KEY, default, _any_one)

    def _apply(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        module = super()._apply(*args, **kwargs)
        self._register_shared_state()  # Its default stays on the CPU.
        return module

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Group = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        """Until `unsync()`, `state_dict()` and torchmetrics' state attributes give the total over the ranks."""

        def gather_state(state: Tensor, group: Group) -> Any:
            # The dummy state has no data to gather, and the process group's back end may reject CPU tensors.
            return (
                [state]
                if hasattr(state, "accumulators")
                else (dist_sync_fn or gather_all_tensors)(state, group=resolved_group)
            )

        resolved_group = self.accumulators[0]._get_process_group(process_group or self.process_group)
        super().sync(gather_state, resolved_group, should_sync, distributed_available)
        if should_sync and distributed.is_initialized() and not HAS_KNOWN_INTERNALS:
            self._is_synced = True

    def unsync(self, should_unsync: bool = True) -> None:
        """Restore this rank's local state after `sync()`."""
        super().unsync(should_unsync)
        self._is_synced &= not should_unsync

    @property
    def _loan(self) -> Tensor:
        # NaN equals nothing, so a collection never groups metrics only because their first batches agree.
        shared_state = torch.full((), math.nan, device=CPU)
        shared_state.accumulators = self.accumulators  # type: ignore[attr-defined]
        return shared_state

    def _share_accumulators(self, shared_accumulators: list[Accumulator[Any]]) -> None:
        if shared_accumulators is self.accumulators:
            return
        if [accumulator._definition.settings.values for accumulator in shared_accumulators] != [
            accumulator._definition.settings.values for accumulator in self.accumulators
        ]:
            raise ValueError(
                f"{type(self).__name__} has different settings from the first metric of its compute group. "
                "Omit the compute_groups argument."
            )
        self.accumulators, self._borrowed = shared_accumulators, True

    def _get_owned_accumulators(self) -> list[Any]:
        """Return the accumulators for modification. Those shared from another metric are copied first."""
        if self._borrowed:
            self.accumulators, self._borrowed = [copy.copy(accumulator) for accumulator in self.accumulators], False
        return self.accumulators

    # Checkpoints.

    def persistent(self, mode: bool = False) -> None:
        """Set whether `state_dict()` includes the counts."""
        super().persistent(mode)
        self._saved = mode
        self._register_shared_state()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._saved:
            destination[prefix + STATE_KEY] = self._pack_states([*map(self._encode_state, self.accumulators)])

    def _encode_state(self, accumulator: Accumulator[Any]) -> dict[str, Any]:
        """With several ranks, encode the total only inside `sync_context`, since often only one rank saves."""
        if self._is_synced or get_process_rank_info().world_size == 1:
            return accumulator._encode_total(self._is_synced, self.process_group)
        state = accumulator.state_dict(sync=False)
        is_partial_state = self.sync_on_compute and duplicates.compute_fingerprint(
            accumulator._local_states[0].take_snapshot().local
        )
        return state | {"rank": get_process_rank_info().rank} if is_partial_state else state

    def _pack_states(self, states: list[dict[str, Any]]) -> Tensor:
        # Counts are stored twice at most: this process's own, and a loaded total.
        counter_count = sum(accumulator._definition.counter_count for accumulator in self.accumulators)
        return _serialize_states(states, 2 * 8 * counter_count + STATE_OVERHEAD_BYTES)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        stored_states = state_dict.pop(prefix + STATE_KEY, None)
        # A user's subclass may reuse these names.
        registered_names = {*self.metric_state, *dict(self.named_parameters()), *dict(self.named_buffers())}
        foreign_names = [
            name for name in foreign_states.STATE_NAMES if prefix + name in state_dict and name not in registered_names
        ]
        if foreign_names and stored_states is None:
            torchmetrics_states = {name: state_dict.pop(prefix + name) for name in foreign_names}
            stored_states = foreign_states.convert_states(self, self.accumulators, torchmetrics_states)
        if stored_states is not None:
            states = _deserialize_states(stored_states) if isinstance(stored_states, Tensor) else stored_states
            if len(states) != len(self.accumulators):
                raise ValueError("The state and this metric differ in `scores`. Use the settings it was saved with.")
            for accumulator, state in zip(self._get_owned_accumulators(), states, strict=True):
                accumulator._create_empty_copy().load_state_dict(state)  # a dry run, so that an error changes none
            for accumulator, state in zip(self.accumulators, states, strict=True):
                accumulator.load_state_dict(state)
                accumulator._local_states[0].loaded_state_rank = state.get("rank", -1)
            self._computed = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _any_one(shared_states: Tensor) -> Tensor:
    return shared_states[0]


def _create_batch_accumulator(accumulator: Accumulator[R]) -> Accumulator[R]:
    """Return an empty accumulator with the epoch progress and the target encoding of `accumulator`."""
    clone = accumulator._create_empty_copy()
    for local_state, clone_state in zip(accumulator._local_states, clone._local_states, strict=True):
        clone_state.progress = copy.copy(local_state.progress)
        local_state.copy_target_encoding(clone_state)
        clone_state.set_padding_callback(
            local_state.count_unpadded_rows
        )  # An integration may be inferring this batch's padding.
    return clone


def _merge_batch_accumulators(totals: list[Accumulator[Any]], batch_accumulators: list[Accumulator[Any]]) -> None:
    """Merge each of `batch_accumulators` into its entry of `totals`, in one transaction."""
    transaction = Transaction()
    for total, batch_accumulator in zip(totals, batch_accumulators, strict=True):
        for total_state, batch_state in zip(total._local_states, batch_accumulator._local_states, strict=True):
            total_state.merge_snapshot(batch_state.take_snapshot(), transaction)
            transaction.add_assignment(total_state, "progress", batch_state.progress)
            transaction.add_assignment(total_state, "label_ndim", batch_state.label_ndim)
    transaction.commit()


def _serialize_states(states: list[dict[str, Any]], min_bytes: int) -> Tensor:
    """Serialize `states` into one uint8 tensor, since safetensors stores only tensors.

    It is padded to `min_bytes`, because torch.distributed.checkpoint loads in place into a new metric's tensor.
    """
    torch.save(states, file := io.BytesIO())
    frame_bytes = file.tell().to_bytes(8, "little") + file.getvalue()
    return torch.frombuffer(bytearray(frame_bytes.ljust(min_bytes, b"\0")), dtype=torch.uint8)


def _deserialize_states(packed: Tensor) -> Any:
    frame_bytes = packed.numpy(force=True).tobytes()
    try:
        payload_length = int.from_bytes(frame_bytes[:8], "little")
        return torch.load(io.BytesIO(frame_bytes[8 : 8 + payload_length]), weights_only=True)
    except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
        raise ValueError("The metric's stored state is damaged. Load another copy.") from error


class AsMetric(Adapter, Generic[R]):
    """Makes any accumulator a `torchmetrics.Metric`, which Lightning can log.

    `update()` and a call take the accumulator's arguments. A call also computes the batch's score, which
    synchronizes with a GPU.

    Args:
        accumulator: The accumulator to wrap. The metric updates a copy of it.
        score: Maps the accumulator's result to a number, an array or a dict of them. It may be a lambda.
        kwargs: `process_group` and `sync_on_compute`, as for any torchmetrics metric.

    >>> import streammetrics as sm
    >>> recall = AsMetric(sm.Binary(), lambda result: result.recall())
    >>> recall([0.9, 0.2], [1, 1])
    tensor(0.5000)
    """

    def __init__(self, accumulator: Accumulator[R], score: Callable[[R], Any], **kwargs: Any) -> None:
        if not isinstance(accumulator, Accumulator):
            raise ValueError(f"AsMetric takes an accumulator, such as Multiclass(10), and not {accumulator!r}.")
        # A copy, so that two metrics made from one accumulator do not count each batch twice.
        super().__init__([copy.copy(accumulator)], **kwargs)
        self.score = score

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if "<" in getattr(self.score, "__qualname__", ""):  # "<lambda>" or "<locals>", which pickle cannot name
            state["score"] = _PickledByValue(self.score)
        return state

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Accumulate a batch."""
        self._get_owned_accumulators()[0].update(*args, **kwargs)
        self._increment_update_count()

    def _forward_batch(self, *args: Any, **kwargs: Any) -> Any:
        batch_accumulator = self.accumulators[0]._create_empty_copy()
        for local_state, batch_state in zip(
            self.accumulators[0]._local_states, batch_accumulator._local_states, strict=True
        ):
            local_state.copy_target_encoding(batch_state)
        batch_accumulator._has_warned = True  # Only `compute()` warns.
        batch_accumulator.update(*args, **kwargs)
        value = self._compute_score(batch_accumulator.compute(sync=False))
        self.update(*args, **kwargs)
        return value

    def _compute_score(self, result: R) -> Any:
        value = self.score(result)
        if isinstance(value, dict):
            return {name: self._to_tensor(score, self.device) for name, score in value.items()}
        return self._to_tensor(value, self.device)

    def result(self) -> R:
        """Return the accumulator's result object, over all ranks."""
        return self._compute_total(self.accumulators[0])  # type: ignore[no-any-return]

    def compute(self) -> Any:
        """Return the score of all accumulated batches, over all ranks."""
        return self._compute_score(self.result())


class _PickledByValue:
    """Pickles `value` with cloudpickle, which supports functions and classes that have no importable name."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # type: ignore[import-untyped]

        return pickle.loads, (cloudpickle.dumps(self.value),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.value, memo)
