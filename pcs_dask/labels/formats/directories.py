"""Class directories, and the directory names that are not classes."""

import re
from dataclasses import replace
from posixpath import commonpath, dirname

from pcs_dask.labels.collection import FileCollection
from pcs_dask.labels.matrix import POSITIVE
from pcs_dask.labels.model import LabelKind, Labels
from pcs_dask.progress import Reporter
from pcs_dask.sources.directory_names import (
    HELD_OUT_SPLITS,
    escape_name,
    find_prefix,
    find_split_directories,
    parse_split_directory,
)
from pcs_dask.text import format_truncated_list

UNLABELLED_NAME = re.compile(
    r"(un|not|to|to be|no) ?(sort(ed)?|label+(ed)?|labels|classif(y|ied)|categori[sz]ed?|tag(ged)?|annotated?|filed)"
    r"( (images|photos|data))?|unsup|unknown|inbox|incoming|new|uploads?|to ?do|te?mp|new folder( \(\d+\))?"
    r"|images|imgs?|thumb(nail)?s"
)
MONTH = "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?"
YEAR = r"(19|20)\d\d"
DATE_NAME = rf"{YEAR}( ?[01]\d( ?[0-3]\d.*| .*)?| q[1-4]| w\d\d?)|\d\d? \d\d? ({YEAR}|\d\d)|(\d\d? )?({MONTH}) ?{YEAR}"
DATE_NAME += rf"|{YEAR} ({MONTH})( \d\d?)?|\d\d? ({MONTH}|{YEAR})|(year|month|date|day|dt)=.*|photos from {YEAR}"
CAMERA_NAME = r"dcim|camera (roll|uploads)|\d{3}[a-z ][a-z\d ]{4}|(iphone|pixel|galaxy|canon|nikon|sony|gopro)\b.*\d.*"
SHARD_NAME = (
    r"(cam|camera|shard|part|partition|batch|chunk|bucket|day|week|session|run|roll|card|disk|folder|dir|set|fold"
    r"|site|station|seq|images?|imgs?|photos?|data|export|import|upload)[ =]?\d+|(cam|camera|shard|batch) [a-z]"
)
STORAGE_NAME = re.compile(f"{DATE_NAME}|{CAMERA_NAME}|{SHARD_NAME}")
"""Names that say when, by what or in which batch a file was stored. Separators are spaces by then."""


def read_class_directories(collection: FileCollection, is_requested: bool, reporter: Reporter) -> Labels | None:
    """Return the classes that the first directories below any split name, if there are at least two.

    Names of dates, cameras and shards are classes only if `is_requested`, that is, if the user passed `--labels`.
    """
    prefixes = find_split_directories(collection.directories)
    wrapper = commonpath([dirname(prefix.rstrip("/")) for prefix in prefixes] or [""])
    name_of = {directory: _get_class_name(directory, prefixes, wrapper) for directory in collection.directories}
    names = {name for name in name_of.values() if name}
    classes = {name for name in names if not _is_unlabelled(name)}
    split_classes = {name for key, name in name_of.items() if name in classes and find_prefix(key, prefixes)}
    classes = split_classes if len(split_classes) > 1 else classes  # A directory beside the splits is no further class.
    storage_names = set() if is_requested else _find_storage_names(classes)
    if storage_names and len(classes) > 1:
        listed = format_truncated_list(sorted(storage_names), len(storage_names), 3)
        reporter.note(
            f"directories named by date, camera or shard are not classes: {listed}. "
            f"If they are, pass --labels {collection.location}"
        )
    if len(classes := classes - storage_names) < 2:
        return None
    class_of = {escape_name(key): escape_name(name) for key, name in name_of.items() if name in classes}
    split_of = {escape_name(key): prefixes[prefix] for key in name_of if (prefix := find_prefix(key, prefixes))}
    all_ids = collection.list_ids([key for key in name_of if name_of[key] in classes or find_prefix(key, prefixes)])
    directory_of = {name: name.rpartition("/")[0] for name in all_ids}
    if not (ids := [name for name, directory in directory_of.items() if directory in class_of]):
        return None
    splits = {name: split_of[directory] for name, directory in directory_of.items() if directory in split_of}
    concepts = [class_of[directory_of[name]] for name in ids]
    labels = Labels.from_cells(collection.location, ids, concepts, POSITIVE, splits, LabelKind.CLASSES)
    unlabelled = sorted(names - classes)
    remark = f", with no labels for {format_truncated_list(unlabelled, len(unlabelled))}" if unlabelled else ""
    return replace(labels, description=f"class directories{remark}")


def _get_class_name(directory: str, prefixes: dict[str, str], wrapper: str) -> str:
    """Return the first name in `directory` that is neither its split nor the `wrapper` of all splits."""
    if prefix := find_prefix(directory, prefixes):
        parent, _, split_name = prefix.rstrip("/").rpartition("/")
        # An unpacked archive repeats the split's name, as in train/train/cat.
        inner = f"{directory[len(prefix) :]}/".removeprefix("images/")
        directory = f"{parent}/{inner.removeprefix(f'{split_name}/') if inner != f'{split_name}/' else inner}"
    return directory.removeprefix(wrapper).lstrip("/").partition("/")[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_.-]+", " ", name.lower()).strip()


def _is_unlabelled(name: str) -> bool:
    return bool(UNLABELLED_NAME.fullmatch(_normalize_name(name))) or parse_split_directory(name) in HELD_OUT_SPLITS


def _find_storage_names(names: set[str]) -> set[str]:
    """Return the names that are dates, cameras or shards. If most are, the others are albums, and no classes either."""
    if all(re.fullmatch("[0-9a-f]{2}", name) for name in names) and len({name.isdecimal() for name in names}) == 2:
        return names  # The first byte of a hash.
    numbers = {name for name in names if re.fullmatch("[0-9]+", name)}
    are_class_numbers = any(len(name) < 4 for name in numbers) and not any(re.match(r"0\d", name) for name in numbers)
    matches = {name for name in names - numbers if _is_storage_name(name)} | (set() if are_class_numbers else numbers)
    return names if 2 * len(matches) > len(names) else matches


def _is_storage_name(name: str) -> bool:
    # A camera's directory is three digits and five capitals, as in 100CANON; 101.tiger is a class.
    is_numbered_class = re.fullmatch(r"\d{3}\D.*", name) and not re.fullmatch(r"\d{3}[A-Z\d_]{5}", name)
    return not is_numbered_class and bool(STORAGE_NAME.fullmatch(_normalize_name(name)))
