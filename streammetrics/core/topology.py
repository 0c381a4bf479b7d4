"""Which ranks an accumulator totals over, and which of them are replicas that hold the same rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch.distributed as dist

from streammetrics.core.loaders.inspection import RankInfo, get_sampler_rank_info, list_nested_samplers

Group: TypeAlias = Any  # a ProcessGroup, which some builds of torch lack, or a DeviceMesh; None is the default

AMBIGUOUS_REPLICAS_MESSAGE = (
    "Ranks {ranks} read the same shard of the data and have equal counts, but the counts do not prove that they are "
    "replicas, as under tensor parallelism. Call set_process_group with the ranks that count different samples, such "
    'as mesh["dp"], or torch.distributed.group.WORLD to sum all ranks.'
)


class Topology(NamedTuple):
    """This rank's process group and data-parallel shard. It persists across `reset()`, and is not pickled."""

    process_group: Any = None  # from `set_process_group`
    shard: RankInfo | None = None  # the data-parallel rank and size of its loader
    is_from_mesh: bool = False  # A framework has declared that ranks with this shard are tensor-parallel.

    @property
    def shard_id(self) -> int:
        """Equal on ranks that read the same shard. It is 0 if the shard is unknown, or each rank has its own."""
        if self.shard is None or self.shard.world_size >= dist.get_world_size():
            return 0
        return self.shard.world_size << 32 | self.shard.rank


class ReplicaSignature(NamedTuple):
    """What one rank sends of one accumulator, for all ranks to find the replicas."""

    fingerprint: int  # of its local counts; 0 if there are none
    shard_id: int  # 0 if it is unknown, or if the caller chose the group
    significance: int  # in thousandths, as `duplicates.compute_significance` gives it, or `DECLARED_REPLICA`


DECLARED_REPLICA = -1


def to_process_group(group: Group) -> Any:
    if not hasattr(group, "mesh_dim_names"):
        if group is not None and not isinstance(group, dist.ProcessGroup | int):  # Non-members get an integer.
            raise ValueError(f"group must be a ProcessGroup or a one-dimensional DeviceMesh, but is {group!r}.")
        return group
    if group.ndim != 1:
        raise ValueError(
            f"group is a DeviceMesh of {group.ndim} dimensions, but must have 1. "
            'Select the dimension whose ranks count different samples, as in mesh["dp"].'
        )
    return group.get_group()


def find_loader_rank_info(source: Any) -> RankInfo | None:
    """Return the data-parallel rank and world size that `source`, a loader or a sampler, declares."""
    sampler = getattr(source, "batch_sampler", None)
    sampler = getattr(source, "sampler", None) if sampler is None else sampler
    candidates = [source, *list_nested_samplers(sampler), getattr(source, "dataset", None)]
    try:
        return next(filter(None, map(get_sampler_rank_info, candidates)), None)
    except RuntimeError:  # An `EvaluationBatchSampler` has no rank before the process group exists.
        return None


def group_ranks(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return each group of two or more ranks with equal `keys`, which are indexed by rank. Falsy keys are skipped."""
    ranks_by_key = defaultdict(list)
    for rank, key in enumerate(keys):
        if key:
            ranks_by_key[key].append(rank)
    return [equal_ranks for equal_ranks in ranks_by_key.values() if len(equal_ranks) > 1]


def find_redundant_ranks(signatures_by_member: Sequence[Sequence[ReplicaSignature]]) -> list[set[int]]:
    """For each member of a collection, the ranks whose counts repeat those of a lower rank with the same shard.

    Raises:
        ValueError: If the counts could be equal by chance.
    """
    replica_sets = [
        group_ranks(
            signature.shard_id and signature.fingerprint and (signature.shard_id, signature.fingerprint)
            for signature in signatures
        )
        for signatures in signatures_by_member
    ]
    # One verified member also verifies any other whose counts are equal on the same ranks.
    verified_sets = [
        member_replica_sets
        for signatures, member_replica_sets in zip(signatures_by_member, replica_sets, strict=True)
        if _are_replicas_verified(signatures, member_replica_sets)
    ]
    for member_replica_sets in replica_sets:
        if member_replica_sets and member_replica_sets not in verified_sets:
            raise ValueError(AMBIGUOUS_REPLICAS_MESSAGE.format(ranks=member_replica_sets[0]))
    return [{rank for ranks in member_replica_sets for rank in ranks[1:]} for member_replica_sets in replica_sets]


def _are_replicas_verified(signatures: Sequence[ReplicaSignature], replica_sets: list[list[int]]) -> bool:
    if all(signatures[ranks[0]].significance == DECLARED_REPLICA for ranks in replica_sets):
        return True
    # A mesh replicates every shard alike, so a shard whose ranks all differ contradicts the others.
    ranks_by_shard = group_ranks(signature.fingerprint and signature.shard_id for signature in signatures)
    if len(ranks_by_shard) > len({signatures[ranks[0]].shard_id for ranks in replica_sets}):
        return False
    return sum(signatures[ranks[0]].significance * (len(ranks) - 1) for ranks in replica_sets) > 1000
