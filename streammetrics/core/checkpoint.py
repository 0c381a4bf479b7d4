"""The `state_dict` format, which docs/checkpoints.md describes. Later releases must be able to load it."""

import json
import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from streammetrics.core import migrations
from streammetrics.core.definition import MetricDefinition
from streammetrics.core.settings import Settings, add_missing_defaults
from streammetrics.core.state import (
    TARGET_ENCODINGS,
    LoadedTotal,
    LocalSnapshot,
    compute_checksum,
    flatten_state,
    get_process_id,
    unflatten_state,
)
from streammetrics.kernels.spec import Array

FORMAT_VERSION = 2


def _compute_state_checksum(
    settings: Settings, local_arrays: Sequence[Array], loaded_arrays: Sequence[Array], metadata: Sequence[Any]
) -> int:
    seed = zlib.crc32(str([settings.digest, *metadata, bool(local_arrays), bool(loaded_arrays)]).encode())
    return compute_checksum([*local_arrays, *loaded_arrays], seed)


def _to_tensors(arrays: Sequence[Array]) -> tuple[torch.Tensor, ...]:
    # torch.distributed.checkpoint loads a bare tensor into the shape and dtype that the new accumulator has,
    # but replaces a tuple as one value. The copy avoids saving the entire storage of a view.
    return tuple(torch.from_numpy(array.copy()) for array in arrays)


def make_state_header(settings: Settings) -> dict[str, Any]:
    return {"format": FORMAT_VERSION, "settings": json.loads(settings.json_text)}


def encode_state_dict(settings: Settings, snapshot: LocalSnapshot) -> dict[str, Any]:
    local_arrays, arrays_by_total = (
        flatten_state(snapshot.local),
        [flatten_state(total.contents) for total in snapshot.loaded_totals],
    )
    loaded_arrays = [array for arrays in arrays_by_total for array in arrays]
    total_ids = tuple(
        (total.total_id, len(arrays)) for total, arrays in zip(snapshot.loaded_totals, arrays_by_total, strict=True)
    )
    # torch.distributed.checkpoint rejects an older checkpoint that lacks a key, so "position" also holds the encoding.
    progress = (*snapshot.progress, TARGET_ENCODINGS.index(snapshot.one_hot))
    return make_state_header(settings) | {
        "own": _to_tensors(local_arrays),
        "shared": _to_tensors(loaded_arrays),
        "identity": total_ids,
        "position": progress,
        "checksum": _compute_state_checksum(settings, local_arrays, loaded_arrays, (total_ids, *progress)),
    }


def embed_checksum(total: dict[str, Any]) -> dict[str, Any]:
    """Move every value that differs between the totals of sibling process groups under the key "shared".

    torch.distributed.checkpoint takes each key from any one rank, so it would mix them. "members" is one key already.
    """
    if "members" in total:
        return total
    ((total_id, _),) = total["identity"]
    trailer = torch.tensor([total_id, total["checksum"]], device="cpu")
    return total | {"shared": (*total["shared"], trailer), "identity": (), "checksum": None}


def _extract_checksum(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    *loaded_arrays, trailer = state_dict["shared"]
    total_id, checksum = trailer.tolist()
    return {**state_dict, "shared": loaded_arrays, "identity": ((total_id, len(loaded_arrays)),), "checksum": checksum}


def convert_tensors_to_arrays(state_dict: dict[str, Any]) -> dict[str, Any]:
    """Convert tensors to arrays for pickling: torch.multiprocessing's shared tensors may be freed before they load."""
    if "members" in state_dict:
        return state_dict | {"members": tuple(map(convert_tensors_to_arrays, state_dict["members"]))}
    return state_dict | {name: tuple(map(_to_array, state_dict[name])) for name in ("own", "shared")}


def _to_array(values: Any) -> Array:
    return values if isinstance(values, np.ndarray) else values.numpy(force=True)


def check_format(state_dict: Any) -> None:
    version = state_dict.get("format") if isinstance(state_dict, Mapping) else None
    if not isinstance(version, int) or version < 1:
        raise ValueError(
            f"This is not a streammetrics state: its format is {version!r}, but must be a positive integer. "
            "Pass what state_dict() returned."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The state has format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade streammetrics."
        )


def make_corruption_error(reason: object) -> ValueError:
    return ValueError(f"The state is damaged: {reason}. Load another copy.")


def check_settings(state_dict: Any, settings: Settings) -> Settings:
    """Raise unless the saved settings match `settings` after migration, and return them unmigrated."""
    check_format(state_dict)
    try:
        saved_settings = Settings(dict(state_dict["settings"]))
        migrated_settings = Settings(add_missing_defaults(migrations.migrate_settings(saved_settings.values)))
        difference = migrated_settings.describe_difference(Settings(add_missing_defaults(settings.values)))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise make_corruption_error(repr(error)) from error
    if difference:
        raise ValueError(f"The state and this accumulator differ: {difference}. Use the settings it was saved with.")
    return saved_settings


def decode_state_dict(state_dict: Any, definition: MetricDefinition[Any]) -> LocalSnapshot:
    saved_settings = check_settings(state_dict, definition.settings)
    try:
        state_dict = _extract_checksum(state_dict) if state_dict["checksum"] is None else state_dict
        local_arrays, loaded_arrays = (list(map(_to_array, state_dict[name])) for name in ("own", "shared"))
        total_ids, progress = state_dict["identity"], tuple(state_dict["position"])
        is_checksum_valid = state_dict["checksum"] == _compute_state_checksum(
            saved_settings, local_arrays, loaded_arrays, (total_ids, *progress)
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise make_corruption_error(repr(error)) from error
    if not is_checksum_valid:
        raise make_corruption_error("its checksum does not match its contents")
    if state_dict["format"] == 1:
        local_arrays, loaded_arrays = (
            migrations.migrate_format_1_arrays(arrays, definition) for arrays in (local_arrays, loaded_arrays)
        )
        total_ids = [(total_ids, len(loaded_arrays))] if loaded_arrays else []
        progress += (TARGET_ENCODINGS.index(None),)
    arrays = iter(loaded_arrays)
    loaded_totals = [
        LoadedTotal(unflatten_state(islice(arrays, array_count)), total_id, get_process_id())
        for total_id, array_count in total_ids
    ]
    return LocalSnapshot(unflatten_state(local_arrays), loaded_totals, 0, progress[:-1], TARGET_ENCODINGS[progress[-1]])
