"""Converts any supported container to a tensor that kernels can read in place."""

import re
from collections.abc import Mapping, Sequence
from itertools import repeat
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streammetrics.inputs import tables
from streammetrics.inputs.batch import has_rows
from streammetrics.inputs.classes import Classes
from streammetrics.inputs.headers import align_headers, find_class_columns
from streammetrics.kernels.devices import upload_tensor
from streammetrics.kernels.spec import Array

UNKNOWN_NAME_CODE = -(2**63)  # never a class, nor an ignore_index
IGNORED_NAME_CODE = -(2**62)  # the code of a string ignore_index that is not a class
SUPPORTED_DTYPES = {
    torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.int8, torch.int16, torch.int32,
    torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
}  # fmt: skip
NUMERIC_TEXT_PATTERN = re.compile(r"\s*([+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?|true|false)\s*", re.IGNORECASE)
MISSING_TYPE_NAMES = {"NoneType", "NAType"}
# C types that NumPy distinguishes from the default type of their size, and torch may reject: long double on Windows.
ALIAS_DTYPE_CHARS = {
    dtype.char
    for dtype in map(np.dtype, np.typecodes["AllInteger"] + np.typecodes["Float"])
    if np.dtype(dtype.str).char != dtype.char
}


class Vocabulary(NamedTuple):
    """How the non-numeric values and the column names of one argument map to numbers."""

    names: Mapping[Any, int] = {}  # the integer code of each string
    booleans: tuple[int, int] | None = None  # the codes of False and True, where integers are labels
    columns: Classes | None = None  # the classes that a table's column names may match
    classes: Classes | None = None  # the source of `names`
    # Under on_invalid="wrong", a string among numbers, or a number among names, is a wrong prediction and not an error.
    accepts_any_prediction: bool = False
    ragged_fix: str = "Pad the target's with ignore_index, or pass one flat list."


NUMERIC_VOCABULARY = Vocabulary()


def convert_to_tensor(value: Any, argument: str, vocabulary: Vocabulary = NUMERIC_VOCABULARY) -> Tensor:
    """Convert `value` to a numeric tensor, without a copy if possible. Errors name `argument`."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":  # faster than isinstance(value, Tensor)
        return _wrap_array(value, argument)
    if isinstance(value, Tensor):
        return _to_plain_tensor(value, argument)
    if isinstance(value, list | tuple):
        if value and isinstance(value[0], Tensor):
            return _to_plain_tensor(_stack_tensors(value, argument, vocabulary), argument)
        if value and isinstance(value[0], str):
            return torch.from_numpy(_encode_names(value, argument, vocabulary))
    elif vocabulary.names and tables.is_pandas_column(value) and len(value) and isinstance(value.values[0], str):
        # `factorize` is many times faster than one dict lookup per row.
        codes, distinct_names = value.factorize(use_na_sentinel=False)
        return torch.from_numpy(_encode_names(distinct_names.tolist(), argument, vocabulary)[codes])
    array = convert_to_array(value, argument, vocabulary)
    if array.dtype.kind in "OUST":
        array = _to_numeric_array(array, argument, vocabulary)
    return _wrap_array(array, argument)


def convert_to_array(value: Any, argument: str, vocabulary: Vocabulary = NUMERIC_VOCABULARY) -> Array:
    """Convert `value` to an array that keeps names and missing values. A table's columns are put in class order."""
    if type(value) is np.ndarray and value.dtype.names is None:
        return value
    if isinstance(value, np.ndarray) and value.dtype.names is None and np.ma.is_masked(value):
        raise ValueError(f"{argument} has masked values. Fill the target's with ignore_index.")
    if isinstance(value, list | tuple):
        return _convert_nested_list(value, argument, vocabulary)
    array = tables.read_table(value, argument, vocabulary.columns, holds_labels=bool(vocabulary.names))
    if array is None:
        return _convert_nested_list(value.toarray() if hasattr(value, "toarray") else value, argument, vocabulary)
    return array


def align_columns(tensor: Tensor, value: Any, target: Any, argument: str, classes: Classes | None = None) -> Tensor:
    """Reorder the columns of `tensor`, converted from the table `value`, to match the column names of `target`."""
    headers = None if value is tensor or tensor.ndim != 2 else tables.get_headers(value)
    if headers is None or len(headers) != tensor.shape[1] or (target_headers := tables.get_headers(target)) is None:
        return tensor
    if classes and any(
        find_class_columns(column_names, classes, argument) is not None for column_names in (headers, target_headers)
    ):
        return tensor  # The columns are already in class order.
    order = align_headers(headers, target_headers, argument)
    return tensor if order is None else tensor[:, order]


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    return type(value).__name__ in MISSING_TYPE_NAMES or (isinstance(value, float) and value != value)


def unwrap_dtensor(tensor: Tensor, argument: str) -> Tensor:
    """Return the local tensor of a replicated `DTensor`, or any other tensor unchanged."""
    placements = getattr(tensor, "placements", None)  # Importing DTensor would slow startup.
    if placements is None:
        return tensor
    if not all(placement.is_replicate() for placement in placements):
        raise ValueError(
            f"{argument} is a DTensor with the placements {placements}, so this rank holds only part of its values. "
            "Pass the result of `.full_tensor()`, which every rank of its mesh must call."
        )
    return tensor.to_local()  # type: ignore[attr-defined,no-any-return]


def _is_wrapper(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _to_plain_tensor(tensor: Tensor, argument: str) -> Tensor:
    if _is_wrapper(tensor) and _is_wrapper(tensor := unwrap_dtensor(tensor, argument)):
        # The result of an asynchronous collective. Its class is private, but `clone` also waits, and unwraps it.
        tensor = getattr(tensor, "wait", tensor.clone)()
    if tensor.is_nested or _is_wrapper(tensor):
        raise ValueError(
            f"{argument} is a {'nested tensor' if tensor.is_nested else type(tensor).__name__}, "
            "which wraps its values. Pass a plain tensor."
        )
    if type(tensor) is not Tensor:
        tensor = tensor.as_subclass(Tensor)
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor.dtype not in SUPPORTED_DTYPES:
        if tensor.is_complex():
            raise ValueError(f"{argument} is {tensor.dtype}, but must hold real numbers.")
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().float()
    return tensor.resolve_neg()


def _stack_tensors(rows: Any, argument: str, vocabulary: Vocabulary) -> Tensor:
    try:
        return torch.stack(rows)
    except (RuntimeError, TypeError) as error:
        fix = f". {vocabulary.ragged_fix}" if len({getattr(row, "shape", None) for row in rows} - {None}) > 1 else ""
        raise ValueError(f"{argument} is a list of tensors that do not stack: {error}{fix}") from None


def _convert_nested_list(value: Any, argument: str, vocabulary: Vocabulary) -> Array:
    try:
        array = np.asarray(value)
        has_mixed_types = array.dtype.kind == "U" and isinstance(value, list | tuple)  # NumPy stringifies numbers.
        return np.asarray(value, object) if has_mixed_types else array
    except ValueError:
        raise ValueError(f"{argument} has rows of different lengths. {vocabulary.ragged_fix}") from None


def _to_numeric_array(array: Array, argument: str, vocabulary: Vocabulary) -> Array:
    """Convert a string or object array to numbers. Columns with missing values or list elements give such arrays."""
    values = (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).ravel().tolist()
    if array.dtype.kind != "O" or any(isinstance(value, str) for value in values):
        return _encode_names(values, argument, vocabulary).reshape(array.shape)
    missing_mask = np.fromiter(map(is_missing, values), bool, len(values))
    numbers = _convert_nested_list(
        [value for value, missing in zip(values, missing_mask, strict=True) if not missing], argument, vocabulary
    )
    if numbers.ndim > 1 and numbers.dtype.kind == "O":  # The nested lists contain names or missing values.
        numbers = _to_numeric_array(numbers, argument, vocabulary)
    if missing_mask.any() and numbers.dtype.kind != "O":
        holds_labels = vocabulary.booleans and numbers.dtype.kind in "iub"
        filled_array = np.full((len(missing_mask), *numbers.shape[1:]), UNKNOWN_NAME_CODE if holds_labels else np.nan)
        filled_array[~missing_mask] = (
            np.take(vocabulary.booleans or (0, 1), numbers) if numbers.dtype == bool else numbers
        )
        numbers = filled_array
    if numbers.dtype.kind == "O" and all(isinstance(value, int | float) for value in values):
        raise ValueError(f"{argument} holds an integer that does not fit in 64 bits. Check it, or pass floats.")
    if numbers.dtype.kind == "O" or (not array.ndim and values[0] is None):
        raise ValueError(
            f"{argument} holds a {type(values[0]).__name__}, "
            "but must be a tensor, array, column or list of numbers or class names."
        )
    return numbers.reshape(array.shape + numbers.shape[1:])


def _encode_names(values: Any, argument: str, vocabulary: Vocabulary) -> Array:
    names = vocabulary.names
    if not names and len(values):
        texts = [value for value in values if isinstance(value, str)]
        # A numeric string may have been meant as that number.
        text = (
            next(filter(NUMERIC_TEXT_PATTERN.fullmatch, texts), None) if vocabulary.accepts_any_prediction else texts[0]
        )
        if text is None:
            non_text_values = [None if isinstance(value, str) else value for value in values]
            return _to_numeric_array(np.fromiter(non_text_values, object, len(non_text_values)), argument, vocabulary)
        raise ValueError(
            f"{argument} holds {text!r}, but must hold numbers here. "
            "Only labels that are named in `classes` can be text; scores, weights and multilabel columns cannot."
        )
    codes = np.fromiter(map(names.get, values, repeat(UNKNOWN_NAME_CODE)), np.int64, len(values))
    for index in np.flatnonzero(codes == UNKNOWN_NAME_CODE):
        value: Any = values[index]
        is_integer = isinstance(value, int | np.integer) or (isinstance(value, float) and value % 1 == 0)
        if is_integer and not vocabulary.accepts_any_prediction:  # a class index or the ignore_index
            codes[index] = value if abs(int(value)) < 2**62 else UNKNOWN_NAME_CODE
        elif vocabulary.classes:
            vocabulary.classes.check_unambiguous_label(value, argument)
    return codes


def _wrap_array(array: Array, argument: str) -> Tensor:
    dtype = array.dtype
    if dtype.kind not in "biuf":
        raise ValueError(f"{argument} is {dtype}, but must hold real numbers or class names.")
    flags = array.flags
    has_valid_strides = flags.c_contiguous or all(
        stride >= 0 and stride % dtype.itemsize == 0 for stride in array.strides
    )
    if not (has_valid_strides and flags.aligned and dtype.isnative and dtype.itemsize <= 8):
        array = array.astype(f"{dtype.kind}{min(dtype.itemsize, 8)}", order="C")
    elif not flags.writeable or array.size <= 1 or min(array.strides) < 0:
        # torch warns about read-only memory, which is never written here, and rejects even unused negative strides.
        interface: dict[str, Any] = array.__array_interface__
        interface["data"] = interface["data"][0], False
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array.view(array.dtype.str) if array.dtype.char in ALIAS_DTYPE_CHARS else array)


def split_rows(value: Any, order: Array, split_indices: list[int], row_count: int, argument: str) -> Sequence[Any]:
    """Reorder the rows of `value` by `order`, and split at `split_indices`. Each chunk converts as `value` would."""
    if isinstance(value, Mapping):
        columns = {
            name: split_rows(column, order, split_indices, row_count, argument) for name, column in value.items()
        }
        return [
            {name: chunks[chunk_index] for name, chunks in columns.items()}
            for chunk_index in range(len(split_indices) + 1)
        ]
    if not has_rows(value):
        return [value] * (len(split_indices) + 1)
    if len(value) != row_count:
        raise ValueError(f"{argument} has {len(value)} rows, but the batch has {row_count}. Give one for each.")
    if isinstance(value, Tensor):
        return (
            _to_plain_tensor(value, argument)
            .detach()[upload_tensor(torch.from_numpy(order), value.device)]
            .tensor_split(split_indices)
        )
    if isinstance(value, Sequence):
        return [
            [value[row_index] for row_index in row_indices.tolist()] for row_indices in np.split(order, split_indices)
        ]
    if isinstance(value, np.ndarray):
        return np.split(value[order], split_indices)
    take_rows = value.take if hasattr(value, "take") else value.__getitem__  # pandas and Arrow, or polars
    return [take_rows(row_indices) for row_indices in np.split(order, split_indices)]
