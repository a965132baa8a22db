"""Directories and archives of images as a source: their ids, their splits and their reader."""

from dataclasses import replace
from posixpath import splitext

from pcs_dask.columns import strings
from pcs_dask.fitted import IMAGES, FittedPipeline
from pcs_dask.sources.directory_names import find_split_directories
from pcs_dask.sources.images.archives import Inside
from pcs_dask.sources.images.decoding import (
    HEIF_ADVICE,
    HEIF_EXTENSIONS,
)
from pcs_dask.sources.images.reader import FileFetcher, choose_remote_row_group, make_image_template
from pcs_dask.sources.images.voc import Voc
from pcs_dask.sources.listed_files import FileBatch, ListedCollection, ListedFiles
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.overlays import DirectorySplits, SplitOverlay
from pcs_dask.sources.source import Overlay, Source
from pcs_dask.storage.headers import SourceState
from pcs_dask.storage.location import Location
from pcs_dask.text import format_truncated_list

OTHER_PHOTOS = (*HEIF_EXTENSIONS, ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")


def make_collection(location: Location, listing: Listing) -> ListedCollection:
    return ListedCollection(location, listing.root, listing.images, listing.others, True, listing.image_directories)


def open_images(location: Location, listing: Listing) -> Source:
    root, images = listing.root, listing.images
    splits: Overlay | None
    if listing.voc and images.count:
        images, splits = _name_voc_images(images, listing.voc)
    else:
        splits = DirectorySplits(prefixes) if (prefixes := find_split_directories(listing.image_directories)) else None
    collection = ListedCollection(location, root, images, listing.others, True, listing.image_directories)
    others = list(collection.list_other_files(OTHER_PHOTOS))
    listed = format_truncated_list(others, len(others))
    listed += f" ({HEIF_ADVICE})" * any(splitext(key)[1].lower() in HEIF_EXTENSIONS for key in others)
    if isinstance(root, Inside):
        is_read_in_place = not (root.is_local or root.archive.unpacked)
        template = make_image_template(root.archive, choose_remote_row_group(images.count) if is_read_in_place else 1)
    else:
        template = make_image_template(FileFetcher(root))
    return Source(
        location=location,
        partitions=images.get_partitions(),
        template=template,
        pipeline=FittedPipeline(IMAGES),
        state=SourceState(declares_splits=splits is not None),
        overlays=(splits,) if splits else (),
        collection=collection,
        split_counts=None if splits else {"": images.count},
        warnings=(f"{len(others):,} files in {location} are of a kind that is not read: {listed}",) * bool(others),
    )


def _name_voc_images(images: ListedFiles, voc: Voc) -> tuple[ListedFiles, SplitOverlay | None]:
    """The ids are the names without their extension, unless those repeat."""
    files, split_of = FileBatch.concatenate(list(images)), voc.read_splits()
    stems = [splitext(name)[0] for name in files.ids.to_pylist()]
    files = replace(files, ids=strings(stems)) if len(set(stems)) == len(stems) else files
    splits = [split_of.get(stem, "") for stem in stems]
    return ListedFiles.from_batches([files]), SplitOverlay(files.ids, strings(splits)) if any(splits) else None
