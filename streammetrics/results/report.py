"""Tables of scores, as text for terminals and as HTML for notebooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from streammetrics.kernels.spec import Array

if TYPE_CHECKING:
    import pandas  # type: ignore[import-untyped,unused-ignore]

ReportRows: TypeAlias = Sequence[Sequence[Any]]
MAX_NAME_LENGTH = 60


def format_name(name: object) -> str:
    """Return `name` with non-printable characters escaped, truncated to `MAX_NAME_LENGTH`."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(name))
    return text if len(text) <= MAX_NAME_LENGTH else text[: MAX_NAME_LENGTH - 3] + "..."


class Amount(str):
    """A formatted count or total weight. `number` holds the unformatted value."""

    number: float


def format_count(count: float) -> Amount:
    """Format a count or total weight as a table cell. Plain floats in a table are formatted as scores."""
    cell = Amount(f"{count:,.0f}" if count % 1 == 0 and count < 2**63 else f"{count:,.6g}")
    cell.number = count
    return cell


class Report(str):
    """A table of scores. It is a string, which notebooks show as HTML."""

    _cells: list[list[str]]
    _header: Sequence[str]
    _rows: ReportRows

    @classmethod
    def from_rows(cls, header: Sequence[str], rows: ReportRows, digits: int) -> Report:
        """Each row is a name and its cells, and may omit trailing cells. Floats get `digits` decimals."""
        cells = [list(header)]
        for name, *values in rows:
            formatted_values = [f"{value:.{digits}f}" if isinstance(value, float) else str(value) for value in values]
            blanks = [""] * (len(header) - 1 - len(formatted_values))
            cells.append([format_name(name), *formatted_values, *blanks])
        report = cls(_render_table(cells, "simple"))
        report._cells, report._header, report._rows = cells, header, rows
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # Notebooks would typeset the text between two dollar signs.
        return _render_table(self._cells, "html").replace("$", "<span>$</span>")


def _render_table(cells: list[list[str]], table_format: str) -> str:
    from tabulate import tabulate

    alignments = ["left", *["right"] * (len(cells[0]) - 1)]
    return str(tabulate(cells[1:], cells[0], table_format, colalign=alignments, disable_numparse=True))


def to_data_frame(header: Sequence[str], rows: ReportRows) -> pandas.DataFrame:
    """Convert report rows to a DataFrame indexed by name. Spacer rows are dropped, and non-numeric cells are NaN."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("to_frame() needs pandas. Install it with: pip install pandas") from error

    def get_number(cell: Any) -> Any:
        return getattr(cell, "number", math.nan) if isinstance(cell, str) else cell

    data_rows, columns = [row for row in rows if len(row) > 1], list(header[1:])
    records = [dict(zip(columns, map(get_number, row[1:]), strict=False)) for row in data_rows]
    return pandas.DataFrame(records, index=[row[0] for row in data_rows], columns=columns)


def build_truncated_rows(
    make_row: Callable[[Any], list[Any]], sort_scores: Array, seen_mask: Array, max_rows: int | None
) -> list[list[Any]]:
    """Return `make_row(index)` for each index, truncated to `max_rows`.

    Truncation first drops the indices outside `seen_mask`, then keeps the highest and lowest `sort_scores`.
    """
    if max_rows is None or len(sort_scores) <= max_rows:
        return [make_row(index) for index in range(len(sort_scores))]
    seen_indices = np.flatnonzero(seen_mask)
    if len(seen_indices) <= max_rows:
        return [*map(make_row, seen_indices), [f"... {len(sort_scores) - len(seen_indices):,} not seen"]]
    ranked_indices = seen_indices[np.argsort(-sort_scores[seen_indices], kind="stable")]
    best_indices, worst_indices = (
        ranked_indices[: max_rows // 2],
        ranked_indices[len(ranked_indices) - (max_rows + 1) // 2 :],
    )
    return [*map(make_row, best_indices), [f"... {len(sort_scores) - max_rows:,} more"], *map(make_row, worst_indices)]
