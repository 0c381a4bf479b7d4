"""Matches the names of a table's columns, or the keys of a dict, to the classes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Any

from streammetrics.inputs.classes import Classes, Name, format_truncated_list, parse_numeral, to_builtin

UNNAMED_COLUMN = "column_0"  # polars' default name for the first column
WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\d+")  # also within "probDog" and "dog2"


@lru_cache(maxsize=32)  # Successive batches have the same headers.
def find_class_columns(raw_headers: tuple[Any, ...], classes: Classes, argument: str) -> Sequence[int] | None:
    """Return the column index of each class, or None if `raw_headers` name no class. Raise if they name only some."""
    if len(raw_headers) == len(classes) and raw_headers == tuple(classes.declared_names):
        return range(len(raw_headers))
    headers = list(map(to_builtin, raw_headers))
    numbers = [parse_numeral(str(header)) for header in headers]
    is_numbered = set(numbers) == set(range(len(headers)))  # a frame's default column names
    if is_numbered and len(headers) != len(classes):
        return None

    keys: list[Any] = _strip_affixes(list(map(str, headers)), classes)
    if not classes.has_names:  # A CSV file or a polars frame can name the class 7 only as "7".
        keys = [key if parse_numeral(key) is None else parse_numeral(key) for key in keys]
    column_indices = _find_column_indices(keys, classes, argument)
    if len(column_indices) == len(classes):
        if is_numbered and classes.has_numeral_conflict:
            classes.check_unambiguous_label(headers[0], f"The header of {argument}")
        return [column_indices[name] for name in classes.names]
    if is_numbered and classes.has_names:  # The numbers are class indices.
        indices_by_number = {number: column_index for column_index, number in enumerate(numbers)}
        return [indices_by_number[class_index] for class_index in range(len(classes))]
    if numbers == list(range(len(headers))):
        return None
    if len(headers) == 1 and (not classes.has_names or (len(classes) == 2 and classes.names[1] in column_indices)):
        return None  # This is a column of labels, or the positive class's column.
    _reject_partial_match(keys, column_indices, classes, argument)
    _reject_embedded_names([header for header in headers if isinstance(header, str)], classes, argument)
    return None


def _strip_affixes(keys: list[str], classes: Classes) -> list[str]:
    """Strip the affixes around class names: "label_cat" and "label_dog", or "P(cat)" and "P(dog)"."""
    if len(keys) < len(classes) or keys[0] == UNNAMED_COLUMN:
        return keys
    names, key_set = list(map(str, classes.names)), set(keys)
    if key_set.issuperset(names):
        return keys
    candidate_affixes = {
        (key[: match.start()], key[match.end() :]) for key in keys for match in re.finditer(re.escape(names[0]), key)
    }
    affixes = [
        (prefix, suffix)
        for prefix, suffix in candidate_affixes
        if all(prefix + name + suffix in key_set for name in names)
    ]
    if len(affixes) != 1:
        return keys
    [(prefix, suffix)] = affixes
    if not classes.has_names and (prefix[-1:].isdigit() or suffix[:1].isdigit()):  # "p10" does not name the class 0.
        return keys
    names_by_key = {prefix + name + suffix: name for name in names}
    return [names_by_key.get(key, key) for key in keys]


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in WORD_PATTERN.findall(text))


def _reject_embedded_names(headers: list[str], classes: Classes, argument: str) -> None:
    """Raise if unmatched `headers` contain class names, since the column order is then unreliable."""
    if not headers or headers[0] == UNNAMED_COLUMN or (len(headers) == 1 and len(classes) > 2):
        return
    if not classes.has_names:  # Columns may be numbered from any start, as long as they and the classes ascend.
        numbers = [list(map(int, re.findall(r"[0-9]{1,18}", header))) for header in headers]
        nonempty_numbers = [header_numbers for header_numbers in numbers if header_numbers]
        if nonempty_numbers == sorted(nonempty_numbers) and list(classes.names) == sorted(classes.names):
            return
    # One column may be the positive class's.
    names = {_split_words(str(name)): name for name in (classes.names[:1] if len(headers) == 1 else classes.names)}
    lengths = set(map(len, names)) - {0}
    for header in headers:
        words = _split_words(header)
        phrases = (words[start : start + length] for length in lengths for start in range(len(words)))
        if (phrase := next((phrase for phrase in phrases if phrase in names), None)) is not None:
            raise ValueError(
                f"{argument} has the column {header!r}, which contains the class name {names[phrase]!r}, but its "
                f"columns {format_truncated_list(headers)} do not match the classes "
                f"{format_truncated_list(classes.names)} one to one. Rename each "
                "column to its class. If they are in the classes' order already, pass the table's to_numpy()."
            )


@lru_cache(maxsize=32)
def align_headers(headers: tuple[Any, ...], target_headers: tuple[Any, ...], argument: str) -> list[int] | None:
    """Return the index in `headers` of each target header, or None if the order is the same or no name is shared."""
    if len(headers) != len(target_headers) or headers == target_headers:
        return None
    keys, target_keys = (list(map(str, column_names)) for column_names in (headers, target_headers))
    if set(keys).isdisjoint(target_keys):
        keys, target_keys = _strip_common_affixes(keys), _strip_common_affixes(target_keys)
    keys, target_keys = (list(map(_normalize_name, column_names)) for column_names in (keys, target_keys))
    indices = {key: index for index, key in enumerate(keys)}
    if len(indices) == len(keys) and indices.keys() == set(target_keys):
        return [indices[key] for key in target_keys]
    if any(key in indices and keys[index] != key for index, key in enumerate(target_keys)) and not keys[0].isdigit():
        raise ValueError(
            f"{argument} has the columns {format_truncated_list(headers)} and target has "
            f"{format_truncated_list(target_headers)}. They share only "
            "some names, in another order. Give both the same column names."
        )
    return None


def _strip_common_affixes(keys: list[str]) -> list[str]:
    """Remove the words that all `keys` start or end with, such as "pred" in "pred_a" and "pred_b"."""
    words = list(map(_split_words, keys))
    word_column_sequences = zip(*words, strict=False), zip(*map(reversed, words), strict=False)
    prefix_length, suffix_length = (
        len([*takewhile(lambda column: len(set(column)) == 1, word_columns)]) for word_columns in word_column_sequences
    )
    return [" ".join(key_words[prefix_length : len(key_words) - suffix_length]) for key_words in words]


def _find_column_indices(keys: list[Any], classes: Classes, argument: str) -> dict[Name, int]:
    """Return the column index of each key that is a class name."""
    column_indices: dict[Name, int] = {}
    for column_index, key in enumerate(keys):
        if key in column_indices:
            raise ValueError(f"{argument} has more than one column named {key!r}. Keep one.")
        if key in classes.positions:
            column_indices[key] = column_index
        elif isinstance(key, str):
            classes.check_unambiguous_label(key, f"The header of {argument}")
    return column_indices


def _reject_partial_match(keys: list[Any], column_indices: dict[Name, int], classes: Classes, argument: str) -> None:
    """Raise if `keys` match only some classes, or match only after normalization: the column order is unreliable."""
    missing_names = [name for name in classes.names if name not in column_indices]
    unmatched_keys = {_normalize_name(key): key for key in keys if key not in column_indices}
    for name in missing_names:
        if _normalize_name(name) in unmatched_keys:
            similar_key = unmatched_keys[_normalize_name(name)]
            raise ValueError(f"{argument} has {similar_key!r}, but the class is spelled {name!r}. Rename one to match.")
    if column_indices:
        raise ValueError(
            f"{argument} is read by name, since it has {format_truncated_list(list(column_indices))}, "
            f"but it lacks {format_truncated_list(missing_names)}. Add or rename what is missing."
        )


def _normalize_name(name: Any) -> str:
    return str(name).replace("_", " ").strip().casefold()
