"""Reading label files of any format."""

import json
from collections.abc import Sequence
from dataclasses import replace

from pcs_dask.errors import InputError
from pcs_dask.labels.carried import read_carried_labels
from pcs_dask.labels.collection import FileCollection
from pcs_dask.labels.formats.arrays import read_array_labels
from pcs_dask.labels.formats.coco import is_coco, parse_json, read_coco
from pcs_dask.labels.formats.voc import read_voc_labels
from pcs_dask.labels.formats.xml_files import read_xml_labels
from pcs_dask.labels.formats.yolo import CONFIGURATION_SUFFIXES
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.labels.model import Labels, fold
from pcs_dask.labels.tables.delimited import read_delimited
from pcs_dask.labels.tables.headers import name_columns
from pcs_dask.labels.tables.model import Table
from pcs_dask.labels.tables.records import parse_json_lines, tabulate_records
from pcs_dask.labels.tables.roles import read_table_labels
from pcs_dask.options.labels import LabelOptions
from pcs_dask.options.reading import ReadOptions
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import is_hidden
from pcs_dask.sources.images.archives import is_archive
from pcs_dask.sources.images.files import make_collection
from pcs_dask.sources.images.voc import Voc
from pcs_dask.sources.lakes.lake import Lake
from pcs_dask.sources.lakes.opening import PARQUET_SUFFIXES, find_lake
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.sources.text_files import read_text
from pcs_dask.storage.location import Location

__all__ = ["FileCollection", "read_label_file", "read_label_files"]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
BINARY_SUFFIXES = (".npz", ".mat", ".h5", ".hdf5", ".pkl", ".pickle", ".pt", ".feather", ".arrow")
MIN_RARE_CONCEPTS = 10
MAX_RARE_SHARE = 0.8
"""A table is refused if it has this many concepts with one example for each of its rows."""


def read_label_files(
    options: LabelOptions, collection: FileCollection | Lake | None, reporter: Reporter
) -> list[Labels]:
    """Return the files that the options name or, if they name none, the labels that the collection carries."""
    if options.labels == ["none"]:
        return []
    if not options.labels:
        carried = _read_carried(collection, options, False, reporter) if collection else None
        return [carried] if carried else []
    files: list[Labels] = []
    for path in options.labels:
        files.append(read_label_file(Location.from_path(path), options, reporter, files))
    return files


def read_label_file(
    location: Location, options: LabelOptions, reporter: Reporter, earlier_files: Sequence[Labels] = ()
) -> Labels:
    """`earlier_files` are those that this one corrects."""
    content = _read_content(location, options, reporter)
    return content if isinstance(content, Labels) else _read_table(content, options, earlier_files)


def _read_carried(
    collection: FileCollection | Lake, options: LabelOptions, is_requested: bool, reporter: Reporter
) -> Labels | None:
    content: Labels | Table | None
    if isinstance(collection, Lake):
        from pcs_dask.labels.formats.lakes import read_lake_directories, read_lake_table

        content = read_lake_table(collection, options.label_column, reporter)
        content = content or read_lake_directories(collection, is_requested, reporter)
    else:
        content = read_carried_labels(collection, is_requested, reporter)
    return _read_table(content, replace(options, id_column="id"), ()) if isinstance(content, Table) else content


def _read_table(table: Table, options: LabelOptions, earlier_files: Sequence[Labels]) -> Labels:
    labels = read_table_labels(table, options, bool(earlier_files))
    if labels.kind.is_complete and not options.allow_rare_concepts:
        _validate_concept_frequencies(labels, earlier_files)
    return labels


def _read_content(location: Location, options: LabelOptions, reporter: Reporter) -> Labels | Table:
    suffix, is_file = location.suffix, bool(location.get_entry())
    if is_archive(location.name) if is_file else location.list_names():
        return _read_collection(location, options, reporter)
    if not is_file:
        raise InputError(f"{location} does not exist or is empty.")
    if suffix in CONFIGURATION_SUFFIXES:  # YOLO's data.yaml stands for its data set.
        return _read_collection(location.parent, options, reporter)
    if suffix == ".xml":
        if labels := read_xml_labels(location, location.parent, [location.name]):
            return labels
        raise InputError(f"{location} holds no labels: no VOC object, and no CVAT image with a tag or a shape.")
    if suffix == ".npy":
        return read_array_labels(location, options)
    if suffix in PARQUET_SUFFIXES:
        return _read_lake(location, Listing.from_location(location), options, reporter) or _read_parquet(
            location, [location]
        )
    if suffix in BINARY_SUFFIXES:
        raise InputError(f"labels cannot be read from {location}. Save them as a CSV table, or as an .npy array.")
    requested_names = [name for name in (options.id_column, options.label_column) if name]
    if suffix in WORKBOOK_SUFFIXES:
        from pcs_dask.labels.tables.workbooks import read_workbook

        return name_columns(read_workbook(location, options.sheet), requested_names)
    text = read_text(location, options.encoding).removeprefix("\ufeff")
    if suffix == ".json":
        return _read_json(location, text, reporter)
    if suffix in (".jsonl", ".ndjson") or text.startswith('{"'):
        return tabulate_records(location, parse_json_lines(location, text))
    return name_columns(read_delimited(location, text), requested_names)


def _read_collection(location: Location, options: LabelOptions, reporter: Reporter) -> Labels | Table:
    """Read a directory, a glob or an archive."""
    if voc := Voc.find(location):
        labels = read_voc_labels(voc)
    else:
        collection = make_collection(location, listing := Listing.from_location(location))
        labels = None if listing.images.count else _read_lake(location, listing, options, reporter)
        labels = labels or _read_carried(collection, options, True, reporter)
        keys = (
            [] if labels else sorted(key for key in collection.list_other_files(PARQUET_SUFFIXES) if not is_hidden(key))
        )
        if keys and not is_archive(location.name):
            return _read_parquet(location, [collection.root / key for key in keys])
    if labels:
        return labels
    raise InputError(
        f"{location} holds no labels: no VOC, CVAT, YOLO or Parquet files, and not two or more class directories."
    )


def _read_lake(location: Location, listing: Listing, options: LabelOptions, reporter: Reporter) -> Labels | None:
    """Read shards of images with the ids that they have as a source. A manifest is an ordinary table."""
    key = options.key if isinstance(options, ReadOptions) else None
    lake = find_lake(location, listing, key, formats=("tar", "parquet"))
    return _read_carried(lake, options, True, reporter) if lake else None


def _read_parquet(location: Location, parts: list[Location]) -> Table:
    from pcs_dask.labels.tables.parquet import read_parquet

    return read_parquet(location, parts)


def _read_json(location: Location, text: str, reporter: Reporter) -> Labels | Table:
    with translate_decoder_errors(f"{location} is not valid JSON"):
        try:
            document = parse_json(text)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise
            document = parse_json_lines(location, text)  # pandas and Spark give JSON Lines this extension too.
    return read_coco(location, document, reporter) if is_coco(document) else tabulate_records(location, document)


def _validate_concept_frequencies(labels: Labels, earlier_files: Sequence[Labels]) -> None:
    """Refuse a column of ids or captions that was taken for labels."""
    if len(labels.concepts) < MIN_RARE_CONCEPTS:
        return
    known = {fold(concept) for file in earlier_files for concept in file.concepts}
    counts, row_count = labels.matrix.count_by_concept(POSITIVE), int(labels.matrix.labelled_mask.sum())
    rare = [name for name, count in zip(labels.concepts, counts, strict=True) if count == 1 and fold(name) not in known]
    if len(rare) >= max(MIN_RARE_CONCEPTS, MAX_RARE_SHARE * row_count):
        raise InputError(
            f"{labels.origin} has {len(labels.concepts):,} concepts for {row_count:,} rows, such as {rare[0][:60]!r}. "
            f"It was read as {labels.description}, but those look like ids or captions. "
            "Name another column with --label-column, or pass --allow-rare-concepts."
        )
