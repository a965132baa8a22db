"""The labels that a collection of files carries: its directories' names, or annotation files beside its images."""

from collections.abc import Iterator
from itertools import islice

from pcs_dask.labels.collection import FileCollection
from pcs_dask.labels.formats.directories import read_class_directories
from pcs_dask.labels.formats.voc import read_voc_labels
from pcs_dask.labels.formats.xml_files import read_xml_labels
from pcs_dask.labels.formats.yolo import has_yolo_lines, is_annotation_key, read_yolo_labels
from pcs_dask.labels.model import Labels
from pcs_dask.labels.tables.model import Table
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import get_stem, is_hidden
from pcs_dask.sources.images.tars import CLASS_SUFFIX, MAX_CLASS_BYTES
from pcs_dask.sources.images.voc import Voc
from pcs_dask.sources.lakes.tar_shards import CLASS_COLUMN, match_class_files

SAMPLE_FILES = 64
"""How many files are read to tell annotations from other files, before the ids of a collection are listed."""
CVAT_FILE = "annotations.xml"


def read_carried_labels(collection: FileCollection, is_requested: bool, reporter: Reporter) -> Labels | Table | None:
    """`is_requested` says that the user passed the collection as `--labels`, and not only as the source."""
    root = collection.root
    if root.name == "JPEGImages" and not root.holds(collection.location) and (voc := Voc.find(root.parent)):
        return read_voc_labels(voc)
    if collection.holds_images and (table := _read_class_files(collection)):
        return table
    if labels := read_class_directories(collection, is_requested, reporter):
        return labels
    if not (collection.holds_images or is_requested):
        return None
    return _read_xml(collection, is_requested) or _read_yolo(collection, is_requested)


def _read_class_files(collection: FileCollection) -> Table | None:
    """Read WebDataset's labels, in one tar or unpacked."""
    if not (keys := list(_iter_keys(collection, CLASS_SUFFIX))):
        return None
    ids, contents = collection.list_ids(), {key: (collection.root / key).read() for key in keys}
    classes = match_class_files(ids, {key: data for key, data in contents.items() if len(data) <= MAX_CLASS_BYTES})
    return Table(collection.location, {"id": ids, CLASS_COLUMN: classes}) if any(classes) else None


def _read_xml(collection: FileCollection, is_requested: bool) -> Labels | None:
    sample = list(islice(keys := _iter_keys(collection, ".xml"), SAMPLE_FILES))
    if not any(b"<annotation" in (collection.root / key).read().replace(b"\0", b"") for key in sample):
        return None
    return read_xml_labels(
        collection.location, collection.root, _select_keys(collection, [*sample, *keys], is_requested)
    )


def _read_yolo(collection: FileCollection, is_requested: bool) -> Labels | None:
    sample = list(islice(keys := filter(is_annotation_key, _iter_keys(collection, ".txt")), SAMPLE_FILES))
    if not has_yolo_lines(collection.root, sample):
        return None
    selected = _select_keys(collection, [*sample, *keys], is_requested)
    return read_yolo_labels(collection.location, collection.root, selected) if selected else None


def _iter_keys(collection: FileCollection, suffix: str) -> Iterator[str]:
    return (key for key in collection.list_other_files((suffix,)) if not is_hidden(key))


def _select_keys(collection: FileCollection, keys: list[str], is_requested: bool) -> list[str]:
    """In a source, only the files that are named after an image are annotations."""
    if is_requested:
        return sorted(keys)
    stems = set(map(get_stem, collection.list_ids()))
    return sorted(key for key in keys if get_stem(key) in stems or key == CVAT_FILE)
