"""YOLO's annotations: a text file for each image, with a class number and coordinates on each line."""

import re
from collections.abc import Sequence
from dataclasses import replace
from posixpath import basename

from pcs_dask.errors import InputError
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.sources.directory_names import get_directory_splits, name_annotation_files
from pcs_dask.sources.streams import translate_decoder_errors
from pcs_dask.sources.text_files import read_lines, read_text
from pcs_dask.storage.location import Location

OBJECT_LINE = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[\d.eE+-]+){4,}")
OTHER_TEXT_FILE = re.compile(r"(classes|labels|train|val|valid|test|readme.*|license)\.txt", re.IGNORECASE)
NAME_LISTS = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
CONFIGURATION_SUFFIXES = (".yaml", ".yml")


def is_annotation_key(key: str) -> bool:
    return not OTHER_TEXT_FILE.fullmatch(basename(key))


def has_yolo_lines(root: Location, sample_keys: Sequence[str]) -> bool:
    """Tell annotations from captions and other text by their first lines."""
    texts = [text for key in sample_keys if (text := (root / key).read().decode("utf-8-sig", "replace").strip())]
    return 2 * sum(bool(OBJECT_LINE.fullmatch(text.splitlines()[0].strip())) for text in texts) > len(texts)


def read_yolo_labels(origin: Location, root: Location, keys: Sequence[str]) -> Labels:
    """An empty file says that its image shows nothing. An image without a file is unknown."""
    class_names = _find_class_names(root)
    names = name_annotation_files([re.sub(r"(^|/)labels/", r"\1images/", key) for key in keys])
    cells = [
        (name, concept)
        for name, key in zip(names, keys, strict=True)
        for concept in (None, *(_parse_class(line, root / key, class_names) for line in read_lines(root / key)))
    ]
    splits = {name: split for name, split in zip(names, get_directory_splits(list(keys)), strict=True) if split}
    ids, concepts = zip(*cells, strict=True)
    labels = Labels.from_cells(origin, ids, concepts, POSITIVE, splits, LabelKind.TAG_LISTS)
    return replace(labels, description="YOLO annotations" + ("" if class_names else ", with no file of class names"))


def _parse_class(line: str, file: Location, class_names: dict[str, str]) -> str:
    if not (match := OBJECT_LINE.fullmatch(line)):
        raise InputError(f"{file} has the line {line[:80]!r}; a YOLO line is a class number and four or more numbers.")
    number = str(int(match[1]))
    if class_names and number not in class_names:
        raise InputError(f"{file} has class {number}, but the data set names only {len(class_names):,} classes.")
    return class_names.get(number, number)


def _find_class_names(root: Location) -> dict[str, str]:
    """Look in the data set's directory, which is above `root` if that is `labels`, and in `labels` itself."""
    for directory in (root, root.parent if root.name == "labels" else root / "labels"):
        children = directory.list_names()
        for name in (name for name in children if name.lower().endswith(CONFIGURATION_SUFFIXES)):
            if class_names := _read_configuration(directory / name):
                return class_names
        for name in (name for name in NAME_LISTS if name in children):
            return {str(number): line for number, line in enumerate(read_lines(directory / name))}
    return {}


def _read_configuration(file: Location) -> dict[str, str]:
    import yaml

    with translate_decoder_errors(f"{file} is not valid YAML"):
        # This loader leaves every value as text, so that a class called `no` does not become False.
        document = yaml.load(read_text(file), yaml.BaseLoader)
    names = document.get("names") if isinstance(document, dict) else None
    pairs = names.items() if isinstance(names, dict) else enumerate(names if isinstance(names, list) else ())
    return {str(number): name for number, name in pairs if isinstance(name, str) and name}
