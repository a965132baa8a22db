"""Checks on a run's directory, as a plain reader sees it."""

from pathlib import Path

import numpy as np
import pandas as pd
import zarr
from numpy.testing import assert_array_equal

from pcs_dask import Job, load_model, open_store
from pcs_dask.engine.selection import select_rows
from pcs_dask.sources.images.files import make_collection
from pcs_dask.sources.listing import Listing
from pcs_dask.sources.opening import open_source
from pcs_dask.sources.source import OpenRequest
from pcs_dask.storage.location import Location


def assert_published_rows_are_written(store):
    if Path(store, "vectors/zarr.json").exists():
        array = zarr.open_array(f"{store}/vectors", mode="r").with_config({"read_missing_chunks": False})
        assert np.isfinite(array[:]).all()


def assert_same_results(result, expected):
    stores = [open_store(f"{directory}/reduced.zarr") for directory in (result, expected)]
    assert (stores[0].ids, stores[0].splits) == (stores[1].ids, stores[1].splits)
    assert_array_equal(stores[0].vectors, stores[1].vectors)
    assert load_model(f"{result}/model").lineage == load_model(f"{expected}/model").lineage
    pd.testing.assert_frame_equal(*(pd.read_parquet(f"{directory}/tags") for directory in (result, expected)))


def list_images(path):
    return make_collection(location := Location.from_path(path), Listing.from_location(location))


def select_all_rows(path, session, **options):
    return select_rows(open_source(OpenRequest(Location.from_path(path), Job(**options))), session)
