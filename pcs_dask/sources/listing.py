"""Listing a directory, a glob or an archive, in parts where it is a large tree."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import batched
from posixpath import commonpath, dirname, splitext

import numpy as np

from pcs_dask.columns import to_paths
from pcs_dask.sources.directory_names import escape_name, is_hidden, select_xml_files
from pcs_dask.sources.images.archives import Inside, is_archive, open_archive
from pcs_dask.sources.images.decoding import EXTENSIONS, HAS_HEIF_DECODER, HEIF_EXTENSIONS
from pcs_dask.sources.images.voc import Voc
from pcs_dask.sources.listed_files import FileBatch, ListedFiles
from pcs_dask.sources.source import Mapper, map_serially
from pcs_dask.sources.streams import File
from pcs_dask.storage.location import Entry, Location

LISTED_EXTENSIONS = EXTENSIONS if HAS_HEIF_DECODER else EXTENSIONS - HEIF_EXTENSIONS
"""A file without a decoder is no row, so that it is read once the decoder is installed."""

MAX_SUBTREES, MIN_SUBTREES, MAX_LOOSE_FILES = 1024, 16, 16
"""A directory is listed in parts, one for each name in it, if it has few names and hardly any of them is a file's."""


@dataclass(frozen=True)
class Listing:
    """The files that a path names, by their keys under `root`. Hidden and system files are left out."""

    root: Location
    images: ListedFiles
    others: ListedFiles
    image_directories: list[str]
    voc: Voc | None = None

    @classmethod
    def from_location(cls, location: Location, map_tasks: Mapper = map_serially) -> Listing:
        if entry := location.get_entry() or location.get_entry():  # A store may answer "not found" spuriously.
            if not is_archive(location.name):
                return cls._from_results(location.parent, [_classify({location.name: entry}, keep_hidden=True)])
            location = _skip_wrapper_directories(open_archive(File(location, entry)))
        elif matched := location.match_glob():
            return cls._from_results(matched[0], [_classify(matched[1])])
        root = voc.images if (voc := Voc.find(location)) else location
        names = [] if isinstance(root, Inside) or not root.can_list_in_parts else _find_subtrees(root)
        if not names:
            return cls._from_results(root, [_classify(root.files() or root.files())], voc)
        groups = ((root, list(group)) for group in batched(names, max(len(names) // 128, 1), strict=False))
        return cls._from_results(root, map_tasks("list", _list_subtrees, groups), voc)

    @classmethod
    def _from_results(cls, root: Location, results: Iterable[_Classified], voc: Voc | None = None) -> Listing:
        images, others, directories = ListedFiles(), ListedFiles(), set()
        members = root.list_members() if isinstance(root, Inside) else None
        for image_files, other_files, image_directories in results:
            if members and len(image_files):
                details = np.array([members[key] for key in to_paths(image_files.keys)], np.uint64)
                image_files = replace(image_files, details=details)
            images.append(image_files)
            others.append(other_files)
            directories |= image_directories
        return cls(root, images, others, sorted(directories), voc)


def is_image(key: str) -> bool:
    return splitext(key)[1].lower() in LISTED_EXTENSIONS and not is_hidden(key)


type _Classified = tuple[FileBatch, FileBatch, set[str]]
"""Images, other files, and the directories of the images."""


def _find_subtrees(root: Location) -> list[str]:
    def list_names(directory: Location) -> list[str]:
        names = [name for name in directory.list_names() if not is_hidden(f"{name}/")]
        loose_count = sum(bool(splitext(name)[1][1:2].isalpha()) for name in names)
        return names if len(names) <= MAX_SUBTREES and loose_count <= min(MAX_LOOSE_FILES, len(names) - 1) else []

    names = list_names(root)
    if len(names) < MIN_SUBTREES:
        names = [f"{n}/{child}".rstrip("/") for n in names for child in ("." not in n and list_names(root / n)) or [""]]
    return sorted(names, key=lambda name: f"{name}/")


def _list_subtrees(root: Location, names: list[str]) -> _Classified:
    entries: dict[str, Entry] = {}
    for name in names:
        for _ in range(2):  # Its parent listed it, so finding nothing may be a spurious "not found".
            files = {f"{name}/{key}": entry for key, entry in (root / name).files().items()}
            if files or (files := {name: entry} if (entry := (root / name).get_entry()) else {}):
                entries |= files
                break
    return _classify(entries)


def _classify(entries: Mapping[str, Entry], keep_hidden: bool = False) -> _Classified:
    images: dict[str, Entry] = {}
    others: dict[str, Entry] = {}
    for key in sorted(entries):
        if keep_hidden or not is_hidden(key):
            (images if key[key.rfind(".") :].lower() in LISTED_EXTENSIONS else others)[key] = entries[key]
    directories = set(map(escape_name, {key.rpartition("/")[0] for key in images}))
    return FileBatch.from_entries(images), FileBatch.from_entries(others), directories


def _skip_wrapper_directories(top: Inside) -> Inside:
    """Go down through the directories that only wrap the content, so that ids are those of the packed directory."""
    images, directory = list(filter(is_image, top.members)), top
    keys = images + select_xml_files(top.members, images or None)
    for name in commonpath([dirname(key) for key in keys] or [""]).split("/"):
        if not name or Voc.find(directory):
            break
        directory /= name
    return directory
