"""The labels of a lake: its columns, its .cls files, or the class directories in its shards."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from posixpath import commonpath

import pyarrow.compute as pc

from pcs_dask.columns import Strings
from pcs_dask.labels.formats.directories import read_class_directories
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.labels.tables.model import NULL, ONE_LABEL_NAME, Table, is_label_name
from pcs_dask.labels.tables.parquet import format_columns, get_class_names
from pcs_dask.labels.tables.roles import require_columns
from pcs_dask.labels.tables.splits import FLAG_NAME, SPLIT_NAME
from pcs_dask.labels.tables.values import is_indicator_column
from pcs_dask.progress import Reporter
from pcs_dask.sources.lakes.index import list_directories
from pcs_dask.sources.lakes.lake import Lake, add_prefix
from pcs_dask.storage.location import Location
from pcs_dask.text import format_truncated_list

ID_COLUMN = "id"


def read_lake_table(lake: Lake, label_column: str | None, reporter: Reporter) -> Table | None:
    """Return the ids, labels and splits of the labelled rows, from the cached indexes alone."""
    header = Table(lake.location, {name: () for block in lake.blocks for name in block.entry.attribute_names})
    split_names = [*header.match_columns(SPLIT_NAME), *header.match_columns(FLAG_NAME)]
    candidates = header.drop_columns(ID_COLUMN, "", *split_names)
    label_names = require_columns(header, label_column) if label_column else _find_label_columns(lake, candidates)
    if candidates.columns and not label_names:
        listed = format_truncated_list(candidates.columns, len(candidates.columns))
        reporter.note(f"no column of {lake.location} is named like labels ({listed}). To use one, pass --label-column")
    # The source itself reads a column that is called `split`.
    if not (value_names := label_names or [name for name in split_names if name.lower() != "split"]):
        return None
    names = list(dict.fromkeys([*label_names, *split_names]))
    absent = {NULL, ""} if value_names == header.match_columns(ONE_LABEL_NAME) else {NULL}
    columns: dict[str, list[str]] = {name: [] for name in (ID_COLUMN, *names)}
    for block in lake.blocks:
        if set(value_names).isdisjoint(block.entry.attribute_names):
            continue
        present = [name for name in names if name in block.entry.attribute_names]
        cells = {name: [NULL] * block.entry.row_count for name in names}
        cells |= format_columns(block.index.read_attributes(block.entry).select(present))
        values = zip(*(cells[name] for name in value_names), strict=True)
        if rows := [row for row, row_values in enumerate(values) if not absent.issuperset(row_values)]:
            cells[ID_COLUMN] = add_prefix(block.prefix, block.read_names()).to_pylist()
            for name, column in columns.items():
                column += map(cells[name].__getitem__, rows)
    return Table(lake.location, dict(columns)) if columns[ID_COLUMN] else None


def read_lake_directories(lake: Lake, is_requested: bool, reporter: Reporter) -> Labels | None:
    """Read the class directories inside tar shards. If `is_requested`, shards without any are classes themselves."""
    has_directories = len(lake.sampled_directories) > 1
    if lake.shard_format != "tar" or not (has_directories or is_requested):
        return None

    def iterate_rows() -> Iterator[tuple[Strings, Strings]]:
        for block in lake.blocks:
            ids = add_prefix(block.prefix, names := block.read_names())
            yield ids, list_directories(names if has_directories else ids)

    distinct = sorted({name for _, directories in iterate_rows() for name in pc.unique(directories).to_pylist()})
    wrapper = commonpath(distinct)
    directory_of_id = {f"{name.removeprefix(wrapper).lstrip('/')}/": name for name in distinct}
    if not (
        by_directory := read_class_directories(
            _Directories(lake.location, list(directory_of_id)), is_requested, reporter
        )
    ):
        return None
    class_indices = by_directory.matrix.to_dense().argmax(axis=1).tolist()
    class_of = {
        directory_of_id[name]: by_directory.concepts[index]
        for name, index in zip(by_directory.ids or (), class_indices, strict=True)
    }
    cells = [
        (row_id, class_of[directory])
        for ids, directories in iterate_rows()
        for row_id, directory in zip(ids.to_pylist(), directories.to_pylist(), strict=True)
        if directory in class_of
    ]
    ids, concepts = zip(*cells, strict=True)
    labels = Labels.from_cells(lake.location, ids, concepts, POSITIVE, {}, LabelKind.CLASSES)
    return replace(labels, description=by_directory.description)


def _find_label_columns(lake: Lake, candidates: Table) -> list[str]:
    """Return the columns with a label's name or with class names, or else all of them if they are indicators."""
    if not candidates.columns:
        return []
    block = next(block for block in lake.blocks if block.entry.attribute_names)
    attributes = block.index.read_attributes(block.entry)
    class_names = get_class_names(attributes.schema)
    if names := [name for name in candidates.columns if is_label_name(name) or name in class_names]:
        return names
    columns = format_columns(
        attributes.select([name for name in attributes.column_names if name in candidates.columns])
    )
    return list(candidates.columns) if all(map(is_indicator_column, columns.values())) else []


@dataclass(frozen=True)
class _Directories:
    """A `FileCollection` with one nameless row in each directory."""

    location: Location
    ids: list[str]
    holds_images: bool = True

    @property
    def root(self) -> Location:
        return self.location

    @property
    def directories(self) -> list[str]:
        return [name.removesuffix("/") for name in self.ids]

    def list_ids(self, directories: Collection[str] | None = None) -> list[str]:
        return self.ids if directories is None else [f"{directory}/" for directory in directories]

    def list_other_files(self, _suffixes: tuple[str, ...]) -> Iterator[str]:
        return iter(())
