"""From a sheet of an Excel or OpenDocument workbook to a grid of cells."""

import io
from functools import partial
from typing import Any

from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from pcs_dask.errors import InputError
from pcs_dask.labels.model import fold
from pcs_dask.labels.tables.model import Grid, format_cell
from pcs_dask.sources.streams import File, translate_decoder_errors
from pcs_dask.sources.text_files import read_bytes
from pcs_dask.sources.zips import list_zip, validate_expansion
from pcs_dask.storage.location import Entry, Location
from pcs_dask.text import format_truncated_list


def read_workbook(location: Location, requested: str | None) -> Grid:
    data = read_bytes(location)
    if data.startswith(b"PK"):
        file = File(location, Entry(len(data), ""))
        validate_expansion(file, sum(member.size for member in list_zip(file).values()))
    with translate_decoder_errors(f"cannot read {location} as a workbook; if it is text, give it the extension .csv"):
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    with translate_decoder_errors(f"cannot read the cells of {location}"):
        sheet = _select_sheet(workbook, requested, location)
        cells = _read_cells(sheet, location)
    rows = [tuple(_format_cell(cell, location) for cell in row) if row.count("") < len(row) else () for row in cells]
    if not (grid := Grid.from_rows(location, rows, (sheet.start or (0, 0))[0] + 1, is_typed=True)).rows:
        raise InputError(f"sheet {sheet.name!r} of {location} is empty.")
    return grid


def _select_sheet(workbook: Any, requested: str | None, location: Location) -> Any:
    """Take the sheet that is named, or the only one that shows anything."""
    sheets = [sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    load = partial(workbook.get_sheet_by_name, load_merged_cells=location.suffix != ".ods")
    if requested is None:
        visible = [load(s.name) for s in sheets if s.visible == SheetVisibleEnum.Visible]
        matches = [sheet for sheet in visible if sheet.height] or visible[:1]
    else:
        matches = [load(s.name) for s in sheets if fold(s.name.strip()) == fold(requested.strip())]
    if len(matches) != 1:
        problem = "has several sheets" if requested is None else f"has no sheet {requested!r}"
        names = format_truncated_list((repr(sheet.name) for sheet in sheets), len(sheets), 12)
        raise InputError(f"{location} {problem}. Choose with --sheet among: {names}.")
    return matches[0]


def _read_cells(sheet: Any, location: Location) -> list[list[Any]]:
    """Return the cells. One that is merged down a column holds for each of its rows."""
    cells: list[list[Any]] = sheet.to_python(preserve_errors=True)
    top, left = sheet.start or (0, 0)
    for (first, column), (last, last_column) in sheet.merged_cell_ranges or () if location.suffix != ".ods" else ():
        if column == last_column and 0 <= first - top < len(cells) and 0 <= column - left < len(cells[0]):
            for row in cells[first - top : last - top + 1]:
                row[column - left] = cells[first - top][column - left]
    return cells


def _format_cell(cell: Any, location: Location) -> str:
    if isinstance(cell, CellError):
        if cell.value != "#N/A":
            raise InputError(f"{location} has a formula that gives {cell.value}. Correct it, or clear the cell.")
        return format_cell(None)
    return format_cell(cell)
