"""The definition of `Collection`, which routes one update to several member definitions."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from streammetrics.core.definition import MetricDefinition, combine_invalid_counts
from streammetrics.core.settings import Settings
from streammetrics.core.state import State
from streammetrics.core.stores import CompositeStore
from streammetrics.inputs.batch import Batch, UpdateContext, has_rows
from streammetrics.inputs.classes import Classes
from streammetrics.inputs.convert import convert_to_tensor
from streammetrics.inputs.dispatch import Dispatcher
from streammetrics.inputs.losses import TargetMask, combine_task_masks, compute_plain_task_mask, match_values
from streammetrics.inputs.vocabularies import Vocabularies
from streammetrics.kernels.spec import CountSpec, FastPath, Labels, MeanMask
from streammetrics.kernels.sums import find_mean_fast_path
from streammetrics.kernels.transaction import Transaction
from streammetrics.results.collection import CollectionResult

RESERVED_KEYWORDS = {"preds", "target", "weight", "groups", "ids"}
MAPPED_ARGUMENTS = ("weight", "groups")  # may be mappings from member name
# A member's own positional arguments travel under keys such as "argument_0/topic". `Paired` takes three.
POSITIONAL_ARGUMENTS = ("argument_0", "argument_1", "argument_2")
# Reads the target where no member has an ignore_index.
DEFAULT_TARGET_DISPATCHER = Dispatcher(
    Vocabularies(CountSpec(Labels(2, ignore=-100), Labels(2)), Classes(2, min_count=2))
)


class CollectionDefinition(MetricDefinition[CollectionResult]):
    """Members' snapshots are in sorted name order, so the state does not depend on the declaration order."""

    def __init__(self, members: Mapping[str, MetricDefinition[Any]]) -> None:
        self._declared_order, self.members = list(members), dict(sorted(members.items()))
        definitions = members.values()
        self.settings = Settings(
            {"kind": "Collection", "members": {name: member.settings.values for name, member in members.items()}}
        )
        self.counter_count, self.snapshot_count = (
            sum(member.counter_count for member in definitions),
            sum(member.snapshot_count for member in definitions),
        )
        self.strict, self.supports_graph_capture = (
            any(member.strict for member in definitions),
            all(member.supports_graph_capture for member in definitions),
        )
        self.user_accumulators = [accumulator for member in definitions for accumulator in member.user_accumulators]

        mean_names = {name for name, member in members.items() if member.takes_values}
        if reserved_names := mean_names & RESERVED_KEYWORDS:
            raise ValueError(
                f"A Mean is updated through a keyword of its name, and {min(reserved_names)!r} is taken. Rename it."
            )
        self.keywords = frozenset(mean_names).union(*(member.keywords for member in definitions))
        self.keywords |= {"ids"} if "PerCase" in self.settings.kinds else set()
        self.member_names = frozenset(members).union(*(member.member_names for member in definitions))
        self.grouped_names = {name for name, member in members.items() if "Grouped" in member.settings.kinds}
        self._paired_names = [name for name, member in members.items() if "Paired" in member.settings.kinds]
        # A nested collection's means are matched here, before routing, so it cannot have its own weight.
        self._weighable_names = self.member_names - {
            name for name, member in members.items() if member.keywords - {"ids"}
        }
        self._accepted_keywords = self.keywords | {f"weight/{name}" for name in self._weighable_names}
        self._accepted_keywords |= {f"groups/{name}" for name in self.member_names if self.grouped_names}
        self.task_names = self.member_names - self.keywords - RESERVED_KEYWORDS  # the members that take a tuple
        self._accepted_keywords |= {f"{kind}/{name}" for name in self.task_names for kind in POSITIONAL_ARGUMENTS}
        self._inner_keys = {
            name: {
                "ids",
                *member.keywords,
                *(f"{kind}/{key}" for key in member.member_names for kind in MAPPED_ARGUMENTS + POSITIONAL_ARGUMENTS),
            }
            for name, member in members.items()
        }
        self._ignore_indices = self.settings.collect_values("ignore_index")
        self.target_dispatcher = next(
            filter(None, (member.target_dispatcher for member in self.members.values())), None
        )
        # The index of each member, if all of them support fast paths.
        indices = list(enumerate(self.members))
        self.mean_indices = {name: index for index, name in indices if name in mean_names}
        self.scored_indices = [(index, name in self.grouped_names) for index, name in indices if name not in mean_names]
        self.task_indices = {name: index for index, name in indices if name in self.task_names}
        if not all(member.supports_fast_path for member in definitions):
            self.scored_indices, self.task_indices = [], {}
        self.masked_fast_paths: dict[tuple[str, FastPath], FastPath | None] = {}  # of the means that take the target
        self._task_mean_fast_paths: dict[tuple[Any, ...], FastPath | None] = {}

    def create_store(self) -> CompositeStore:
        return CompositeStore([member.create_store() for member in self.members.values()])

    def flatten_keywords(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Convert `weight={"loss": n}` to the keyword "weight/loss", and likewise `groups` and members' tuples."""
        flattened = dict(keywords)
        for key, value in keywords.items():
            if key in MAPPED_ARGUMENTS and isinstance(value, Mapping):
                flattened |= {f"{key}/{name}": member_value for name, member_value in flattened.pop(key).items()}
            elif key in self.task_names and value is not None:
                if not (isinstance(value, tuple) and len(value) in (2, 3) and all(item is not None for item in value)):
                    raise ValueError(
                        f"{key} must be a tuple of that member's 2 or 3 arguments, none of them None, "
                        f"as in {key}=(preds, target)."
                    )
                flattened |= {f"{POSITIONAL_ARGUMENTS[i]}/{key}": item for i, item in enumerate(flattened.pop(key))}
            elif key in self.task_names:
                del flattened[key]
        return flattened

    def make_batch(self, preds: Any = None, target: Any = None, **keywords: Any) -> Batch:
        named_inputs = self.flatten_keywords(keywords)
        weight, groups = (
            named_inputs.pop("weight", None),
            named_inputs.pop("groups", None) if self.grouped_names else None,
        )
        if unknown_key := min(named_inputs.keys() - self._accepted_keywords, default=None):
            argument, _, name = unknown_key.partition("/")
            if name and (argument == "weight" or self.grouped_names):
                names = sorted(self._weighable_names if argument == "weight" else self.member_names)
                raise ValueError(f"{argument} has the key {name!r}, but its keys must be among the members {names}.")
            raise ValueError(
                f"No member takes {argument}=. A keyword updates the member of that name, "
                f"and this collection takes {sorted(self.keywords | self.task_names)}."
            )
        if (preds is None) != (target is None):
            raise ValueError("Give both preds and target, or only keywords that name members.")
        for name in self._paired_names if preds is not None else ():
            if f"argument_0/{name}" not in named_inputs:
                raise ValueError(f"{name!r} takes two models' predictions. Pass {name}=(preds_a, preds_b, target).")
        return Batch(
            preds, target, weight, groups, {name: value for name, value in named_inputs.items() if value is not None}
        )

    def prepare_batch(self, batch: Batch) -> Batch:
        self.match_mean_weights(batch, needs_rows=True)
        for name, member_batch in self.route_batch(batch, batch.context):
            self.members[name].prepare_batch(member_batch)
        return batch

    def match_mean_weights(self, batch: Batch, needs_rows: bool = False) -> MeanMask | None:
        """Add to `batch.named_inputs` a weight derived from the target for each mean without an explicit weight.

        Returns the mask with which a fast path can do the same for similar batches, or None.
        """
        names = [
            name for name in batch.named_inputs if name in self.keywords and f"weight/{name}" not in batch.named_inputs
        ]
        names = [name for name in names if name != "ids"]
        has_tasks = any(key.startswith(POSITIONAL_ARGUMENTS) for key in batch.named_inputs)
        if not names or (batch.target is None and not has_tasks):
            return None
        if len(self._ignore_indices) > 1 and not has_tasks:
            raise ValueError(
                f"The members have the ignore_index values {sorted(self._ignore_indices, key=str)}, so the padding of "
                f"{names[0]} is unknown. Give them the same one, or pass weight={{{names[0]!r}: ...}}."
            )
        target_dispatcher, named_inputs = self.target_dispatcher or DEFAULT_TARGET_DISPATCHER, dict(batch.named_inputs)
        if has_tasks:
            tasks = [(TargetMask.from_batch(*task), task[1].target) for task in self._iterate_tasks(batch)]
        else:
            tasks = [(TargetMask.from_batch(target_dispatcher, batch), batch.target)]
        weight = (
            None
            if batch.weight is None
            else convert_to_tensor(batch.weight, "weight", target_dispatcher.vocabularies.weight).detach()
        )
        for name in names:
            values, is_grouped = (
                convert_to_tensor(named_inputs[name], name).detach(),
                needs_rows or self._is_in_groups(name),
            )
            counted_targets, target = combine_task_masks(tasks, values)
            named_inputs[name], named_inputs[f"weight/{name}"] = match_values(
                name, values, counted_targets, weight, is_grouped
            )
            if named_inputs[f"weight/{name}"] is not weight and values.numel() >= len(named_inputs[name]):
                batch.aligned_targets = {**(batch.aligned_targets or {}), name: target}
        batch.named_inputs = named_inputs
        return (
            counted_targets.describe_mask(batch.target, target_dispatcher.spec.target)
            if type(batch.target) is Tensor and not has_tasks
            else None
        )

    def find_task_mean_fast_path(self, keywords: Mapping[str, Any], values: Any) -> tuple[Any, Tensor] | None:
        """Return a fast path that masks `values` as `match_mean_weights` would, and a target that is 0 for padding."""
        tasks = [
            (self.members[name].target_dispatcher, *arguments)
            for name, arguments in keywords.items()
            if name in self.task_indices and type(arguments) is tuple and len(arguments) == 2
        ]
        if (mask := compute_plain_task_mask(tasks, values)) is None:
            return None
        target, key = mask.long(), (values.dtype, values.ndim, values.device)
        if key not in self._task_mean_fast_paths:
            self._task_mean_fast_paths[key] = find_mean_fast_path(values, None, target, MeanMask(values.ndim, 0, 0))
        return self._task_mean_fast_paths[key], target

    def _iterate_tasks(self, batch: Batch) -> Iterator[tuple[Dispatcher, Batch]]:
        """Yield each member's batch that has a target, with the dispatcher that reads it."""
        for name, member_batch in self.route_batch(batch, None):
            member = self.members[name]
            if isinstance(member, CollectionDefinition):
                yield from member._iterate_tasks(member_batch)
            elif member_batch.target is not None:
                yield member.target_dispatcher or DEFAULT_TARGET_DISPATCHER, member_batch

    def _is_in_groups(self, mean_name: str) -> bool:
        return any(mean_name == name or mean_name in self.members[name].keywords for name in self.grouped_names)

    def route_batch(self, batch: Batch, context: UpdateContext | None) -> Iterator[tuple[str, Batch]]:
        """Yield (name, batch) for each member that `batch` updates. Call `match_mean_weights` first.

        If `context` is None, each member gets a new context.
        """
        named_inputs = batch.named_inputs
        for name, member in self.members.items():
            weight, inner_keys = (
                named_inputs.get(f"weight/{name}", batch.weight),
                self._inner_keys[name] & named_inputs.keys(),
            )
            if member.takes_values:
                if name not in named_inputs:
                    continue
                values = convert_to_tensor(named_inputs[name], name)
                # Without a target, a scalar applies to every row.
                if values.numel() == 1 and f"weight/{name}" not in named_inputs:
                    values = values.reshape(()) if has_rows(weight) else values.reshape(()).expand(batch.row_count)
                member_batch = Batch(
                    named_inputs[name] if f"weight/{name}" in named_inputs else values, None, weight, preds_name=name
                )
            elif f"argument_0/{name}" in named_inputs:
                member_batch = self._make_task_batch(name, named_inputs, weight)
                member_batch.named_inputs = {
                    **member_batch.named_inputs,
                    **{key: named_inputs[key] for key in inner_keys},
                }
            elif batch.preds is None and not any(
                key in member.keywords or key.startswith(POSITIONAL_ARGUMENTS) for key in inner_keys
            ):
                continue
            else:
                member_batch = Batch(
                    batch.preds, batch.target, weight, named_inputs={key: named_inputs[key] for key in inner_keys}
                )
            if name in self.grouped_names:
                member_batch.groups = named_inputs.get(f"groups/{name}", batch.groups)
                if member_batch.groups is None and not any(key.startswith("groups/") for key in inner_keys):
                    raise ValueError(f"{name!r} needs each row's group: update(preds, target, groups=...).")
            member_batch.context, member_batch.count_unpadded_rows = (
                context or UpdateContext(batch.context.can_raise),
                batch.count_unpadded_rows,
            )
            member_batch.aligned_targets = batch.aligned_targets
            yield name, member_batch

    def _make_task_batch(self, name: str, named_inputs: Mapping[str, Any], weight: Any) -> Batch:
        arguments = [named_inputs[key] for kind in POSITIONAL_ARGUMENTS if (key := f"{kind}/{name}") in named_inputs]
        if (name in self._paired_names) != (len(arguments) == 3):
            expected = "(preds_a, preds_b, target)" if name in self._paired_names else "(preds, target)"
            raise ValueError(f"{name} has {len(arguments)} items, but must be {expected}. Pass a weight as weight=.")
        if len(arguments) == 2:
            return Batch(arguments[0], arguments[1], weight)
        return Batch(arguments[0], arguments[2], weight, named_inputs={"preds_b": arguments[1]}, preds_name="preds_a")

    def update_store(self, store: Any, batch: Batch, transaction: Transaction) -> int:
        self.match_mean_weights(batch)
        stores = dict(zip(self.members, store.stores, strict=True))
        row_counts = [
            self.members[name].update_store(stores[name], member_batch, transaction)
            for name, member_batch in self.route_batch(batch, batch.context)
        ]
        return max(row_counts, default=0)

    def _split_state(self, state: State) -> dict[str, State]:
        snapshots = iter(state)
        return {name: [next(snapshots) for _ in range(member.snapshot_count)] for name, member in self.members.items()}

    def compute_result(self, state: State) -> CollectionResult:
        states = self._split_state(state)
        return CollectionResult(
            {name: self.members[name].compute_result(states[name]) for name in self._declared_order}
        )

    def get_invalid_counts(self, state: State) -> list[float]:
        # Members see the same invalid samples, so the total is the maximum over the members.
        return combine_invalid_counts(
            [
                self.members[name].get_invalid_counts(member_state)
                for name, member_state in self._split_state(state).items()
            ],
            max,
        )

    def get_warning(self, result: CollectionResult) -> str | None:
        return next(filter(None, (member.get_warning(result[name]) for name, member in self.members.items())), None)
