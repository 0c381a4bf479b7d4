"""The changes that one call makes to an accumulator, committed atomically.

Python runs signal handlers, and so raises `KeyboardInterrupt`, only between bytecode instructions. A call therefore
first collects its operations without modifying any state. Each operation is a C function, such as a kernel, a torch
operation or `setattr`, and one loop in C runs them all, with no bytecode in between.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

# Creates the exception for a batch that a kernel has rejected.
ErrorFactory: TypeAlias = Callable[[], Exception]


class InvalidBatchError(Exception):
    """A CPU kernel found an invalid sample, and has modified nothing."""


class Transaction:
    __slots__ = ("_make_error", "_operations", "_post_commit_hooks", "_references", "reserved_rows")

    def __init__(self) -> None:
        self._operations: list[partial[Any]] = []
        self._references: list[object] = []
        self._make_error: ErrorFactory | None = None
        self._post_commit_hooks: list[Callable[[], None]] = []
        self.reserved_rows: dict[object, int] = {}  # each row chunk's used row count after the commit

    def add_operation(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Defer `function(*arguments)`. `function` must not be written in Python, and must not raise."""
        self._operations.append(partial(function, *arguments))

    def add_assignment(self, owner: object, name: str, value: object) -> None:
        self._operations.append(partial(setattr, owner, name, value))

    def add_validating_operation(
        self, operation: "partial[Any]", validate_batch: Callable[[], Any], make_error: ErrorFactory
    ) -> None:
        """Defer an `operation` that may raise `InvalidBatchError`. `validate_batch` is its dry run."""
        if self._make_error is None:  # One such operation can run first, which avoids reading its batch twice.
            self._operations.insert(0, operation)
            self._make_error = make_error
            return
        try:
            validate_batch()
        except InvalidBatchError:
            raise make_error() from None
        self._operations.append(operation)

    def keep_alive(self, *owners: object) -> None:
        """Hold references to `owners`, whose memory an operation accesses by address."""
        self._references.append(owners)

    def add_post_commit_hook(self, hook: Callable[[], None]) -> None:
        """Run `hook` after the commit. It may be interrupted, so no result may depend on it."""
        self._post_commit_hooks.append(hook)

    def commit(self) -> None:
        try:
            deque(map(partial.__call__, self._operations), maxlen=0)  # consumes the iterator in C
        except InvalidBatchError:
            assert self._make_error
            raise self._make_error() from None
        for hook in self._post_commit_hooks:
            hook()
