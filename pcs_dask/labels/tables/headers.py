"""Finding a grid's header, below any title."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.labels.tables.model import (
    ID_NAME,
    NO_HEADER,
    Column,
    Grid,
    Row,
    Table,
    is_image_name,
    is_label_name,
    is_number,
    normalize_name,
    transpose_rows,
)

TOP_ROWS = 20
BOX_COLUMNS = 4


def name_columns(grid: Grid, requested_names: Sequence[str]) -> Table:
    """`requested_names` are the columns that the options name. Two columns of ids and labels need no header."""
    top = grid.rows[:TOP_ROWS]
    known = _find_known_header(top, set(map(normalize_name, requested_names)))
    start = _find_first_full_row(top) if known is None else known
    columns = transpose_rows(grid.location, grid.rows[start:])
    if known is None and _starts_with_data(columns):
        return Table(grid.location, _name_by_position(grid, columns), grid.is_typed)
    if (header := grid.rows[start]) in (body := grid.rows[start + 1 :]):  # Files that were concatenated.
        columns = transpose_rows(grid.location, [header, *(row for row in body if row != header)])
    _validate_names(grid, start, [column[0] for column in columns])
    return Table(grid.location, {column[0]: column[1:] for column in columns}, grid.is_typed)


def _name_by_position(grid: Grid, columns: list[Column]) -> dict[str, Column]:
    """A table without a header is ids and labels, perhaps with the four numbers of a box, as in Tiny ImageNet."""
    if len(columns) == 2 + BOX_COLUMNS:
        texts = [column for column in columns[1:] if not all(map(is_number, filter(None, set(column))))]
        columns = [columns[0], *texts] if len(texts) == 1 else columns
    if len(columns) > 2:
        raise InputError(f"{grid.location} has no header. Add a first row that names its {len(columns)} columns.")
    return dict(zip(["id", NO_HEADER][-len(columns) :], columns, strict=True))


def _find_known_header(top: list[Row], requested_names: set[str]) -> int | None:
    """Return the first of the rows above the data that look most like a header by their words."""
    widest = max(map(_count_filled, top))

    def score_row(row: Row) -> tuple[bool, bool, bool]:
        """It names the ids; it is as wide as the table; it names the labels."""
        keys = [normalize_name(cell) for cell in row if cell]
        if len(keys) < 2 or not any(key in requested_names or ID_NAME.fullmatch(key) for key in keys[:3]):
            return False, False, False
        return True, len(keys) == widest, any(map(is_label_name, keys))

    starts = [row[0] if _count_filled(row) > 1 else "" for row in top]
    is_data = [is_image_name(cell) or _differ_by_number(cell, below) for cell, below in pairwise([*starts, ""])]
    data_start = [*is_data, True].index(True)
    best = max(range(data_start), key=lambda index: score_row(top[index]), default=None)
    return best if best is not None and score_row(top[best])[0] else None


def _find_first_full_row(top: list[Row]) -> int:
    """Skip titles: rows with fewer cells, or the rows above the one that heads a list of image files."""
    filled = list(map(_count_filled, top))
    if _is_id(top[0][0]) and filled[0] >= min(max(filled), 2):
        return 0
    start = next(index for index, count in enumerate(filled) if count >= min(max(filled), max(2, max(filled) - 1)))
    first_file = next((index for index, row in enumerate(top) if is_image_name(row[0])), 0)
    if first_file > start + 1 and all(is_image_name(row[0]) for row in top[first_file:]):
        above = top[first_file - 1]
        is_new = not any(cell in row for cell in above if cell for row in top[first_file:])
        return first_file - 1 if is_new and filled[first_file - 1] == max(filled) else start
    return start


def _starts_with_data(columns: list[Column]) -> bool:
    """The first row is data if it starts with an id, or if its label is a number or one that later rows have too."""
    ids, labels = columns[0], columns[-1]
    is_label = len(columns) <= 2 and bool(labels[0]) and (labels[0].isdecimal() or labels[0] in labels[1:])
    return _is_id(ids[0]) or _differ_by_number(ids[0], ids[:2][-1]) or (is_label and bool(ids[0]))


def _differ_by_number(cell: str, other: str) -> bool:
    """As img_9 and img_10 do."""
    return cell != other and re.sub(r"\d+", "0", cell) == re.sub(r"\d+", "0", other)


def _validate_names(grid: Grid, header_index: int, names: list[str]) -> None:
    if "" in names[1:]:
        header = grid.rows[header_index]
        strays = (
            (number, row, cell)
            for number, row in zip(grid.row_numbers[header_index:], grid.rows[header_index:], strict=True)
            for index, cell in enumerate(row)
            if index and cell and not any(header[index : index + 1])
        )
        number, row, cell = next(strays)
        raise InputError(
            f"row {number} of {grid.location} ({row[0]!r}) has the value {cell!r} beyond its named columns. "
            "Remove it, name that column, or quote cells that hold the delimiter."
        )
    if repeated := [name for name, count in Counter(map(fold, names)).items() if count > 1]:
        raise InputError(f"{grid.location} has two columns named {repeated[0]!r}.")


def _count_filled(row: Row) -> int:
    return sum(map(bool, row))


def _is_id(cell: str) -> bool:
    return is_image_name(cell) or cell.isdecimal()
