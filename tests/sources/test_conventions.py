"""Vectors as xarray, netCDF, preallocating producers and clip-retrieval write them."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from test_vector_files import read_vectors

import samples
from pcs_dask import InputError, open_store

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

XARRAY_WRITERS = {
    "v2.zarr": lambda dataset, path, encoding: dataset.to_zarr(path, zarr_format=2, encoding=encoding),
    "v3.zarr": lambda dataset, path, encoding: dataset.to_zarr(path, zarr_format=3, encoding=encoding),
    "x.nc": lambda dataset, path, encoding: dataset.to_netcdf(path, engine="h5netcdf", encoding=encoding),
}
ENCODINGS = [
    {"dtype": "int16", "scale_factor": 1e-4, "add_offset": 0.5, "_FillValue": -9999},
    {"dtype": "uint16", "scale_factor": 1e-4, "_FillValue": 0},
    {"dtype": "float32", "_FillValue": -1e20},
    {"dtype": "float32", "_FillValue": None, "missing_value": -99.9},
    {},
]
COORDINATES = {
    "none": lambda names: ({}, range(len(names))),
    "text": lambda names: ({"image": names}, names),
    "objects": lambda names: ({"image": np.array(names, object)}, names),
    "integers": lambda names: ({"image": 100 + np.arange(len(names))}, range(100, 100 + len(names))),
    "auxiliary": lambda names: ({"image": np.arange(len(names)), "filename": ("image", names)}, names),
    "times": lambda names: ({"image": pd.date_range("2026", periods=len(names), freq="2D")}, range(len(names))),
}


@settings(max_examples=20)
@given(
    name=st.sampled_from(list(XARRAY_WRITERS)),
    encoding=st.sampled_from(ENCODINGS),
    coordinate=st.sampled_from(list(COORDINATES)),
    row_count=st.integers(3, 5),
    transpose=st.booleans(),
)
def test_xarray_data_sets_give_their_values_and_ids(tmp_path_factory, name, encoding, coordinate, row_count, transpose):
    values = np.random.default_rng(0).uniform(0.1, 0.9, (row_count, 3))
    values[1] = 0.30, 0.42, np.nan
    coordinates, expected_ids = COORDINATES[coordinate]([f"é{row}.jpg" for row in range(row_count)])
    dataset = xr.Dataset({"x": (("image", "feature"), values)}, coordinates | {"feature": ["a", "b", "c"]})
    path = tmp_path_factory.mktemp("xarray") / name
    XARRAY_WRITERS[name](dataset.transpose() if transpose else dataset, path, {"x": dict(encoding)})
    ids, rows = read_vectors(path, np.delete(np.arange(row_count), 1), transpose=transpose)
    assert ids == list(map(str, expected_ids))
    assert_allclose(rows, np.delete(values, 1, axis=0), atol=1e-4)
    with pytest.raises(InputError, match=r"row 1 of .* holds NaN"):
        read_vectors(path, transpose=transpose)


def test_rows_that_xarray_appends_are_the_only_work(cli):
    def make_dataset(rows):
        return xr.Dataset(
            {"x": (("id", "feature"), samples.vectors()[rows] / 10)}, {"id": [f"r{row:02}" for row in rows]}
        )

    make_dataset(range(16)).to_zarr("x.zarr", encoding={"x": ENCODINGS[0] | {"chunks": (8, 96)}})
    cli("reduce", "x.zarr/x", "y.zarr", "--dims", 20)
    make_dataset(range(16, 20)).to_zarr("x.zarr", append_dim="id")
    assert cli("reduce", "x.zarr/x", "y.zarr")["computed_rows"] == 4
    assert open_store("y.zarr").ids == [f"r{row:02}" for row in range(20)]


def test_an_invalid_scale_factor_is_refused(cli):
    samples.write_zarr("x.zarr", samples.vectors()).attrs["scale_factor"] = "large"
    assert "scale_factor of x.zarr must be a number" in cli.refuses("sparsity", "x.zarr")


@pytest.mark.parametrize("fill", [None, np.nan, -1])
@pytest.mark.parametrize("layout", ["rows", "columns", "last part"])
def test_unwritten_rows_of_a_contiguous_dataset_wait(cli, fill, layout):
    rows, options = samples.vectors(40), ["--transpose"] * (layout == "columns")
    Path("parts").mkdir()
    source, other_count = ("parts", 5) if layout == "last part" else ("parts/1.h5", 0)
    with h5py.File("parts/0.h5", "w") as file:
        file["x"] = samples.vectors(5, seed=1)
    for stop in (25, 40):
        with h5py.File("parts/1.h5", "a") as file:
            dataset = file.require_dataset("x", (96, 900) if options else (900, 96), "f4", fillvalue=fill)
            dataset[np.s_[:, :stop] if options else np.s_[:stop]] = rows[:stop].T if options else rows[:stop]
        result = cli("reduce", source, "y.zarr", "--dims", 20, *options)
        assert (result["rows"], result["waiting_rows"]) == (other_count + stop, 900 - stop)
    assert result["computed_rows"] == 15


def write_clip_parts(part_count=12, series="img_emb"):
    rows = samples.vectors(2 * part_count, 4)
    for directory in (series, "metadata"):
        Path("out", directory).mkdir(parents=True, exist_ok=True)
    for part in range(part_count):
        np.save(f"out/{series}/{series}_{part}.npy", rows[2 * part : 2 * part + 2])
        table = pd.DataFrame({"image_path": [f"p{part}a.jpg", f"p{part}b.jpg"], "key": ["0", "1"]})
        table.to_parquet(f"out/metadata/metadata_{part}.parquet")
    return [f"p{part}{side}.jpg" for part in range(part_count) for side in "ab"], rows


def test_npy_parts_take_their_ids_from_parquet_beside_them(cli):
    expected_ids, expected_rows = write_clip_parts()
    ids, rows = read_vectors("out")
    assert ids == expected_ids
    assert_array_equal(rows, expected_rows)
    write_clip_parts(series="text_emb")
    assert "--key among: img_emb, text_emb" in cli.refuses("sparsity", "out")
    assert read_vectors("out", key="img_emb")[0] == expected_ids


def test_parts_and_id_tables_that_do_not_match_are_refused(cli):
    write_clip_parts(3)
    np.save("out/img_emb/img_emb_3.npy", samples.vectors(3, 4))
    assert "img_emb_3.npy has no Parquet table of ids" in cli.refuses("sparsity", "out")
    pd.DataFrame({"image_path": ["a"]}).to_parquet("out/metadata/metadata_3.parquet")
    assert "has 1 ids, but out/img_emb/img_emb_3.npy has 3 rows" in cli.refuses("sparsity", "out")
    pd.DataFrame({"caption": list("abc")}).to_parquet("out/metadata/metadata_3.parquet")
    assert "has no column of ids" in cli.refuses("sparsity", "out")
