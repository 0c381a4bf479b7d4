"""An accumulator's kind and arguments as plain values, so that two can be compared."""

from __future__ import annotations

import hashlib
import inspect
import json
from functools import cache, cached_property
from typing import Any

from streammetrics.inputs.classes import format_truncated_list

ACCUMULATOR_CLASSES: dict[str, type[Any]] = {}  # the class of each "kind"


def _compute_digest(value: Any) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps(value, sort_keys=True).encode()).digest()[:7], "little")


def _flatten_settings(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flattened: dict[str, Any] = {}
    for name, value in values.items():
        flattened |= _flatten_settings(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
    return flattened


def _format_value(value: Any) -> str:
    return format_truncated_list(value) if isinstance(value, list) else repr(value)


@cache
def _get_defaults(kind: str) -> dict[str, Any]:
    parameters = inspect.signature(ACCUMULATOR_CLASSES[kind].__init__).parameters if kind in ACCUMULATOR_CLASSES else {}
    return {
        name: parameter.default for name, parameter in parameters.items() if parameter.default is not parameter.empty
    }


def is_accumulator_settings(values: dict[str, Any]) -> bool:
    """Whether `values` are an accumulator's settings, and not a collection's members or a user's fields."""
    return isinstance(values.get("kind"), str)


def add_missing_defaults(values: dict[str, Any]) -> dict[str, Any]:
    """Return `values` with the default of each constructor argument that was added after they were saved."""
    defaults = _get_defaults(values["kind"]) if is_accumulator_settings(values) else {}
    stored_values = {
        name: add_missing_defaults(value) if isinstance(value, dict) else value for name, value in values.items()
    }
    return stored_values | {name: default for name, default in defaults.items() if name not in stored_values}


class Settings:
    """The first key of `values` is "kind". A wrapped accumulator's settings are a nested dict."""

    ENCODED_SIZE_BYTES = 2**16

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values

    def __str__(self) -> str:
        def format_argument(name: str, value: Any) -> str:
            if not isinstance(value, dict):
                return f"{name}={_format_value(value)}"
            if is_accumulator_settings(value):
                return str(Settings(value))
            items = (f"{key!r}: {Settings(item) if isinstance(item, dict) else item}" for key, item in value.items())
            return "{" + ", ".join(items) + "}"

        arguments = (format_argument(name, value) for name, value in self.values.items() if name != "kind")
        return f"{self.values['kind']}({', '.join(arguments)})"

    def collect_values(self, setting_name: str) -> set[Any]:
        """Return the values of `setting_name` in this accumulator and all nested ones, except lists."""
        matches = (
            value for name, value in _flatten_settings(self.values).items() if name.rpartition(".")[2] == setting_name
        )
        return {value for value in matches if not isinstance(value, list)}

    @cached_property
    def kinds(self) -> set[str]:
        return self.collect_values("kind")

    @cached_property
    def json_text(self) -> str:
        return json.dumps(self.values)

    @cached_property
    def digest(self) -> int:
        return _compute_digest(self.values)

    def describe_difference(self, other: Settings) -> str | None:
        if self is other or self.values == other.values:
            return None
        self_values, other_values = _flatten_settings(self.values), _flatten_settings(other.values)
        name = next(
            (name for name in self_values | other_values if self_values.get(name) != other_values.get(name)), "kind"
        )
        self_value, other_value = self_values.get(name), other_values.get(name)
        if (
            isinstance(self_value, list)
            and isinstance(other_value, list)
            and len(self_value) == len(other_value)
            and _format_value(self_value) == _format_value(other_value)
        ):
            index = next(i for i in range(len(self_value)) if self_value[i] != other_value[i])
            name, self_value, other_value = f"{name}[{index}]", self_value[index], other_value[index]
        return f"{name} is {_format_value(self_value)} in one and {_format_value(other_value)} in the other"

    def to_bytes(self) -> bytes:
        """Encode the settings in a fixed number of bytes. Long values are truncated, and suffixed with a digest."""
        truncated_values = {
            name: value
            if len(json.dumps(value)) < 200
            else f"{_format_value(value)[:40]}... #{_compute_digest(value):x}"
            for name, value in _flatten_settings(self.values).items()
        }
        text = json.dumps(truncated_values).encode()
        return (text if len(text) <= self.ENCODED_SIZE_BYTES else b"{}").ljust(self.ENCODED_SIZE_BYTES)

    @classmethod
    def from_bytes(cls, encoded: bytes) -> Settings:
        return cls(json.loads(encoded))
