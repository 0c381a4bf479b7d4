"""Migration of accumulator states and pickles from earlier formats to the current one."""

from typing import Any

import numpy as np

from streammetrics.core.definition import MetricDefinition
from streammetrics.inputs.options import to_score_unit
from streammetrics.kernels.counter_view import get_body
from streammetrics.kernels.spec import Array


def migrate_format_1_arrays(arrays: list[Array], definition: MetricDefinition[Any]) -> list[Array]:
    """Split format 1's arrays by store: it had one vector with the counters of all stores, followed by all tables."""
    kind = definition.settings.values["kind"]
    if not arrays or (definition.snapshot_count == 1 and kind not in {"Window", "Spans"}):
        return arrays
    counts, *tables = arrays
    if kind == "Spans":  # The last counter was the token count. Append 0 correct, and all of unknown correctness.
        return [np.append(counts, [0, counts[-1]])]
    empty_state = definition.create_store().compute_summary()
    if kind == "Window":  # One global header preceded the steps.
        return list(get_body(counts).reshape(-1, len(empty_state[0].counts)))
    vectors, table_iterator = (
        np.split(counts, np.cumsum([len(snapshot.counts) for snapshot in empty_state])[:-1]),
        iter(tables),
    )
    return [
        array
        for vector, snapshot in zip(vectors, empty_state, strict=True)
        for array in (vector, *(next(table_iterator) for _ in snapshot.tables))
    ]


def migrate_format_1_pickle(state: dict[str, Any]) -> dict[str, Any]:
    return state | {
        "process": [{"shard": state["shard"], "holders": [state["holder"]]}],
        "definitions": [],
    }


def migrate_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Convert stored settings for the current constructors. A logits threshold of 0 or 1 becomes a raw threshold."""
    values = {name: migrate_settings(value) if isinstance(value, dict) else value for name, value in values.items()}
    if values.get("scores") == "logits" and np.isin(thresholds := values.get("threshold", ()), (0, 1)).any():
        values |= {"scores": "raw", "threshold": to_score_unit(np.array(thresholds, float), "logits").tolist()}
    return values
