"""Converts the attributes of results that were pickled in format 1."""

from typing import Any

from streammetrics.kernels.counter_view import get_body


def migrate_format_1_attributes(class_name: str, attributes: dict[str, Any]) -> dict[str, Any]:
    """Convert the `attributes` of a format 1 result to the fields of `_to_pickle_fields`."""
    if class_name == "PairedResult":
        return {
            "a": attributes["a"],
            "b": attributes["b"],
            "outcomes": attributes["_outcomes"],
            "joint": attributes["_joint"],
        }
    if class_name == "GroupedResult":
        return {
            "overall": attributes["overall"],
            "groups": attributes["_groups"].setting,
            "bodies": attributes["_bodies"],
        }
    setup = attributes["_setup"]
    fields: dict[str, Any] = setup._asdict() | {"classes": setup.classes.setting, "header": attributes["_header"]}
    if class_name == "CurvesResult":
        bins = setup.bins.probabilities, setup.bins.shift
        return fields | {"bins": bins, "body": get_body(attributes["_state"].counts), "kept": attributes["_state"].kept}
    return fields | {
        "columns": len(setup.classes) if class_name == "MultilabelResult" else 0,
        "body": attributes["_body"],
    }
