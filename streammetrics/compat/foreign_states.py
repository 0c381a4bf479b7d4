"""Converts the states that torchmetrics' own metrics save, if they determine an accumulator's counts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from streammetrics.compat.tables import CountTable, TableDefinition
from streammetrics.core.accumulator import Accumulator
from streammetrics.core.state import StoreSnapshot
from streammetrics.definitions.sums import MeanDefinition
from streammetrics.kernels.counter_view import get_body
from streammetrics.kernels.spec import Array
from streammetrics.kernels.transaction import Transaction

STATE_NAMES = (
    *("tp", "fp", "tn", "fn", "confmat", "correct", "total"),
    *("preds", "target", "confidences", "accuracies", "mean_value", "weight"),
)


def convert_states(metric: object, accumulators: Sequence[Accumulator[Any]], states: Mapping[str, Any]) -> list[Any]:
    """Return a `state_dict` for each of `accumulators`, with the same counts as torchmetrics' `states`."""
    clones = [accumulator._create_empty_copy() for accumulator in accumulators]
    if any(len(state) if isinstance(state, list) else bool(state.any()) for state in states.values()):
        local_state = clones[0]._local_states[0]
        arrays = {name: state.double().numpy(force=True) for name, state in states.items() if torch.is_tensor(state)}
        if (counts := _convert_counts(local_state.definition, arrays)) is None:
            raise ValueError(
                f"The checkpoint holds torchmetrics' own states {sorted(states)}, which do not determine the counts of "
                f"our {type(metric).__name__}. To start that metric from zero, delete those keys from the checkpoint."
            )
        local_state.store.merge_snapshot(
            iter([StoreSnapshot(counts)] * local_state.definition.snapshot_count), transaction := Transaction()
        )
        transaction.commit()
    return [clone.state_dict(sync=False) for clone in clones]


def _convert_counts(definition: Any, states: Mapping[str, Array]) -> Array | None:
    if isinstance(definition, MeanDefinition) and states.keys() == {"mean_value", "weight"}:
        sums = np.zeros(definition.counter_count)
        get_body(sums)[:] = states["mean_value"].item(), states["weight"].item()
        return sums
    if type(definition) is not TableDefinition or definition.spec.top_k or definition.spec.unanswered:
        return None
    spec, counts = definition.spec, np.zeros(definition.spec.size, np.int64)
    table, class_count = CountTable(spec, get_body(counts)), spec.scored_class_count
    has_class_stats = states.keys() == {"tp", "fp", "tn", "fn"} and states["tp"].shape == (class_count,)
    confmat = states.get("confmat")
    if has_class_stats and spec.threshold_spec:
        confmat = np.stack([states[name] for name in ("tn", "fp", "fn", "tp")], -1).reshape(table.matrix.shape)
    elif has_class_stats and class_count == 2:
        confmat = np.diag(states["tp"]) + np.diag(states["fn"])[:, ::-1]
    if confmat is not None and spec.matrix and confmat.shape == table.matrix.shape:
        table.matrix[:] = confmat
    elif confmat is not None and not spec.matrix and confmat.shape == (class_count, class_count):
        tp, fn, fp = table.margins
        tp[:] = confmat.diagonal()
        fn[:], fp[:] = confmat.sum(1) - tp, confmat.sum(0) - tp
    elif has_class_stats and not spec.matrix:
        for margin, name in zip(table.margins, table.margins._fields, strict=True):
            margin[:] = states[name]
    else:
        return None
    return counts
