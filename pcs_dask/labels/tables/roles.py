"""Deciding which columns of a table hold its ids, its splits and its labels."""

import re
from dataclasses import replace

import numpy as np

from pcs_dask.errors import InputError
from pcs_dask.labels.formats.label_studio import clean_export
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.labels.tables.model import (
    ID_NAME,
    NO_HEADER,
    NULL,
    Column,
    Table,
    is_image_name,
    is_label_name,
    normalize_name,
)
from pcs_dask.labels.tables.shapes import ANSWER_NAME, CONFIDENCE_NAME, ShapeReader
from pcs_dask.labels.tables.splits import SPLIT_NAME, extract_splits
from pcs_dask.labels.tables.values import EMPTY, OTHER, is_indicator_column, parse_indicators
from pcs_dask.options.labels import LabelOptions
from pcs_dask.text import format_truncated_list

PAIR_COLUMNS = {"id", "concept", "value"}
METADATA_NAME = re.compile("(image|img)?(width|height|size)|date(time)?|time(stamp)?|notes?|comments?|url|licen[cs]e")


def read_table_labels(table: Table, options: LabelOptions, is_correction: bool) -> Labels:
    """A correction need not have the columns that the options name, since they describe the first file."""
    table = clean_export(table)
    is_pair_table = set(map(normalize_name, table.columns)) == PAIR_COLUMNS
    if not len(table) and not is_pair_table:
        raise InputError(f"{table.location} has a header and no rows.")
    if is_correction or is_pair_table:
        options = _drop_absent_columns(table, options)
    id_name = _find_id_column(table, options)
    ids = list(map(str, range(len(table)))) if id_name is None else _get_ids(table, id_name)
    split_column, split_names = extract_splits(table.drop_columns(id_name), options.label_column)
    rest = table.drop_columns(id_name, "", *split_names)  # pandas writes its index under no name.
    if split_names and not rest.columns:
        labels = replace(Labels.from_cells(table.location, [], [], 0, {}, LabelKind.PAIRS), description="no labels")
    else:
        labels = _read_label_columns(ShapeReader(rest, ids, options))
    splits = {name: split for name, split in zip(ids, split_column, strict=True) if split} if split_column else {}
    roles = [labels.description, "joined by order" if id_name is None else f"ids in {id_name!r}"]
    roles += [f"splits in {name!r}" for name in split_names]
    has_numeric_ids = table.is_typed and any(map(str.isdecimal, ids))
    labels = replace(labels, splits=splits, has_numeric_ids=has_numeric_ids, description=", ".join(roles))
    if id_name is not None:
        return labels
    indices = np.full(len(table), -1)
    indices[np.array(labels.ids, int)] = np.arange(len(labels.matrix))
    return labels.take_rows(indices)


def _drop_absent_columns(table: Table, options: LabelOptions) -> LabelOptions:
    has_labels = options.label_column and _find_columns(table, options.label_column)
    return replace(
        options,
        id_column=options.id_column and table.find_column(options.id_column),
        label_column=options.label_column if has_labels else None,
    )


def _find_id_column(table: Table, options: LabelOptions) -> str | None:
    if options.id_column is not None:
        return require_columns(table, options.id_column)[0]
    table = table.drop_columns(*_find_columns(table, options.label_column or ""))
    if not table.columns:
        return None
    first = next(iter(table.columns))
    # A concept may be called "photo" or "file": beyond the first column, one of indicators is no id.
    names = [n for n in table.match_columns(ID_NAME) if n == first or not is_indicator_column(table.columns[n])]
    if len(names) > 1:
        listed = " and ".join(map(repr, names))
        raise InputError(f"{listed} could each be the ids of {table.location}. Pass --id-column.")
    if names or (names := [name for name, cells in table.columns.items() if is_image_name(cells[0])]):
        return None if names == [NO_HEADER] else names[0]
    if len(table.columns) == 1 and not options.label_column:
        return None
    is_data = len(table) > 2 and is_indicator_column(table.columns[first])
    return None if is_data or is_label_name(first) or SPLIT_NAME.fullmatch(normalize_name(first)) else first


def _get_ids(table: Table, name: str) -> Column:
    ids = table.columns[name]
    for absent in ("", NULL):
        if absent in ids:
            raise InputError(f"row {ids.index(absent) + 1} of the data in {table.location} has labels but no id.")
    return ids


def _find_columns(table: Table, requested: str) -> list[str]:
    """Resolve a name, names joined by commas, or a range `first..last`. The list is empty if any is absent."""
    if requested and (name := table.find_column(requested)) is not None:
        return [name]
    order, names = list(table.columns), []
    for part in requested.split(","):
        bounds = [table.find_column(bound) for bound in part.split("..", 1)]
        if not all(bounds):
            return []
        indices = [order.index(bound or "") for bound in bounds]
        names += order[min(indices) : max(indices) + 1]
    return names


def require_columns(table: Table, requested: str) -> list[str]:
    if names := _find_columns(table, requested):
        return names
    listed = format_truncated_list(table.columns, len(table.columns), 12)
    raise InputError(f"{table.location} has no column {requested!r}. Its columns: {listed}.")


def _read_label_columns(reader: ShapeReader) -> Labels:
    table, requested = reader.table, reader.options.label_column
    names = require_columns(table, requested) if requested else []
    if len(names) > 1:
        return reader.read_indicators({name: parse_indicators(table.columns[name]) for name in names})
    names = names or list(filter(is_label_name, table.columns))
    value_names = [*table.match_columns(ANSWER_NAME), *table.match_columns(CONFIDENCE_NAME)]
    if len(names) == 1 and (value_names := [name for name in value_names if name != names[0]]):
        return reader.read_pairs(names[0], value_names[0])
    if requested or (len(names) == 1 and not (len(table.columns) > 1 and is_indicator_column(table.columns[names[0]]))):
        return _note_ignored(reader.read_tags(names[0]), table, names)
    return _read_unnamed_columns(reader, names)


def _read_unnamed_columns(reader: ShapeReader, label_names: list[str]) -> Labels:
    """Read a table in which no name points to one column of classes or tags."""
    table = reader.table
    codes = {name: parse_indicators(cells) for name, cells in table.columns.items()}
    indicators = {name: column for name, column in codes.items() if (column < EMPTY).sum() >= (column == OTHER).sum()}
    others = [name for name in table.columns if name not in indicators]
    if len(codes) == 1 and (others or NO_HEADER in codes):
        return reader.read_tags(next(iter(codes)))
    if label_names == list(indicators) and len(label_names) == 1:
        return _note_ignored(reader.read_tags(label_names[0]), table, label_names)
    # Among many indicators, `tag` or `target` is one more concept; beside one or two, it may be the only label.
    rivals = [name for name in label_names if name in others or len(indicators) <= 3]
    rivals += [name for name in others if _may_hold_classes(name, table.columns[name], len(indicators) == 1)]
    if indicators and not rivals:
        return _note_ignored(reader.read_indicators(indicators), table, list(indicators))
    listed, names = format_truncated_list(table.columns, len(table.columns), 12), list(indicators)
    example = ",".join(names) if len(names) <= 4 else f"{names[0]}..{names[-1]}"
    raise InputError(
        f"cannot tell which column of {table.location} holds the labels: {listed or 'there are only ids'}. "
        "Name it with --label-column"
        + (f", or name the columns of yes and no, as in --label-column {example!r}." if len(names) > 1 else ".")
    )


def _may_hold_classes(name: str, cells: Column, has_one_rival: bool) -> bool:
    values = list(filter(None, cells))
    if METADATA_NAME.fullmatch(normalize_name(name)) or 2 * len(values) < len(cells):
        return False
    return has_one_rival or 1 < len(set(values)) <= 0.75 * len(values)


def _note_ignored(labels: Labels, table: Table, used_names: list[str]) -> Labels:
    ignored = list(table.drop_columns(*used_names).columns)
    remark = f" (not read: {format_truncated_list(map(repr, ignored), len(ignored))})" if ignored else ""
    return replace(labels, description=labels.description + remark)
