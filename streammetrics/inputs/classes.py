"""The classes (or groups, or tags) of an accumulator, and the mapping from labels to class indices."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from itertools import islice
from typing import Any, TypeAlias

from streammetrics.kernels.spec import Labels

Name: TypeAlias = int | str
ClassDeclaration: TypeAlias = int | Iterable[str] | Iterable[int]

MAX_LISTED_CLASSES = 2**24  # A listed class takes over 100 bytes of Python objects, so this is about 2 GiB.
NUMERAL_PATTERN = re.compile(r"\s*([+-]?[0-9]{1,18})(\.0*)?\s*")


def to_builtin(value: Any) -> Any:
    """Convert a NumPy or torch scalar or array, or an Arrow column, to built-in objects."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value.to_pylist() if hasattr(value, "to_pylist") else value


def format_truncated_list(values: Sequence[Any], max_count: int = 8) -> str:
    listed_text = ", ".join(map(repr, values[:max_count]))
    return f"[{listed_text}]" if len(values) <= max_count else f"[{listed_text}, ... {len(values):,} in all]"


def parse_numeral(text: str) -> int | None:
    """Parse a text such as "7", "07" or "7.0" as an integer. Return None for any other text."""
    match = NUMERAL_PATTERN.fullmatch(text)
    return int(match[1]) if match else None


class Classes:
    """A count, a list of names, or a list of integer label values.

    `names` are distinct: two classes declared as "crane" are "crane (134)" and "crane (517)", after their indices.
    """

    names: Sequence[Name]
    _renamed: Mapping[Name, str] = {}  # maps each disambiguated name to its declared, duplicate name

    def __init__(self, declaration: ClassDeclaration, *, min_count: int, argument: str = "classes") -> None:
        if type(declaration) is not int:
            declaration = _parse_declaration(declaration, argument)
        if isinstance(declaration, int):
            if declaration >= 2**62:
                raise ValueError(
                    f"{argument} is {declaration:,}, which exceeds the state limit of 2 GiB. Pass a smaller count."
                )
            self.names = range(declaration)
        else:
            self.names = _validate_names(list(declaration), argument)
            if self.names and self.has_names and len(set(self.names)) < len(self.names):
                self._disambiguate_names()
        if len(self.names) < min_count:
            raise ValueError(f"{argument} is {declaration!r}, but there must be at least {min_count}.")

    def _disambiguate_names(self) -> None:
        name_counts, names, renamed = Counter(self.names), list(self.names), {}
        for class_index, declared_name in enumerate(self.names):
            if name_counts[declared_name] > 1:
                while names[class_index] in name_counts:
                    names[class_index] = f"{names[class_index]} ({class_index})"
                renamed[names[class_index]] = str(declared_name)
        self.names, self._renamed = tuple(names), renamed

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        index_range = f"0 to {len(self) - 1}"
        if isinstance(self.names, range):
            return index_range
        return (
            f"{format_truncated_list(self.names)} or {index_range}"
            if self.has_names and not self.has_numeral_conflict
            else format_truncated_list(self.names)
        )

    @property
    def has_names(self) -> bool:
        return isinstance(self.names[0], str)

    @property
    def declared_names(self) -> Sequence[Name]:
        """The names as declared, which may contain duplicates."""
        return [self._renamed.get(name, name) for name in self.names] if self._renamed else self.names

    @property
    def setting(self) -> int | list[Name]:
        return len(self) if isinstance(self.names, range) else list(self.declared_names)

    @cached_property
    def positions(self) -> dict[Any, int]:
        return {name: class_index for class_index, name in enumerate(self.names)}

    @cached_property
    def numerals(self) -> dict[int, Name]:
        """The names that parse as an integer other than their class index, keyed by that integer."""
        parsed_numbers = map(parse_numeral, map(str, self.declared_names)) if self.has_names else ()
        return {
            number: self.names[class_index]
            for class_index, number in enumerate(parsed_numbers)
            if number is not None and number != class_index
        }

    @cached_property
    def has_numeral_conflict(self) -> bool:
        """Whether a name parses as the index of another class, which makes integer labels ambiguous."""
        return any(0 <= number < len(self) for number in self.numerals)

    @cached_property
    def _duplicate_names(self) -> set[str]:
        return set(self._renamed.values())

    def check_unambiguous_label(self, label: Any, argument: str) -> None:
        """Raise if `label` is a name that several classes share, or an integer that may be a name or an index."""
        if isinstance(label, str) and label in self._duplicate_names:
            distinct_names = [name for name, declared_name in self._renamed.items() if declared_name == label]
            raise ValueError(
                f"{argument} holds {label!r}, but {len(distinct_names)} classes have that name. "
                f"Give the position of the one you mean, or one of {format_truncated_list(distinct_names)}."
            )
        if not isinstance(label, int | float) or isinstance(label, bool) or label % 1 != 0:
            return
        if label in self.numerals or (self.has_numeral_conflict and 0 <= label < len(self)):
            number = int(label) if label in self.numerals else next(iter(self.numerals))
            name = self.numerals[number]
            class_at_index = repr(self.names[number]) if 0 <= number < len(self) else "no class"
            raise ValueError(
                f"{argument} holds the number {label!r}, and the names {format_truncated_list(self.names)} "
                "are numbers too: "
                f"names or positions? {number} is {name!r} as a name, and {class_at_index} as a position. "
                f"If you mean names, pass them as text, or declare integers: [int(name) for name in names]. "
                f'If you mean positions, declare the count, {len(self)}, or names that are not numbers: "#{name}".'
            )

    def find_index(self, label: Any) -> int | None:
        """Return the class index of `label`, or None. With named classes, an integer `label` is an index."""
        label = to_builtin(label)
        if isinstance(label, str):
            self.check_unambiguous_label(label, "An argument")
        if isinstance(label, int | float) and (self.has_names or isinstance(self.names, range)):
            return int(label) if 0 <= label < len(self) and label % 1 == 0 else None
        return self.positions.get(label) if isinstance(label, int | float | str) else None

    def select_indices(self, labels: Iterable[Name]) -> list[int]:
        """Return the class indices of `labels`, in the same order."""
        labels = to_builtin(labels)
        if isinstance(labels, str) or not isinstance(labels, Iterable):
            raise ValueError(f"labels is {labels!r}, but must be a list. Use labels=[{labels!r}].")
        class_indices = []
        for label in map(to_builtin, labels):
            self.check_unambiguous_label(label, "labels")
            class_index = self.find_index(label)
            if class_index is None:
                raise ValueError(f"labels holds {label!r}, but the classes are {self}.")
            class_indices.append(class_index)
        if not class_indices or len(set(class_indices)) < len(class_indices):
            raise ValueError("labels must name at least one class, and none twice.")
        return class_indices

    def to_labels(self, ignore: int | None = None) -> Labels:
        """Return the `Labels` with which kernels map label values to class indices."""
        if isinstance(self.names, range) or self.has_names:
            return Labels(len(self.names), ignore=ignore)
        values = tuple(map(int, self.names))
        if values == tuple(range(values[0], values[0] + len(values))):
            return Labels(len(self), first=values[0], ignore=ignore)
        return Labels(len(self), values=values, ignore=ignore)


def _parse_declaration(declaration: Any, argument: str) -> int | list[Any]:
    if isinstance(declaration, range) and declaration.start == 0 and declaration.step == 1:
        return declaration.stop
    too_long_message = (
        f"{argument} lists over {MAX_LISTED_CLASSES:,} entries, which exceeds the limit of 2 GiB. "
        "Pass fewer, or a count."
    )
    if _is_too_long(declaration):
        raise ValueError(too_long_message)
    declaration = to_builtin(declaration)
    if isinstance(declaration, int):
        return declaration
    if isinstance(declaration, Mapping):  # an id2label or a label2id
        ids = set(range(len(declaration)))
        names_by_id = (
            declaration if set(declaration) == ids else {class_id: name for name, class_id in declaration.items()}
        )
        if set(names_by_id) != ids:
            raise ValueError(
                f"{argument} is a mapping, so it must pair each name with one id from 0 up. Or pass a list."
            )
        if all(name in ids for name in map(to_builtin, names_by_id.values())) and any(
            names_by_id[names_by_id[class_id]] != class_id for class_id in ids
        ):
            raise ValueError(
                f"{argument} maps ids to ids, so it may be an id2label or a label2id. Pass a list of labels."
            )
        declaration = [names_by_id[class_id] for class_id in range(len(declaration))]
    if isinstance(declaration, str | bytes | set | frozenset) or not isinstance(declaration, Iterable):
        raise ValueError(
            f"{argument} is {declaration!r}, but must be a count, or an ordered list of names or of integers."
        )
    entries = list(islice(declaration, MAX_LISTED_CLASSES + 1))  # An iterator may be infinite.
    if len(entries) > MAX_LISTED_CLASSES:
        raise ValueError(too_long_message)
    return list(map(to_builtin, entries))


def _is_too_long(declaration: Any) -> bool:
    try:
        return isinstance(declaration, Sized) and len(declaration) > MAX_LISTED_CLASSES
    except TypeError:  # A 0-dimensional array has no length.
        return False
    except OverflowError:
        return True


def _validate_names(names: list[Any], argument: str) -> Sequence[Name]:
    if all(isinstance(name, str) for name in names):
        return tuple(map(str.__str__, names))  # an enum's value, not its repr
    if not all(isinstance(name, int | float) and name % 1 == 0 and abs(name) < 2**62 for name in names):
        raise ValueError(f"{argument} is {format_truncated_list(names)}, but must be all names or all integers.")
    values = tuple(map(int, names))
    if len(set(values)) < len(values):
        duplicate = Counter(values).most_common(1)[0][0]
        raise ValueError(f"{argument} holds {duplicate!r} more than once. Remove the duplicates.")
    return range(len(values)) if values == tuple(range(len(values))) else values
