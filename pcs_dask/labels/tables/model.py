"""A table of text before and after its header is found, and what the usual column names mean."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from posixpath import splitext
from typing import Any

from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.sources.images.decoding import EXTENSIONS
from pcs_dask.storage.location import Location

ID_NAME = re.compile(
    r"id|row|key|fname|(image|img|file|photo|picture)?(id|name|path|filename|filepath|file)s?|image|img|photo|picture"
)
ONE_LABEL_NAME = re.compile("(label|class|category|concept|tag|target|species|breed|choice|y)(name|id)?")
TAG_LIST_NAME = re.compile("labels|classes|categories|concepts|tags|keywords|choices")
NO_HEADER = "(no header)"
NULL = "<NA>"
"""The text of a typed table's null, which is unknown even where an empty cell is an empty list."""
MAX_CELLS = 100_000_000

type Row = tuple[str, ...]
"""Not a list, which the garbage collector would traverse repeatedly."""
type Column = Sequence[str]


@dataclass(frozen=True)
class Grid:
    """The rows of a file that are not empty, their cells stripped."""

    location: Location
    rows: list[Row]
    row_numbers: Sequence[int]
    """As a spreadsheet shows them."""
    is_typed: bool = False
    """The file stores numbers as numbers."""

    @classmethod
    def from_rows(cls, location: Location, rows: list[Row], first_number: int = 1, is_typed: bool = False) -> Grid:
        numbers = [number for number, row in enumerate(rows, first_number) if any(row)]
        kept = rows if len(numbers) == len(rows) else [rows[number - first_number] for number in numbers]
        return cls(location, kept, numbers, is_typed)


@dataclass(frozen=True)
class Table:
    """Named columns of equal length."""

    location: Location
    columns: dict[str, Column]
    is_typed: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def drop_columns(self, *names: str | None) -> Table:
        dropped = set(names)
        return replace(self, columns={name: cells for name, cells in self.columns.items() if name not in dropped})

    def find_column(self, requested: str) -> str | None:
        return next((name for name in self.columns if normalize_name(name) == normalize_name(requested)), None)

    def match_columns(self, pattern: re.Pattern[str]) -> list[str]:
        return [name for name in self.columns if pattern.fullmatch(normalize_name(name))]


def transpose_rows(location: Location, rows: list[Row]) -> list[Column]:
    """Return the columns that are not wholly empty."""
    widths = set(map(len, rows))
    width = max(widths)
    if len(widths) > 1:
        if len(rows) * width > 2 * sum(map(len, rows)):  # Padding to one long row must not multiply the memory.
            validate_cell_count(location, len(rows) * width)
        return [column for column in zip_longest(*rows, fillvalue="") if any(column)]
    cells = tuple(chain.from_iterable(rows))  # Slicing this is several times faster than `zip`.
    return [column for index in range(width) if any(column := cells[index::width])]


def validate_cell_count(location: Location, cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(
            f"{location} has {cell_count:,} cells; the limit is {MAX_CELLS:,}. "
            "Keep only the ids and labels, as lists of tags, or pass the rows as several files."
        )


def format_cell(value: Any) -> str:
    """Return a typed value as the text that a CSV file would hold."""
    if value is None:
        return NULL
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_.-]", "", fold(name))


def is_label_name(name: str) -> bool:
    return bool(ONE_LABEL_NAME.fullmatch(normalize_name(name)) or TAG_LIST_NAME.fullmatch(normalize_name(name)))


def is_image_name(cell: str) -> bool:
    return splitext(cell)[1].lower() in EXTENSIONS


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", cell))
