"""Converts columns and tables from any library to NumPy arrays. Columns named after classes are matched by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from streammetrics.inputs.classes import Classes, format_truncated_list, to_builtin
from streammetrics.inputs.headers import find_class_columns
from streammetrics.kernels.spec import Array

if TYPE_CHECKING:
    import narwhals as nw


def is_pandas_column(value: Any) -> bool:
    return hasattr(type(value), "iloc") and value.ndim == 1  # A failed attribute lookup on a pandas object is slow.


def get_headers(value: Any) -> tuple[Any, ...] | None:
    """Return the column names of a table or a structured array, or None for any other `value`."""
    if isinstance(value, np.ndarray):
        return value.dtype.names and tuple(value.dtype.names)
    if not hasattr(type(value), "columns"):
        return None
    return tuple(to_builtin(value.column_names if hasattr(type(value), "column_names") else value.columns))


def read_table(value: Any, argument: str, classes: Classes | None, holds_labels: bool = False) -> Array | None:
    """Convert a column or table to an array, or return None. Strings and missing values give an object array.

    If `holds_labels`, an integer or string column has one label per sample, regardless of its index.
    """
    if is_pandas_column(value):
        # Narwhals would take longer to wrap a small column than the whole update takes.
        array: Array = np.asarray(value.values)
        if (
            classes
            and classes.has_names
            and len(array) == len(classes)
            and (array.dtype.kind == "f" or not holds_labels)
        ):
            array = _reorder_frame_row(value, array, argument, classes)
        if array.dtype.kind != "f" or value.dtype.kind == "f":  # Otherwise NA may have cast integers to floats.
            return array
    elif isinstance(value, Mapping):
        keys = tuple(value)
        order = find_class_columns(keys, classes, argument) if classes else None
        return (
            None
            if order is None
            else _stack_columns([_read_field(value[keys[index]], argument) for index in order], argument)
        )
    elif isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return _read_named_columns(
            value.dtype.names, lambda name: _read_field(value[name], argument), argument, classes
        )
    elif not hasattr(type(value), "to_numpy") and not hasattr(type(value), "columns"):
        return None
    numbers = _read_numeric_frame(value, argument, classes)
    return _read_with_narwhals(value, argument, classes) if numbers is None else numbers


def _read_with_narwhals(value: Any, argument: str, classes: Classes | None) -> Array | None:
    import narwhals as nw
    from narwhals.exceptions import DuplicateError

    if hasattr(type(value), "__arrow_c_array__") and (pyarrow := nw.dependencies.get_pyarrow()):
        # Narwhals accepts arrays and record batches only in chunked form.
        value = pyarrow.chunked_array([pyarrow.array(value)])
    try:
        wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    except DuplicateError:
        headers = tuple(getattr(value, "column_names", value.columns))
        order = find_class_columns(headers, classes, argument) if classes else None
        return np.asarray(value)[:, slice(None) if order is None else order]
    if isinstance(wrapped, nw.LazyFrame):
        raise ValueError(f"{argument} is a lazy frame, which holds no values yet. Collect it first.")
    if isinstance(wrapped, nw.DataFrame):
        return _read_frame(wrapped, argument, classes)
    return _read_column(wrapped, argument, classes) if isinstance(wrapped, nw.Series) else None


def _read_numeric_frame(frame: Any, argument: str, classes: Classes | None) -> Array | None:
    """Convert `frame` in one call if it has only the required columns, numeric and not null. Otherwise return None."""
    if not (hasattr(type(frame), "to_numpy") and hasattr(type(frame), "columns")):
        return None
    order = find_class_columns(tuple(to_builtin(frame.columns)), classes, argument) if classes else None
    if order is not None and len(order) < frame.shape[1]:
        return None
    array: Array = frame.to_numpy()
    if array.size and array.dtype.kind not in "biu" and (array.dtype.kind != "f" or np.isnan(array.min())):
        return None
    return array if order is None or isinstance(order, range) else array[:, order]


def _read_frame(frame: nw.DataFrame[Any], argument: str, classes: Classes | None) -> Array:
    order = find_class_columns(tuple(frame.columns), classes, argument) if classes else None
    if order is not None:
        frame = frame[:, list(order)]
    array = _read_numeric_frame(frame.to_native(), argument, None)
    if array is None:
        return _stack_columns([_read_column(column, argument, None) for column in frame.iter_columns()], argument)
    return array


def _read_column(column: nw.Series[Any], argument: str, classes: Classes | None) -> Array:
    dtype: Any = column.dtype
    if fields := getattr(dtype, "fields", None):
        headers = [field.name for field in fields]
        return _read_named_columns(
            headers, lambda name: _read_column(column.struct.field(name), argument, None), argument, classes
        )
    inner_dtype = dtype
    while hasattr(inner_dtype, "inner"):
        inner_dtype = inner_dtype.inner
    if inner_dtype.is_float() or (inner_dtype is dtype and not column.null_count()):
        return column.to_numpy()
    # A null would cast integers to floats, and so turn labels into scores.
    return np.fromiter(column.to_list(), object, len(column))


def _reorder_frame_row(column: Any, array: Array, argument: str, classes: Classes) -> Array:
    """Reorder `array` by class if `column` is one row of a pandas frame, whose index holds the frame's headers."""
    order = find_class_columns(tuple(column.index), classes, argument) if isinstance(column.index[0], str) else None
    if order is not None and list(order) == [1, 0] and set(column.index) != set(classes.names):
        raise ValueError(
            f"{argument} has the index {list(column.index)}, so it may be two samples or the classes of one row. "
            "For samples, pass its to_numpy(). For one row, pass its to_frame().T."
        )
    return array if order is None else array[order]


def _read_field(value: Any, argument: str) -> Array:
    """Convert one column of a dict or of a structured array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    array = read_table(value, argument, None)
    if array is None and np.ma.is_masked(value):
        return np.array(value.tolist(), object)
    return np.asarray(value) if array is None else array


def _read_named_columns(
    headers: Sequence[Any], get_column: Callable[[Any], Array], argument: str, classes: Classes | None
) -> Array:
    order = find_class_columns(tuple(headers), classes, argument) if classes else None
    return _stack_columns([get_column(headers[index]) for index in order or range(len(headers))], argument)


def _stack_columns(columns: list[Array], argument: str) -> Array:
    if not columns:
        raise ValueError(f"{argument} is a table with no columns.")
    shapes = list(dict.fromkeys(column.shape for column in columns))
    if len(shapes) > 1:
        raise ValueError(
            f"{argument} has columns of the shapes {format_truncated_list(shapes)}, but they must be the same."
        )
    if any(column.dtype.kind in "US" for column in columns):  # NumPy would stringify the numeric columns.
        columns = [column.astype(object) for column in columns]
    if len(columns) == 1 and columns[0].ndim and len(columns[0]) and np.ndim(columns[0][0]):  # a list in each row
        return columns[0]
    return np.stack(columns, axis=min(1, len(shapes[0])))
