"""An accumulator that updates and computes several named accumulators together."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

from torch.compiler import is_dynamo_compiling

from streammetrics.core import checkpoint
from streammetrics.core.accumulator import Accumulator, get_definition
from streammetrics.core.fast_paths import run_fast_paths
from streammetrics.core.state import LocalSnapshot
from streammetrics.definitions.collection import CollectionDefinition
from streammetrics.inputs import checks
from streammetrics.inputs.batch import Batch
from streammetrics.kernels.spec import MeanMask
from streammetrics.kernels.sums import find_mean_fast_path
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.collection import CollectionResult


class Collection(Accumulator[CollectionResult]):
    """Several accumulators that are updated, totalled over ranks, saved and reset together.

    A batch that one member rejects is counted by none. `collection[name]` is the member, which can be updated alone.

    Args:
        members: The accumulators by name. The collection counts into copies of them.

    >>> import streammetrics as sm
    >>> val = Collection({"class": sm.Multiclass(3), "loss": sm.Mean()})
    >>> val.update([0, 1, 2, 2], [0, 1, 2, 1], loss=[0.5, 0.25, 0.25, 2.0])
    >>> scores = val.compute(reset=True).to_dict("val/")
    >>> scores["val/class/accuracy"], scores["val/loss"]
    (0.75, 0.75)
    """

    _definition: CollectionDefinition

    def __init__(self, members: Mapping[str, Accumulator[Any]]) -> None:
        if not isinstance(members, Mapping) or not members or not all(isinstance(name, str) for name in members):
            raise ValueError('Collection takes a dict of accumulators by name, such as {"loss": Mean()}.')
        for member in members.values():
            get_definition(member, "Collection")
        checks.check_state_size(
            sum(member._definition.counter_count for member in members.values()), "Use fewer or smaller members."
        )
        self._members = {name: copy.copy(member) for name, member in members.items()}
        definition = CollectionDefinition({name: member._definition for name, member in self._members.items()})
        super().__init__(
            definition,
            [local_state for name in definition.members for local_state in self._members[name]._local_states],
        )
        self._set_lock(self._lock)

    def _set_lock(self, lock: Any) -> None:
        self._lock = lock
        for member in self._members.values():
            member._set_lock(lock)

    def __getitem__(self, name: str) -> Any:
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def update(self, preds: Any = None, target: Any = None, *, weight: Any = None, **named: Any) -> None:
        """Counts a batch in every member.

        Args:
            preds: For every member but the means and those that get a tuple, as is `target`.
            weight: For every member. Or a mapping from member name, as in `{"loss": token_count}`: a member that it
                omits is unweighted, and a `Mean` that it names counts every value with that weight.
            **named: A keyword updates the `Mean` of that name. One number is the mean over the targets that are not the
                `ignore_index`, as `cross_entropy` gives it. Of one value for each target or row, padding is left out.
                A tuple is the arguments of the member of that name, as in `topic=(logits, topics)`.
                `groups`, which may be a mapping too, goes to the `Grouped` members, and `ids` to the `PerCase` ones.
        """
        if not is_dynamo_compiling() and (
            self._try_fast_task_updates(weight, named)
            if preds is None and target is None
            else self._try_fast_updates(preds, target, weight, named)
        ):
            return
        keywords = {**named, "preds": preds, "target": target, "weight": weight}
        self._submit_update((), self._definition.flatten_keywords(keywords))

    def _try_fast_task_updates(self, weight: Any, keywords: dict[str, Any]) -> bool:
        """Like `_try_fast_updates`, where each keyword is a member's own (preds, target), or a mean's values."""
        definition, local_states, updates = self._definition, self._local_states, []
        weights, task_indices = {} if weight is None else weight, definition.task_indices
        if type(weights) is not dict or (weights and not weights.keys() <= keywords.keys()):
            return False
        for name, value in keywords.items():
            if type(value) is tuple and len(value) == 2 and name in task_indices:
                local_state = local_states[task_indices[name]]
                updates.append((local_state, local_state.fast_path, value[0], value[1], weights.get(name), None))
            elif task_indices and name in definition.mean_indices:
                local_state, mean_weight = local_states[definition.mean_indices[name]], weights.get(name)
                if mean_weight is not None:
                    updates.append((local_state, local_state.fast_path, value, None, mean_weight, None))
                elif masked := definition.find_task_mean_fast_path(keywords, value):
                    updates.append((local_state, masked[0], value, masked[1], None, None))
                else:
                    return False
            else:
                return False
        with self._lock:
            return bool(updates and run_fast_paths(updates))

    def _try_fast_updates(self, preds: Any, target: Any, weight: Any, keywords: dict[str, Any]) -> bool:
        """Run every member's cached fast path in one native call, or return False if any is missing or declines."""
        definition, local_states = self._definition, self._local_states
        if not (definition.scored_indices and (fast_path := local_states[definition.scored_indices[0][0]].fast_path)):
            return False
        updates: list[tuple[Any, ...]] = []
        member_weights = weight if type(weight) is dict else {}
        if member_weights:
            if not member_weights.keys() <= definition.mean_indices.keys():
                return False
            weight = None
        for index, is_grouped in definition.scored_indices:
            local_state = local_states[index]
            updates.append(
                (
                    local_state,
                    local_state.fast_path,
                    preds,
                    target,
                    weight,
                    keywords.get("groups") if is_grouped else None,
                )
            )
        for name, values in keywords.items():
            if name in definition.mean_indices:
                local_state, masked_fast_paths = (
                    local_states[definition.mean_indices[name]],
                    definition.masked_fast_paths,
                )
                if (member_weight := member_weights.get(name)) is not None:
                    updates.append((local_state, local_state.fast_path, values, None, member_weight, None))
                else:
                    updates.append(
                        (local_state, masked_fast_paths.get((name, fast_path)), values, target, weight, None)
                    )
            elif name != "groups" or not definition.grouped_names:
                return False
        with self._lock:
            return bool(run_fast_paths(updates))

    def _update_local_states(self, batch: Batch, transaction: Transaction) -> None:
        if getattr(batch.preds, "is_meta", False):
            transaction = Transaction()  # A meta batch has no values, so this transaction is never committed.
        definition, keywords = self._definition, batch.named_inputs
        if target_state := next(
            (local_state for local_state in self._local_states if local_state.definition.target_dispatcher), None
        ):
            target_state.copy_target_encoding(batch.context)
        mask = definition.match_mean_weights(batch)
        for name, member_batch in definition.route_batch(batch, None):
            self._members[name]._update_local_states(member_batch, transaction)
        if mask and definition.scored_indices and batch.weight is None:
            transaction.add_post_commit_hook(partial(self._cache_masked_fast_paths, keywords, batch.target, mask))

    def _cache_masked_fast_paths(self, keywords: Mapping[str, Any], target: Any, mask: MeanMask) -> None:
        """Key the means' fast paths by the first scored member's fast path, which fixes the target encoding."""
        definition = self._definition
        if fast_path := self._local_states[definition.scored_indices[0][0]].fast_path:
            names = [name for name in definition.mean_indices if name in keywords and f"weight/{name}" not in keywords]
            definition.masked_fast_paths = {
                (name, fast_path): find_mean_fast_path(keywords[name], None, target, mask) for name in names
            }

    def _get_ordered_members(self) -> list[Accumulator[Any]]:
        return [self._members[name] for name in self._definition.members]

    def _encode_snapshots(self, snapshots: list[LocalSnapshot]) -> dict[str, Any]:
        snapshot_iterator = iter(snapshots)
        states = (
            member._encode_snapshots(list(islice(snapshot_iterator, len(member._local_states))))
            for member in self._get_ordered_members()
        )
        return checkpoint.make_state_header(self._definition.settings) | {"members": tuple(states)}

    def _decode_snapshots(self, state_dict: Mapping[str, Any]) -> list[LocalSnapshot]:
        checkpoint.check_settings(state_dict, self._definition.settings)
        if len(states := state_dict.get("members", ())) != len(self._members):
            raise checkpoint.make_corruption_error(
                f"it has {len(states)} members, but {len(self._members)} were expected"
            )
        return [
            snapshot
            for member, state in zip(self._get_ordered_members(), states, strict=True)
            for snapshot in member._decode_snapshots(state)
        ]

    def _create_empty_copy(self) -> Collection:
        clone = object.__new__(type(self))
        clone.__dict__.update(self._get_extra_attributes())
        with checks.allow_any_size():
            Collection.__init__(clone, {name: member._create_empty_copy() for name, member in self._members.items()})
        return clone
