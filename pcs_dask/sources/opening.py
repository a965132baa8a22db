"""Telling images, lakes, stores and external arrays apart."""

from dataclasses import replace

from pcs_dask.errors import InputError
from pcs_dask.sources.images.archives import Inside, is_archive
from pcs_dask.sources.images.decoding import EXTENSIONS, HAS_HEIF_DECODER, HEIF_ADVICE, HEIF_EXTENSIONS
from pcs_dask.sources.images.files import open_images
from pcs_dask.sources.images.tars import TAR_SUFFIXES
from pcs_dask.sources.lakes.opening import CSV_SUFFIXES, find_lake
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.source import OpenRequest, Source
from pcs_dask.sources.stores import open_store_source
from pcs_dask.sources.vectors.arrays import open_array
from pcs_dask.sources.vectors.files import OPENERS, OUTPUT_FILES, open_vector_files, select_data_files
from pcs_dask.storage.outputs.store import Store

ENTRY_POINT_GROUP = "pcs_dask.sources"
"""Other packages register a `Source` class here, under the suffix of the paths that it opens."""

ZARR_MARKERS = {"zarr.json", ".zarray", ".zgroup"}
PICKLES = (".pkl", ".pickle", ".joblib", ".pt", ".pth")
OTHER_OUTPUTS = {
    "_store": "is not finished. Repeat the command that writes it",
    "_model": "is a model, not images or vectors",
    "_run": "is a run's directory. Its vectors are in features.zarr and reduced.zarr",
}


def open_source(request: OpenRequest) -> Source:
    source = _open_registered(request) or _open_built_in(request)
    is_remote = source.template.remote or not request.location.is_local
    return replace(source, template=replace(source.template, remote=is_remote))


def _open_registered(request: OpenRequest) -> Source | None:
    suffix = request.location.suffix
    if suffix in {"", ".zarr", *OPENERS, *EXTENSIONS}:  # Scanning the installed packages takes 0.05 s.
        return None
    from importlib.metadata import entry_points

    return next((entry.load().open(request) for entry in entry_points(group=ENTRY_POINT_GROUP, name=suffix[1:])), None)


def _open_built_in(request: OpenRequest) -> Source:
    location, options = request.location, request.options
    if location.get_entry() and not is_archive(location.name):
        return _open_file(request)
    names = set(location.list_names())
    if not names and not location.get_entry():
        raise InputError(f"{location} does not exist or is empty.")
    if store := names & {"zarr.json", "_store"} and Store.find(location):
        return open_store_source(store)
    for marker in names & OTHER_OUTPUTS.keys():
        raise InputError(f"{location} {OTHER_OUTPUTS[marker]}.")
    if names & ZARR_MARKERS:
        from pcs_dask.sources.vectors.formats.zarr_arrays import open_zarr_vectors

        return open_array(request, open_zarr_vectors(location, options))
    return _open_files(request)


def _open_file(request: OpenRequest) -> Source:
    location = request.location
    if (listing := Listing.from_location(location)).images.count:
        return open_images(location, listing)
    if lake := find_lake(location, listing, request.options.key):
        return lake.to_source()
    if location.suffix in OPENERS:
        return open_vector_files(request, listing, listing.others.to_entries())
    if location.suffix in HEIF_EXTENSIONS:
        raise InputError(f"cannot read {location}: {HEIF_ADVICE}.")
    if location.suffix in PICKLES:
        raise InputError(f"{location} is a pickle, which is never loaded. Save the vectors with numpy.save.")
    raise InputError(
        f"{location} is neither an image, a zip or tar archive, a manifest ({', '.join(CSV_SUFFIXES)}), "
        f"nor vectors (Zarr, {', '.join(OPENERS)})."
    )


def _open_files(request: OpenRequest) -> Source:
    """Open a directory, a glob or an archive. Where it has both images and vectors, the images are meant."""
    location, listing = request.location, Listing.from_location(request.location, request.map_tasks)
    vectors = select_data_files(listing.others.to_entries((*OPENERS, *OUTPUT_FILES)), tuple(OPENERS))
    if listing.images.count:
        source = open_images(location, listing)
        tar_count = len(listing.others.to_entries(TAR_SUFFIXES))
        count, content = max((len(vectors), "vectors or tables"), (tar_count, "tar shards"))
        warning = f"{location} is read as images. For its {count:,} files of {content}, use a glob in quotes"
        return replace(source, warnings=(*source.warnings, warning)) if count >= listing.images.count else source
    if lake := find_lake(location, listing, request.options.key, request.map_tasks):
        return lake.to_source()
    if isinstance(listing.root, Inside):
        advice = " Vectors and archives inside an archive must be unpacked first."
    elif vectors:
        return open_vector_files(request, listing, vectors)
    else:
        advice = " Name one of its zip archives, or unpack them." * any(map(is_archive, listing.others.to_entries()))
    advice += f" {HEIF_ADVICE}." * (not HAS_HEIF_DECODER)
    holder = listing.root if listing.voc else location
    raise InputError(f"{holder} holds no images ({', '.join(sorted(EXTENSIONS))}) and no vectors.{advice}")
